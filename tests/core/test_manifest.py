import hashlib
import json
import math
import tracemalloc
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ray_ckpt_bridge import DamagedCheckpointError, UnsupportedFormatError
from ray_ckpt_bridge.core import manifest as manifests
from ray_ckpt_bridge.core import scores
from ray_ckpt_bridge.core.manifest import MIB, FileEntry, Manifest, block_size_for, dumps, loads
from tests.core.fuzzing import SEEDED, mutations

FORMAT_1 = max(Path(__file__).parents[1].glob("fixtures/format-1/run/checkpoint_a*/manifest.json"))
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


def changed(**values):
    return signed(json.loads(dumps(SAMPLE)) | values)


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


@pytest.mark.parametrize("name", [*vars(SAMPLE), *vars(ENTRY)])
def test_every_field_of_format_1_is_required(name):
    body = json.loads(FORMAT_1.read_bytes())
    holder = body if name in body else body["files"][0]
    if holder.pop(name, ...) is ...:
        assert loads(signed(body), "m")  # a later field
    else:
        with pytest.raises(DamagedCheckpointError, match=f"{name!r} is missing"):
            loads(signed(body), "m")


def test_a_later_field_takes_its_default_and_is_written_only_where_it_differs(monkeypatch):
    @dataclass(frozen=True)
    class LaterEntry(FileEntry):
        origin: str | None = None

    @dataclass(frozen=True)
    class Later(Manifest):
        extra: int = 7
        notes: dict[str, str] = field(default_factory=dict)

    old = dumps(SAMPLE)
    with monkeypatch.context() as patch:
        patch.setattr(manifests, "FileEntry", LaterEntry)
        patch.setattr(manifests, "Manifest", Later)
        read = loads(old, "m")
        assert (read.extra, read.notes, read.files[0].origin, dumps(read)) == (7, {}, None, old)
        full = replace(read, extra=0, notes={"a": "b"}, files=[replace(read.files[0], origin="x"), read.files[1]])
        assert loads(dumps(full), "m") == full
        with pytest.raises(DamagedCheckpointError, match=r"'extra'.*wrong type"):
            loads(changed(extra="7"), "m")
    assert loads(dumps(full), "m") == SAMPLE


def peak_memory(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("item", [b"[],", b"{},", b"0,", b"1.5, ", b'"ab",', b"[[[[[[[[[[]]]]]]]]]]     ,"])
def test_a_huge_manifest_of_nothing_is_refused_unparsed(item):
    def refuse():
        with pytest.raises(DamagedCheckpointError, match="more values than"):
            loads(data, "m")

    data = b'{"format": 1, "files": [' + item * (60_000_000 // len(item)) + b"0]}"
    assert peak_memory(refuse) < MIB


def test_deep_paths_cost_no_more_than_their_length():
    data = dumps(Manifest(1, [FileEntry(f"{index}/{'a/' * 500}x", 0, 0, 5, []) for index in range(300)]))
    assert peak_memory(lambda: loads(data, "m")) < 10 * len(data)


def test_two_terabytes_parse():
    size = 10**9
    blocks = [f"{index:032x}" for index in range(-(-size // block_size_for(size)))]
    files = [FileEntry(f"__{index}_0.distcp", size, index // 2, block_size_for(size), blocks) for index in range(2000)]
    assert loads(dumps(Manifest(1, files)), "m").size == 2 * 10**12


def test_any_number_of_the_smallest_entries_passes(monkeypatch):
    monkeypatch.setattr(manifests, "_SPARE_VALUES", 100)
    files = [FileEntry(f"{index:x}", 0, 0, block_size_for(0), []) for index in range(4000)]
    assert len(loads(dumps(Manifest(1, files)), "m").files) == len(files)


@pytest.mark.parametrize("path", ["../x", "/etc/x", "a/../../x", "a//b", "", ".", "a\\b", "C:x", "a\0", "x" * 1025])
def test_a_path_outside_the_folder_is_refused(path):
    for fields in ({"files": [vars(ENTRY) | {"path": path}]}, {"folder": path or "/"}, {"configs": {path: ""}}):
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
        (changed(files=[vars(ENTRY) | {"path": path} for path in ("a/b", "a-b", "a.b", "a")]), "twice"),
        *((changed(files=[vars(ENTRY) | {"blocks": ["0" * 32, odd]}]), "do not cover") for odd in ("0", "G" * 32)),
        (changed(files=[vars(ENTRY) | {"blocks": ["0" * 31, "0" * 33]}]), "do not cover"),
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
