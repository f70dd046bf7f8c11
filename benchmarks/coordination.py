"""The cost of planning a sharded save, with threads as ranks against a real TCPStore."""

import itertools
import json
import resource
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from torch.distributed import TCPStore

from ray_ckpt_bridge.cluster.group import Group
from ray_ckpt_bridge.core import layouts, plan

from .report import summary

PER_NODE = 8


class Counted:
    def __init__(self, store):
        self.store, self.bytes, self.requests, self.polls = store, 0, 0, 0

    def __getattr__(self, name):
        def call(*arguments):
            self.bytes += (
                len(arguments[1]) if name == "set" else sum(map(len, arguments[1])) if name == "multi_set" else 0
            )
            self.polls += name in ("check", "add")
            self.requests += name not in ("check", "add")
            return getattr(self.store, name)(*arguments)

        return call


def listing(leader):
    patterns = ("rng_state_{}.pth", "pytorch_model_fsdp_0/__{}_0.distcp", "optimizer_0/__{}_0.distcp")
    paths = [pattern.format(rank) for rank in range(leader, leader + PER_NODE) for pattern in patterns]
    shared = ["trainer_state.json", "scheduler.pt", "pytorch_model_fsdp_0/.metadata", "optimizer_0/.metadata"]
    return dict.fromkeys(paths + shared * (leader == 0), 10**9)


def measure(size):
    server = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    stores = [Counted(TCPStore("127.0.0.1", server.port, is_master=False)) for _ in range(size)]
    leaders = [rank - rank % PER_NODE for rank in range(size)]
    deciding, marks = [], []
    start = threading.Barrier(size, action=lambda: marks.append(time.monotonic()))

    def decide(listings):
        began = time.thread_time()
        uploaders = plan.assign({leader: listings[leader] for leader in set(leaders)}, leaders)
        assert not layouts.judge(uploaders, "fsdp-sharded", size).missing
        shares = [[] for _ in leaders]
        for path, rank in uploaders.items():
            shares[rank].append(path)
        deciding.append(time.thread_time() - began)
        return shares

    def rank(number):
        group = Group(stores[number], "bench", number, size, 300, nap=0.02)
        for _ in range(3):
            start.wait()
            assert len(group.scatter("plan", listing(number) if number in leaders else {}, decide)) >= 3
        start.wait()

    with ThreadPoolExecutor(size) as pool:
        list(pool.map(rank, range(size)))
    totals = {name: sum(getattr(store, name) for store in stores) / 3 / size for name in ("bytes", "requests", "polls")}
    return {
        "deciding": summary(deciding),
        "whole round": summary([later - earlier for earlier, later in itertools.pairwise(marks)]),
        **{f"{name} per rank": round(total, 1) for name, total in totals.items()},
    }


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    Path(sys.argv[1]).write_text(json.dumps({f"{size} ranks": measure(size) for size in (128, 1024)}))
