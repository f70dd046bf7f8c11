"""torch's stores under Python's debug allocator, which aborts at the first allocation made without the GIL.

Without it, such a fault is a rare crash in some other thread. The oldest torch runs these tests too.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from harness.cluster import ROOT
from harness.s3 import free_port
from ray_ckpt_bridge import StorageError
from ray_ckpt_bridge.cluster.group import Group
from ray_ckpt_bridge.upstream import tcpstore_api

pytestmark = pytest.mark.slow


def under_the_debug_allocator(call):
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-c", f"from {__name__} import *; {call}"]
    env = {**os.environ, **env, "PYTHONMALLOC": "debug"}
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=120)


def converse(size):
    def talk(group):
        group.keep_alive()
        group.note("fact")
        facts = group.is_noted("fact"), group.is_noted("other")
        first = group.first_answer("who", group.rank)
        answers = group.agree("compare", [first, *facts], lambda values: values)
        group.agree("have compared")
        return answers

    dist.init_process_group("gloo", rank=0, world_size=1)
    groups = [Group(tcpstore_api.connect(size), "test", rank, size, 30) for rank in range(size)]
    with ThreadPoolExecutor(size) as pool:
        answers = list(pool.map(talk, groups))
    assert answers == [[[answers[0][0][0], True, False]] * size] * size

    groups[-1].fail(StorageError("first"))
    groups[0].fail(StorageError("second"))
    with pytest.raises(StorageError, match="first"):
        Group(tcpstore_api.connect(size), "test", 0, size, 30).keep_alive()


def compare():
    store = dist.HashStore()
    store.set("key", "value")
    store.compare_set("key", "", "other")


@pytest.mark.parametrize("size", [1, 3])
def test_a_conversation_allocates_only_under_the_gil(size):
    done = under_the_debug_allocator(f"converse({size})")
    assert done.returncode == 0, done.stderr


def test_torchs_own_comparison_allocates_without_the_gil_just_where_we_avoid_it():
    done = under_the_debug_allocator("compare()")
    assert (done.returncode == 0) == tcpstore_api.COMPARES_SAFELY, done.stderr
    assert ("without holding the GIL" in done.stderr) != tcpstore_api.COMPARES_SAFELY
