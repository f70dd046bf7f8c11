import hashlib
import json
import math
from contextlib import suppress
from dataclasses import replace
from enum import Enum

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ray_ckpt_bridge import DamagedCheckpointError, UnsupportedFormatError
from ray_ckpt_bridge.core import manifest as manifests
from ray_ckpt_bridge.core import scores
from ray_ckpt_bridge.core.manifest import MIB, FileEntry, Manifest, block_size_for, dumps, loads
from tests.core.fuzzing import SEEDED, mutations

ENTRY = FileEntry("a/b.bin", 7, 0, 5, ["0" * 32, "f" * 32])
SAMPLE = Manifest(
    step=4,
    files=[ENTRY, FileEntry("empty", 0, 1, 5, [])],
    best_step=2,
    best_metric=0.5,
    ranking={"key": "eval_loss", "mode": "min", "guards_best": True},
    metrics={"eval_loss": 0.5, "é": "text"},
    metric_steps={"eval_loss": 4},
)


def signed(body):
    """A manifest with a good checksum, made as docs/format.md says."""
    body = {key: value for key, value in body.items() if key != "checksum"}
    checksum = hashlib.sha256(json.dumps(body, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
    return json.dumps({**body, "checksum": checksum}).encode()


def changed(**fields):
    return signed(json.loads(dumps(SAMPLE)) | fields)


def test_round_trip():
    assert loads(dumps(SAMPLE), "m") == SAMPLE == Manifest.from_json(SAMPLE.to_json())


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 1, 0, -3, np.float32(0.5), np.float64("nan")])
def test_any_number_can_be_a_score(value):
    data = dumps(replace(SAMPLE, best_metric=value, metrics={"eval_loss": value}))
    json.loads(data, parse_constant=pytest.fail)
    back = loads(data, "m")
    assert repr(back.best_metric) == repr(float(back.metrics["eval_loss"])) == repr(float(value))


def test_values_that_are_not_json():
    mode = Enum("Mode", {"STEPS": "steps", "HALF": 0.5})
    given = {1: (np.arange(2), mode.STEPS, mode.HALF, None, True, range(2))}
    assert manifests.plain(given) == {"1": [[0, 1], "steps", 0.5, None, True, "range(0, 2)"]}


def test_every_flipped_bit_and_every_truncation_is_damage():
    data = dumps(SAMPLE)
    for at in range(len(data)):
        with pytest.raises(DamagedCheckpointError):
            loads(data[:at], "m")
        for bit in range(8):
            with suppress(DamagedCheckpointError):  # the other outcome: \\u00e9 became \\u00E9
                assert loads(data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :], "m") == SAMPLE


def test_a_newer_format_is_not_damage():
    with pytest.raises(UnsupportedFormatError, match=r"format 2.*Upgrade"):
        loads(changed(format=2, files="of another shape"), "m")


def test_unknown_fields_are_left_for_later_releases():
    assert loads(changed(novelty=1), "m") == SAMPLE


@pytest.mark.parametrize("path", ["../x", "/etc/x", "a/../../x", "a//b", "", ".", "a\\b", "C:x", "a\0", "x" * 1025])
def test_a_path_outside_the_folder_is_refused(path):
    for fields in ({"files": [vars(ENTRY) | {"path": path}]}, {"folder": path}, {"configs": {path: ""}}):
        with pytest.raises(DamagedCheckpointError, match="outside its folder"):
            loads(changed(**fields), "m")


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"<html>", "not JSON"),
        (b"[" * 100_000, "recursion"),
        (b"[]", "no format number"),
        (changed(step=-1), "'step'"),
        (changed(step=True), "'step'"),
        (changed(time="2026-01-01T00:00:00"), "no zone"),
        (changed(files=[vars(ENTRY)] * 2), "twice"),
        (changed(files=[vars(ENTRY), vars(ENTRY) | {"path": "a"}]), "twice"),
        (changed(files=[vars(ENTRY) | {"size": 11}]), "do not cover"),
        (changed(files=[vars(ENTRY) | {"blocks": None}]), "do not cover"),
        (changed(files=[vars(ENTRY) | {"block_size": 0}]), "do not cover"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_say_why(data, reason):
    with pytest.raises(DamagedCheckpointError, match=f"there.* {reason}"):
        loads(data, "there")


def test_the_size_limit():
    with pytest.raises(DamagedCheckpointError, match="limit of 64 MiB"):
        loads(dumps(SAMPLE).ljust(64 * MIB + 1), "m")


@SEEDED
@given(mutations(json.loads(dumps(SAMPLE))))
def test_whatever_is_accepted_can_be_used(body):
    try:
        manifest = loads(signed(body) if isinstance(body, dict) else json.dumps(body).encode(), "m")
    except (DamagedCheckpointError, UnsupportedFormatError):
        return
    assert scores.for_ray(manifest).keys() <= manifest.metrics.keys()
    assert all(scores.own_score(manifest, key) in (None, value) for key, value in manifest.metrics.items())
    assert sum(length for entry in manifest.files for _, length in entry.ranges()) == manifest.size
    assert loads(dumps(manifest), "m").files == manifest.files


@pytest.mark.parametrize(
    "fields",
    [
        {"ranking": {"key": []}},
        {"ranking": {"key": "eval_loss", "guards_best": True}, "metrics": {"eval_loss": None}, "best_metric": None},
        {"metrics": {"eval_loss": 10**400}},
    ],
)
def test_odd_scores_rank_nothing(fields):
    manifest = loads(changed(**fields), "m")
    assert scores.for_ray(manifest) == manifest.metrics
    assert scores.own_score(manifest, str(manifest.ranking["key"])) is None


@SEEDED
@given(st.binary(max_size=100))
def test_noise_is_damage(data):
    with pytest.raises(DamagedCheckpointError):
        loads(data, "m")


@pytest.mark.parametrize("size", [1, 5 * MIB + 1, 10**9, 64 * MIB * 10_000 + 1, 10**12, 1 << 40, 50 * 10**12])
def test_blocks_fit_the_limits_of_s3(size):
    block = block_size_for(size)
    assert 5 * MIB <= block <= 5 << 30
    assert block % MIB == 0
    assert len(FileEntry("x", size, 0, block, None).ranges()) <= 10_000
