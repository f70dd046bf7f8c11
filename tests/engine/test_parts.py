"""The seam between an adapter and the engine."""

import re
from pathlib import Path

import pytest

import ray_ckpt_bridge
from ray_ckpt_bridge import CheckpointStore, IncompleteCheckpointError, ResumeError
from ray_ckpt_bridge.cluster.hosts.local import LocalHost
from ray_ckpt_bridge.cluster.run import Run
from ray_ckpt_bridge.engine.engine import Engine
from ray_ckpt_bridge.engine.options import Options
from ray_ckpt_bridge.engine.parts import Part, with_state
from ray_ckpt_bridge.loop.job import LoopJob


class Text(Part):
    def __init__(self, text, kind="text"):
        self.text, self.kind = text, kind

    def save(self, save):
        if self.text:
            (save.folder / "text").write_text(self.text)

    def rank_notes(self):
        return {"length": len(self.text)}

    def describe(self, draft, name):
        return with_state(draft, {"kind": self.kind})

    def require_files(self, draft, paths):
        if "text" not in paths:
            raise IncompleteCheckpointError("no text")
        return draft

    def admit(self, saved):
        if saved.contents.state["kind"] != self.kind:
            raise ResumeError("another kind")

    def load(self, start):
        self.text = (start.folder / "text").read_text()


def engine_with(part, folder, disk):
    run = Run(LocalHost(folder / "run"))
    group = run.begin_stage(30)
    return Engine(run, group, folder / disk, LoopJob(run, group, {}), [part], Options(), keep=1)


def save(engine, step):
    with engine.writing(step):
        pass
    engine.store(step, last=True)


def test_a_part_is_saved_required_admitted_and_loaded(tmp_path):
    engine = engine_with(part := Text("abc"), tmp_path, "first")
    save(engine, 1)
    part.text = ""
    with pytest.raises(IncompleteCheckpointError, match="no text") as refusal:
        save(engine, 2)
    engine.abandon(refusal.value)
    assert CheckpointStore(tmp_path / "run").latest().step == 1

    engine = engine_with(Text("", "other"), tmp_path, "second")
    with pytest.raises(ResumeError, match="another kind") as refusal:
        engine.resume()
    engine.abandon(refusal.value)
    assert not [*(tmp_path / "second").glob("checkpoint-*")]

    engine = engine_with(part, tmp_path, "third")
    engine.load(start := engine.resume(), [part])
    engine.close()
    assert (part.text, start.notes) == ("abc", {"length": 3})


def test_no_adapter_touches_a_field_of_the_engine(tmp_path):
    engine = engine_with(Part(), tmp_path, "disk")
    engine.close()
    assert [name for name in vars(engine) if not name.startswith("_")] == []

    package = Path(ray_ckpt_bridge.__file__).parent
    sources = [file.read_text() for name in ("hf", "lightning", "loop") for file in (package / name).rglob("*.py")]
    used = {name for source in sources for name in re.findall(r"engine\.(\w+)", source)}
    assert "store" in used
    assert not [name for name in used if name.startswith("_")]
