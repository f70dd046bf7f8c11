"""Saves as the cluster layer makes them, without a cluster."""

import random
from pathlib import Path

from ray_ckpt_bridge.core.manifest import MIB, Manifest
from ray_ckpt_bridge.core.names import SaveName
from ray_ckpt_bridge.store.records import claims, commit, ray_list
from ray_ckpt_bridge.store.records.ray_list import RayList
from ray_ckpt_bridge.store.transfer.upload import upload

BLOCK = 5 * MIB


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def trainer_files(step=1, weights=1000):
    return {
        "trainer_state.json": f'{{"global_step": {step}}}'.encode(),
        "model.safetensors": noise(weights, step),
        "optimizer.pt": noise(300, f"optimizer {step}"),
        "scheduler.pt": b"scheduler %d" % step,
        "rng_state.pth": b"rng %d" % step,
    }


def write_tree(folder, files):
    for path, data in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(data)
    return folder


def read_tree(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def upload_files(run, claim, name, source, files):
    """Announce and upload, and return the manifest's entries."""
    sizes = {path: len(data) for path, data in files.items()}
    commit.announce(run, claim, name, "checkpoint", sizes)
    return upload(run.below(f"{name}/checkpoint"), write_tree(source, files), sizes)


def save(run, scratch, files=None, *, claim=None, number=1, step=1, parent_folder="", **fields):
    """Commit one checkpoint, and return its folder's name."""
    claim = claim or claims.take(run, "aaaa")
    name = f"{parent_folder}{SaveName(claim, number, step)}"
    entries = upload_files(run, claim, name, scratch / "source" / name, trainer_files(step) if files is None else files)
    fields = {"layout": "ddp", "resumable": True, "attempt": claim.attempt, **fields}
    commit.commit(run, claim, name, Manifest(step, entries, **fields))
    return name


def tell_ray(run, folders):
    """Write the list of a controller that has heard of these folders."""
    run.write(ray_list.FILE, RayList.of([(name, Manifest(0)) for name in folders]).dumps())
