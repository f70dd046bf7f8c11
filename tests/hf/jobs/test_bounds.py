"""Nothing grows with the length of a run, and a full disk is explained."""

import os
import pickle
import subprocess
import threading
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist

from harness import leaks
from harness.jobs.cues import note
from harness.jobs.recipes import build, fsdp
from harness.jobs.worker import On, train
from tests.needs import need


@pytest.mark.cluster
@pytest.mark.parametrize(("kind", "saves"), [("FULL_STATE_DICT", 50), ("SHARDED_STATE_DICT", 100)])
def test_many_saves_leave_disk_memory_threads_files_and_keys_flat(job, kind, saves):
    """FSDP makes its state anew for each save, and the cycle collector is off."""

    def measure(control):
        trainer[0]._session.engine.wait_for_previous_save()
        dist.barrier()
        process = psutil.Process()
        files = [path for path in Path("out").rglob("*") if path.is_file()]
        keys = dist.distributed_c10d._get_default_store().num_keys()
        counts = {"files": len(files), "threads": threading.active_count(), "keys": keys}
        counts |= {"tensors": leaks.tensor_bytes(), "buffers": leaks.mapped_bytes()}
        counts |= {"picklers": len(pickle.Pickler.__subclasses__())}
        note("usage", {**counts, "descriptors": process.num_fds(), "memory": process.memory_info().rss})
        dist.barrier()

    def work():
        trainer.append(build(max_steps=saves + 1, save_steps=1, logging_steps=500, **fsdp(2, kind)))
        with leaks.collector_off():
            train(trainer[0], On("step_begin", saves // 5, measure), On("step_begin", saves, measure))
            note("left", leaks.mapped_bytes())

    trainer = []
    done = job.run(work, retention={"num_to_keep": 2})

    assert job.steps() == [saves, saves + 1]
    assert done.notes("usage", rank=0)[0]["buffers"] > 0
    assert done.notes("left") == [0, 0]
    for rank in (0, 1):
        early, late = done.notes("usage", rank)
        for name in ("files", "threads", "keys", "tensors", "buffers"):
            assert late[name] == early[name], name
        assert late["descriptors"] <= early["descriptors"] + 10  # the pool of connections fills up slowly
        # torch defines classes for each file or shard that it writes, and only the collector frees a class.
        torchs_own = (late["picklers"] - early["picklers"]) * (8 << 10)
        assert late["memory"] <= early["memory"] + torchs_own + saves * (128 << 10)


def test_a_full_disk_gives_the_bytes_needed_and_free_in_a_save_and_before_a_restore(begun, jobs, proxy, tmp_path):
    need(os.geteuid() == 0, "root, to mount a small disk")
    small = tmp_path / "small"
    small.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=100k", "none", small], check=True)
    try:
        restoring = begun.fail(lambda: train(build(output_dir=str(small))))
        saving = jobs().fail(lambda: train(build(output_dir=str(small))), workers=1, max_failures=1)
    finally:
        subprocess.run(["umount", "--lazy", small], check=True)

    assert f"to restore a checkpoint: {begun.store.get(8).size} bytes" in restoring.error
    assert proxy.requests("GET", "/checkpoint/") == []
    assert all(part in saving.error for part in ("No room in", "to save step 4", "needed", "free"))
    assert "4096 bytes" not in saving.log
