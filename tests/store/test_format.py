"""A run stored in format 1. Every later release must open it, so its files never change."""

import math
import re
from dataclasses import fields
from pathlib import Path

from ray_ckpt_bridge import CheckpointStore
from ray_ckpt_bridge.core.manifest import FileEntry, Manifest, dumps
from tests.store.saving import read_tree

ROOT = Path(__file__).parents[2]
RUN = ROOT / "tests/fixtures/format-1/run"


def test_format_1_opens_whole(tmp_path):
    store = CheckpointStore(RUN)
    first, last = store.list()
    assert (store.latest().name, store.best().name) == (last.name, first.name)
    assert store.listed_by_ray() == [last.name, first.name]
    manifest = last.contents
    assert (manifest.step, manifest.parent, manifest.finished, manifest.world_size) == (20, first.name, True, 2)
    assert math.isnan(last.metrics["eval_loss"])
    for index, (source, found) in enumerate([(store, first), (store, last), (store.export(), store.export().get())]):
        assert source.verify(found) == []
        assert read_tree(source.download(found, tmp_path / str(index))) == read_tree(Path(found.uri, "checkpoint"))


def test_format_1_is_what_is_written_today():
    found = CheckpointStore(RUN).get()
    assert dumps(found.contents) == Path(found.uri, "manifest.json").read_bytes()


def test_every_field_is_documented():
    rows = re.findall(r"^\| (`.*?`) \|", (ROOT / "docs/format.md").read_text(), re.MULTILINE)
    assert {field.name for field in (*fields(Manifest), *fields(FileEntry))} <= set(re.findall(r"\w+", " ".join(rows)))
