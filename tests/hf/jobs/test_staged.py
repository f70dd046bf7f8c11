"""Saves that are copied to memory, and written while training goes on."""

import errno
import shutil
import threading
import time
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file
from transformers import Trainer

from harness.agents import with_agents
from harness.jobs.cues import die, first_time, note, rank, wait_for_signal
from harness.jobs.recipes import build, fsdp, gpt2, lora, zero
from harness.jobs.worker import On, crash_at, note_uninterrupted, train
from ray_ckpt_bridge import RayTrainReportCallback
from ray_ckpt_bridge.cluster.disks.disk import Disk
from ray_ckpt_bridge.cluster.disks.messages import LargeMessages
from ray_ckpt_bridge.engine import engine
from ray_ckpt_bridge.hf.readers import is_large
from ray_ckpt_bridge.state import memory
from ray_ckpt_bridge.state.staging import stager
from ray_ckpt_bridge.store.transfer.upload import block_hashes
from ray_ckpt_bridge.upstream import serialization_api


def in_zero3(**changes):
    import deepspeed

    deepspeed.zero.Init.param_id = 0  # it numbers weights across all models of a process, and stores the numbers
    return build(**zero(3), **changes)


LAYOUTS = {
    "ddp": lambda **changes: build(**changes),
    "lora": lambda **changes: build(lora(), **changes),
    "fsdp1-full": lambda **changes: build(**fsdp(1, "FULL_STATE_DICT"), **changes),
    "fsdp2-sharded": lambda **changes: build(**fsdp(2, "SHARDED_STATE_DICT"), **changes),
    "zero2": lambda **changes: build(**zero(2), **changes),
    "zero3": in_zero3,
}


def large_files(step):
    folder = Path(f"out/checkpoint-{step}")
    return [
        path.name
        for path in folder.rglob("*")
        if path.is_file()
        and path.stat().st_size > 9000
        and is_large(path.relative_to(folder).as_posix())
        and path.suffix != ".py"
    ]


def test_files_that_are_written_after_the_next_steps_equal_those_written_at_once(job):

    def work():
        write_staged, later = engine.write_staged, threading.Event()
        stager.WORTH_A_FORECAST, stager.WORTH_TAKING_OVER = 0, 1

        def release(control):
            note("early", large_files(2))
            later.set()

        for make in LAYOUTS.values():
            train(make(max_steps=4, save_steps=2), RayTrainReportCallback(staged=False))
            later.clear()
            with patch.object(engine, "write_staged", lambda *all: later.wait(120) and write_staged(*all)):
                train(make(max_steps=4, save_steps=2), On("step_end", 4, release))

    done = job.submit(work).succeeded(timeout=800)
    assert done.notes("early") == [[]] * 2 * len(LAYOUTS)
    assert done.lines("Training waits") == done.lines("again") == done.lines("WARNING") == []
    saves = [found.contents.files for found in job.store.list() if found.step == 2]
    for name, *pair in zip(LAYOUTS, saves[::2], saves[1::2], strict=True):
        # The index of a sharded folder holds a random ID.
        at_once, staged = (
            {entry.path: is_large(entry.path) and ".metadata" not in entry.path and entry.blocks for entry in files}
            for files in pair
        )
        assert staged == at_once, name


def test_no_rank_writes_while_the_leader_of_its_disk_lists_the_folder(job):
    def work():
        def slowly(disk, step, **options):
            time.sleep(0.5 * disk.leads)
            if disk.leads and step == 1:
                note("early", large_files(step))
            return link(disk, step, **options)

        link = Disk.link_for_upload
        with patch.object(Disk, "link_for_upload", slowly):
            train(LAYOUTS["fsdp2-sharded"](max_steps=2, save_steps=1))

    assert job.run(work, per_node=2).notes("early") == [[]]


def test_a_folder_that_is_removed_before_or_after_the_late_write_is_stored_whole(job):
    def work():
        def rotate(step):
            shutil.rmtree(f"out/checkpoint-{step}", ignore_errors=True)

        def writing(group, place, disk, step, *rest):
            if step == 2:
                rotate(step)
            return write_staged(group, place, disk, step, *rest)

        def agreeing(messages, purpose, *rest):
            if purpose == "write out step 3":
                rotate(3)
            return scatter(messages, purpose, *rest)

        write_staged, scatter = engine.write_staged, LargeMessages.scatter
        with patch.object(engine, "write_staged", writing), patch.object(LargeMessages, "scatter", agreeing):
            for name in ("ddp", "fsdp2-sharded"):
                train(LAYOUTS[name](max_steps=4, save_steps=1))
                note("left", [Path(f"out/checkpoint-{step}").exists() for step in (2, 3)])

    done = job.run(work)
    saves = [[entry.path for entry in found.contents.files] for found in job.store.list()]
    assert saves == [saves[0]] * 4 + [saves[4]] * 4
    assert done.notes("left") == [[False, False]] * 4
    assert done.lines("WARNING") == job.damage() == []


