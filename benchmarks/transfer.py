"""Raw transfer between one machine and the store: ours, Ray's and s5cmd's."""

import json
import os
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path

import xxhash

from harness.machines import store
from ray_ckpt_bridge import CheckpointStore
from ray_ckpt_bridge.core.manifest import Manifest
from ray_ckpt_bridge.core.names import SaveName
from ray_ckpt_bridge.store.records import claims, commit
from ray_ckpt_bridge.store.transfer.download import download
from ray_ckpt_bridge.store.transfer.upload import upload

from .report import summary

MB = 1_000_000
ENDPOINT, SOURCE, COPY = "http://10.77.0.1:9000", Path("/scratch/source"), Path("/scratch/copy")
S5CMD = ["s5cmd", "--log=error", f"--endpoint-url={ENDPOINT}"]
LIKE_OURS = ["--concurrency=24", "--part-size=5"]
LINK = 1e9 / 8  # bytes a second, of which TCP's own headers take about 4%


def fill(sizes):
    shutil.rmtree(SOURCE, ignore_errors=True)
    SOURCE.mkdir()
    noise = memoryview(os.urandom(10 * MB))
    for name, size in sizes.items():
        with open(SOURCE / name, "wb") as file:
            file.writelines(noise[: size - at] for at in range(0, size, len(noise)))
    os.sync()


def checkpoint(size):
    return {"model.safetensors": size // 3, "optimizer.pt": size * 2 // 3, "trainer_state.json": 5000}


def bucket():
    return CheckpointStore("s3://ckpt", endpoint_url=ENDPOINT).remote


def ours(sizes):
    place, entries = bucket().below("transfer"), []
    place.children()
    return lambda: entries.extend(upload(place, SOURCE, sizes)), lambda: download(place, entries, COPY, overwrite=True)


def rays(sizes):
    from pyarrow.fs import S3FileSystem
    from ray.train import Checkpoint
    from ray.train.v2._internal.execution.storage import _pyarrow_fs_copy_files

    s3 = S3FileSystem(endpoint_override=ENDPOINT, region="us-east-1")
    return (
        lambda: _pyarrow_fs_copy_files(str(SOURCE), "ckpt/transfer", destination_filesystem=s3),
        lambda: Checkpoint("ckpt/transfer", s3).to_directory(COPY),
    )


def s5cmd(sizes, options=()):
    def copy(source, to):
        subprocess.run([*S5CMD, "cp", *options, source, to], check=True)

    return lambda: copy(f"{SOURCE}/", "s3://ckpt/transfer/"), lambda: copy("s3://ckpt/transfer/*", f"{COPY}/")


def s5cmd_tuned(sizes):
    return s5cmd(sizes, LIKE_OURS)


def touch_memory(size):
    """A virtual machine hands idle memory back to its host, and the first use of it then takes longer than a copy."""
    subprocess.run([sys.executable, "-c", f"b'x' * {size}"], check=True)


def cpu_seconds():
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(each.ru_utime + each.ru_stime for each in usages)


def hashing():
    """CPU seconds for each GB."""
    block, began = os.urandom(5 * MB), cpu_seconds()
    for _ in range(200):
        xxhash.xxh3_128(block).digest()
    return round(cpu_seconds() - began, 3)


def measure(tools, sizes, repeats):
    """The tools take turns, so that a slow minute of the machine falls on all of them."""
    fill(sizes)
    seconds = {(tool.__name__, way): [] for tool in tools for way in ("up", "down")}
    cpu = {key: [] for key in seconds}
    for _ in range(repeats):
        for tool in tools:
            for way, move in zip(("up", "down"), tool(sizes), strict=True):
                touch_memory(2 * sum(sizes.values()))
                began, used = time.monotonic(), cpu_seconds()
                move()
                cpu[tool.__name__, way].append((cpu_seconds() - used) * 1000 * MB / sum(sizes.values()))
                seconds[tool.__name__, way].append(time.monotonic() - began)
            assert {path.name: path.stat().st_size for path in COPY.iterdir()} == sizes
            shutil.rmtree(COPY)
            bucket().delete_folder("transfer")
            os.sync()
    found = {f"{tool} {way}": summary(values) for (tool, way), values in seconds.items()}
    return found | {f"{tool} {way}, CPU s for each GB": summary(values) for (tool, way), values in cpu.items()}


RESTORING = """
import sys, time
began = time.monotonic()
from ray_ckpt_bridge import restore
imported = time.monotonic()
restore(*sys.argv[1:])
print(imported - began, time.monotonic() - imported)
"""


def restoring(sizes, repeats):
    """The public call, in a new process each time."""
    fill(sizes)
    run = bucket().below("run")
    name = str(SaveName(claim := claims.take(run, "bench"), 1, 1))
    commit.commit(run, claim, name, Manifest(1, upload(run.below(f"{name}/checkpoint"), SOURCE, sizes)))
    seconds, command = [], [sys.executable, "-c", RESTORING, "s3://ckpt/run", COPY]
    for _ in range(repeats):
        touch_memory(2 * sum(sizes.values()))
        printed = subprocess.check_output(command, env={**os.environ, "AWS_ENDPOINT_URL": ENDPOINT})
        seconds.append([*map(float, printed.split())])
        shutil.rmtree(COPY)
    return dict(zip(("import of restore", "restore()"), map(summary, zip(*seconds, strict=True)), strict=True))


def peak_memory():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / MB


def on_the_machine(kind, only):
    bucket().children()
    before, usual = peak_memory(), checkpoint(600 * MB)

    def with_memory(results):
        return {**results, "added MB": round(peak_memory() - before)}

    def files(count):
        return measure([ours], {f"file{number}": 10_000 for number in range(count)}, 2)

    rows = {
        "capped": {
            "ours": lambda: {"link": round(600 * MB / LINK, 3), **measure([ours, s5cmd_tuned], usual, 3)},
            "restore": lambda: restoring(usual, 3),
            "others": lambda: measure([s5cmd, rays], usual, 1),
        },
        "uncapped": {
            "600MB": lambda: with_memory(measure([ours, s5cmd, s5cmd_tuned], usual, 5)),
            "hash": hashing,
            "6GB": lambda: with_memory(measure([ours], checkpoint(6000 * MB), 2)),
            "files": lambda: {count: files(count) for count in (500, 5000)},
        },
    }
    return {name: row() for name, row in rows[kind].items() if name in only or not only}


if __name__ == "__main__":
    path, kind, *only = sys.argv[1:]
    if only[-1:] == ["inside"]:
        Path(path).write_text(json.dumps(on_the_machine(kind, only[:-1])))
    else:
        with store():
            env = {**os.environ, "PYTHONPATH": os.getcwd()}
            command = [sys.executable, "-m", __spec__.name, path, kind, *only, "inside"]
            subprocess.run(["on-node", "1", *command], env=env, check=True)
