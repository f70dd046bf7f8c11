"""All that a sharded save and its resume cost besides moving the files, with 2 GB to a rank and 8 ranks to a node.

Threads in a few processes play the ranks. They run the engine itself, against a real TCPStore and a folder as the
store, on files that are all holes. Stood in for are Ray, the transfer of those files, and the manifest's reading on all
nodes but two: each node has its own processor for that, and here they would take turns.
"""

import json
import multiprocessing
import random
import resource
import sys
import tempfile
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from pyarrow import fs as arrow
from torch.distributed import TCPStore

from harness.s3 import free_port
from ray_ckpt_bridge import CheckpointStore
from ray_ckpt_bridge.cluster.disks import fetch, uploading
from ray_ckpt_bridge.cluster.hosts.host import Host
from ray_ckpt_bridge.cluster.run import Run
from ray_ckpt_bridge.core import layouts, names
from ray_ckpt_bridge.core.manifest import FileEntry, Manifest, block_size_for
from ray_ckpt_bridge.engine.engine import Engine
from ray_ckpt_bridge.engine.options import Options
from ray_ckpt_bridge.engine.parts import Job
from ray_ckpt_bridge.store import catalog
from ray_ckpt_bridge.store.catalog import StoredCheckpoint
from ray_ckpt_bridge.store.records import commit
from ray_ckpt_bridge.upstream import tcpstore_api

from .report import summary

PER_NODE, ROUNDS = 8, 3
SIZES = {"pytorch_model_fsdp_0/__{}_0.distcp": 660_000_000, "optimizer_0/__{}_0.distcp": 1_320_000_000}
SHARED = ["trainer_state.json", "scheduler.pt", "pytorch_model_fsdp_0/.metadata", "optimizer_0/.metadata"]
HASHES = [random.Random(seed).randbytes(16).hex() for seed in range(1000)]


class Rank(Host):
    run_id = run_name = node = "bench"
    neighbours = PER_NODE

    def __init__(self, rank, size, path):
        self.rank, self.size, self.filesystem, self.path = rank, size, arrow.LocalFileSystem(), path

    def listed(self, store):
        return []

    def report(self, name, metrics):
        pass


class Shards(Job):
    reader, how_to_resume = layouts.UNKNOWN, ""
    modules = optimizers = schedulers = probe = walk = reload = dict

    def __init__(self, size):
        self.manifest = Manifest(0, world_size=size, layout="fsdp-sharded", resumable=True)

    def rank_notes(self):
        return {"optimizer": 1}

    def require_files(self, draft, paths):
        return layouts.require_whole(draft, paths)


class Counted:
    """A client of the key-value store that notes its largest value."""

    largest = 0
    turn = multiprocessing.get_context("fork").Lock()  # the server's queue of new connections is short

    def __init__(self, port):
        with self.turn:
            self.store = TCPStore("127.0.0.1", port, is_master=False)

    def __getattr__(self, name):
        def call(*arguments):
            values = [arguments[1]] if name == "set" else arguments[1] if name == "multi_set" else []
            Counted.largest = max([Counted.largest, *map(len, values)])
            return getattr(self.store, name)(*arguments)

        return call


def as_if_uploaded(group, run, to, reuse, folder, sizes):
    entries = [FileEntry(path, size, group.rank, block_size_for(size), None) for path, size in sizes.items()]
    return [replace(entry, blocks=HASHES[: len(entry.ranges())]) for entry in entries]


def write(folder, rank):
    sizes = {path.format(rank): size for path, size in {**SIZES, "rng_state_{}.pth": 15_000}.items()}
    for path, size in {**sizes, **dict.fromkeys(SHARED * (rank == 0), 1000)}.items():
        (folder / path).parent.mkdir(exist_ok=True)
        with open(folder / path, "wb") as file:
            file.truncate(size)


def play(ranks, size, port, disks, across):
    """In a process of its own. Returns when each lap began, and the largest value that it sent."""
    marks, inspect = [], catalog.inspect
    lap = threading.Barrier(len(ranks), action=lambda: (across.wait(), marks.append(time.monotonic())))

    def read(remote, name, listed):
        if threading.current_thread().name == str(PER_NODE):
            return inspect(remote, name, listed)
        brief = replace(Shards(size).manifest, step=names.parse(name).step)
        return StoredCheckpoint(name, "", "committed", brief.step, brief)

    def rank(number):
        threading.current_thread().name = str(number)
        run = Run(Rank(number, size, str(disks / "run")))
        options, disk = Options(background=False, on_divergence=None), disks / str(number // PER_NODE)
        engine = Engine(run, run.begin_stage(300), disk, Shards(size), (), options, keep=1)
        for step in range(1, ROUNDS + 1):
            lap.wait()
            with engine.writing(step) as save:
                lap.wait()
                write(save.folder, number)
                lap.wait()
            engine.store(step)
            lap.wait()
            engine.wait_for_previous_save()
            lap.wait()
            assert engine.resume().manifest.step == step
            lap.wait()
        engine.close()

    tcpstore_api.connect = lambda size: Counted(port)
    assert uploading._send, "without it, terabytes would really be written"
    uploading._send = as_if_uploaded
    commit.size_problems = lambda *arguments: []
    CheckpointStore.fetch = lambda *arguments, **options: 0
    fetch.catalog = SimpleNamespace(inspect=read)
    pool = ThreadPoolExecutor(len(ranks))
    for done in as_completed([pool.submit(rank, number) for number in ranks]):
        done.result()
    return marks, Counted.largest


def measure(size, disks):
    """Hundreds of threads in one process would spend their time on the interpreter lock. Rank 0's node has its own."""
    shares = [range(PER_NODE), *(range(at, min(size, at + 32)) for at in range(PER_NODE, size, 32))]
    forking, port = multiprocessing.get_context("fork"), free_port()
    serving, results = forking.Barrier(len(shares) + 1), forking.SimpleQueue()
    laps = forking.Barrier(len(shares))

    def process(ranks):
        serving.wait()
        try:
            results.put((ranks[0], *play(ranks, size, port, disks, laps)))
        except Exception:
            results.put(traceback.format_exc())

    def result():
        return sys.exit(outcome) if isinstance(outcome := results.get(), str) else outcome

    for ranks in shares:
        forking.Process(target=process, args=(ranks,), daemon=True).start()
    server = TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)
    serving.wait()
    (_, marks, _), *_ = outcomes = sorted(result() for _ in shares)
    del server
    rounds = [marks[at : at + 6] for at in range(0, len(marks), 6)]
    return {
        "terabytes": round(CheckpointStore(disks / "run").latest().size / 1e12, 2),
        "save": summary([laps[1] - laps[0] + laps[3] - laps[2] for laps in rounds]),
        "resume": summary([laps[5] - laps[4] for laps in rounds]),
        "largest value through the coordinator": max(largest for _, _, largest in outcomes),
    }


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        results = {f"{size} ranks": measure(size, Path(folder, str(size))) for size in (128, 256, 512, 1024)}
    Path(sys.argv[1]).write_text(json.dumps(results))