def test_whoever_reads_the_folder_right_after_a_save_finds_it_whole(job):
    def read(*_):
        folder = f"out/checkpoint-{len(seen) + 1}"
        seen.append(bool(rank() or (load_file(f"{folder}/model.safetensors") and torch.load(f"{folder}/optimizer.pt"))))

    class Reading(Trainer):
        def _save_checkpoint(self, *args):
            super()._save_checkpoint(*args)
            read()

    def pushing():
        trainer = build(**short)
        trainer.args.push_to_hub, trainer._push_from_checkpoint = True, read
        return trainer

    def saving_by_itself():
        trainer = build(**{**short, "save_strategy": "no"})
        trainer.add_callback(On("step_end", None, lambda control: read(trainer._save_checkpoint(trainer.model, None))))
        return trainer

    def work():
        for make in (
            lambda: build(extras={"callbacks": [] if rank() else [On("save", None, read)]}, **short),
            lambda: build(kind=Reading, **short),
            pushing,
            saving_by_itself,
        ):
            seen.clear()
            train(make())
            note("seen", seen)

    seen, short = [], {"max_steps": 3, "save_steps": 1}
    done = job.run(work)
    assert done.notes("seen", rank=0) == [[True] * 3] * 4
    reasons = [line.partition(", as ")[2].split()[0] for line in done.lines("Training waits while its files")]
    assert reasons == ["On.on_save", "Reading._save_checkpoint", "push_to_hub"]


def test_always_stages_in_spite_of_a_callback_and_a_node_decides_for_all_of_its_ranks(job):
    def work():
        def staged(*callbacks, **options):
            saves.clear()
            train(
                build(gpt2(width=128, layers=2), max_steps=2, save_steps=1),
                *callbacks,
                RayTrainReportCallback(**options),
            )
            note("staged", len(saves))

        def sharded():
            train(build(gpt2(width=128, layers=2), max_steps=2, save_steps=1, **fsdp(2, "SHARDED_STATE_DICT")))
            note("staged", len(saves))

        write_staged, saves = engine.write_staged, []
        with patch.object(engine, "write_staged", lambda *all: saves.append(0) or write_staged(*all)):
            staged(On("save", None, lambda control: None))
            staged(On("save", None, lambda control: None), staged="always")
            saves.clear()
            with patch.object(memory, "room", lambda margin: 4_000_000):  # for any file, and for either rank's 2.4 MB
                sharded()

    done = job.run(work, per_node=2)
    assert done.notes("staged", rank=0) == [0, 1, 0]
    assert done.lines("the copy needs 4.9 MB more memory, and the node can spare 4.0 MB")


def test_a_failure_and_a_kill_in_the_late_write_cost_only_that_save(job):
    def work():
        note_uninterrupted(build)
        write = serialization_api.write_records

        def faulty(records, storages, to):
            if "checkpoint-8" in str(to):
                to.write_bytes(b"half")
                if first_time("full"):
                    raise OSError(errno.ENOSPC, "No space left on device")
                if first_time("kill"):
                    die()
            write(records, storages, to)

        with patch.object(serialization_api, "write_records", faulty):
            train(build())

    done = job.run(work, max_failures=2)
    assert "No room in" in done.log
    assert len(done.lines("Resuming from step 4")) == 2
    assert done.weights == done.expected
    assert job.steps() == [4, 8, 12]
    assert done.lines("Moved") == []


def test_blocks_are_sent_during_the_write_and_count_only_if_they_equal_the_finished_file(job, proxy):
    def work():
        def halting(records, storages, to):
            """It goes on once a part has been sent. Step 2's then changes that part, and step 3's size is wrong."""
            write(records, storages, whole := Path(to.name))
            data, step = whole.read_bytes(), int(to.parent.name.split("-")[1])
            with open(to, "wb", buffering=0) as file:
                file.write(b"!" * 9 + data[9 : 6 << 20] if step == 2 else data[: 6 << 20])
                wait_for_signal(f"sent {step}")
                file.write(data[6 << 20 :])
                file.seek(0)
                file.write(data[:9])
            note("hashes", block_hashes(to))

        def size(*arguments):
            return size_of(*arguments) + (len(sizes) == 2), sizes.append(0)

        with_agents()
        write, size_of, sizes = serialization_api.write_records, serialization_api.size_of_records, []
        assert serialization_api.can_save_later()
        model = gpt2()
        model.transformer.wpe = torch.nn.Embedding(100_000, 16)
        with patch.multiple(serialization_api, write_records=halting, size_of_records=lambda *all: size(*all)[0]):
            train(build(model, max_steps=4, save_steps=1))

    running = job.submit(work)
    for step in (1, 2, 3):
        running.wait_for(
            lambda step=step: any(f"step0000000{step}" in each.path for each in proxy.requests("PUT", "optimizer.pt"))
        )
        job.signal(f"sent {step}")
    done = running.succeeded()
    stored = [
        entry.blocks
        for step in (1, 2, 3)
        for entry in job.store.get(step).contents.files
        if entry.path == "optimizer.pt"
    ]
    assert (stored, job.damage()) == (done.notes("hashes"), [])
    assert len(done.lines("optimizer.pt again")) == 2


@pytest.mark.cluster
def test_frozen_weights_are_sent_once_and_each_checkpoint_stands_alone(job, proxy):
    def make():
        model = gpt2()
        model.frozen = torch.nn.Parameter(torch.rand(12_000_000, generator=torch.Generator().manual_seed(0)), False)
        return build(model, max_steps=8, save_steps=2)

    def work():
        note_uninterrupted(make)
        train(make(), crash_at(7, committed=6))

    done = job.run(work, max_failures=1, retention={"num_to_keep": 1})
    assert done.weights == done.expected
    assert done.lines("WARNING") == job.damage() == []
    # All of it in each attempt's first save. In the others, the block with the weights that are trained.
    assert 2 < sum(request.bytes_in for request in proxy.requests("PUT")) / job.store.latest().size < 2.5
