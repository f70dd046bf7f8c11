"""Runs under the release, with its own modules: stores runs, and describes its surface."""

import importlib.metadata
import json
import sys
from pathlib import Path

from ray_ckpt_bridge.store.upload import upload

import ray_ckpt_bridge
from ray_ckpt_bridge import CheckpointStore
from ray_ckpt_bridge.cli.exits import Exit
from ray_ckpt_bridge.core.manifest import MIB, Manifest
from ray_ckpt_bridge.core.names import SaveName
from ray_ckpt_bridge.store import claims, commit, snapshot
from tests.release import surface

FILES = ["trainer_state.json", "model.safetensors", "optimizer.pt", "scheduler.pt", "rng_state.pth"]
LINES = [
    "ls RUN", "ls STORAGE", "ls DAMAGED", "ls ABSENT", "ls NEWER", "ls NO_BUCKET",
    "show RUN", "show RUN --step 1", "show RUN --best", "show RUN --export model", "show RUN --step 99",
    "show RUN --step 1 --best", "show RUN --unknown", "show",
    "verify RUN", "verify RUN --quick --step 1", "verify DAMAGED",
    "pull RUN EMPTY", "pull RUN WEIGHTS --best --weights-only --force", "pull DAMAGED OTHER --step 2",
    "pull RUN IN_THE_WAY",
    "gc RUN", "repair RUN", "repair DAMAGED", "doctor STORAGE", "doctor NO_BUCKET",
]  # fmt: skip


def store_run(uri, source):
    """Two commits of which the first is best, an export, an abandoned upload, and a lost folder on Ray's list."""
    run = CheckpointStore(uri).remote
    claim, sizes = claims.take(run, "aaaa"), {path: (source / path).stat().st_size for path in FILES}

    def save(number, parent="", whole=True):
        name = f"{parent}{SaveName(claim, number, number)}"
        commit.announce(run, claim, name, "checkpoint", {**sizes, **({} if whole else {"large": 10 * MIB})})
        files = upload(run.below(f"{name}/checkpoint"), source, sizes)
        fields = {"metrics": {"eval_loss": float(number)}, "metric_steps": {"eval_loss": number}, "best_step": 1}
        if whole:
            commit.commit(
                run, claim, name, Manifest(number, files, layout="ddp", resumable=True, max_steps=9, **fields)
            )
        elif run.backend.parts:
            run.backend.parts.begin(f"{name}/checkpoint/large")
        return name

    names = [str(SaveName(claim, 0, 0)), save(1), save(2)]
    save(3, "exports/model/")
    save(4, whole=False)
    run.write(snapshot.FILE, snapshot.Snapshot.of([(name, Manifest(0)) for name in names]).dumps())
    claims.take(run, "bbbb")
    return run, names[-1]


def store_runs(storage, folder):
    source = folder / "source"
    source.mkdir()
    for path in FILES:
        (source / path).write_text('{"global_step": 1}')
    address, _, query = storage.partition("?")
    places = {name.upper(): f"{address}/{name}?{query}" for name in ("run", "damaged", "absent")}
    places.update(STORAGE=storage, NO_BUCKET=f"s3://no-such-bucket/run?{query}")
    places.update(LOCAL=str(folder / "local"), NEWER=str(folder / "newer"))

    store_run(places["RUN"], source)
    store_run(places["LOCAL"], source)
    run, name = store_run(places["DAMAGED"], source)
    run.write(f"{name}/checkpoint/optimizer.pt", b"cut")
    run, name = store_run(places["NEWER"], source)
    run.write(f"{name}/manifest.json", b'{"format": 999}')
    return places


def record(storage, folder):
    [script] = importlib.metadata.distribution("ray-ckpt-bridge").entry_points
    places, main = store_runs(storage, folder), script.load()
    return {
        "file": ray_ckpt_bridge.__file__,
        "script": [script.name, script.value],
        "places": places,
        "lines": LINES,
        "codes": list(Exit),
        "python": list(surface.of_python(surface.results_of(places["RUN"]))),
        "help": list(surface.of_help(main)),
        "calls": list(surface.of_calls(main, LINES, {**places, **surface.local_folders(folder)})),
    }


if __name__ == "__main__":
    Path(sys.argv[2], "record.json").write_text(json.dumps(record(sys.argv[1], Path(sys.argv[2]))))
