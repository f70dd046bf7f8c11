"""We delete only what the run wrote, and store nothing that is not for the bucket."""

import io
from pathlib import Path

import torch
from huggingface_hub.utils import filter_repo_objects

from harness.jobs.cues import note
from harness.jobs.recipes import build
from harness.jobs.worker import On, train, train_alone
from ray_ckpt_bridge import export
from tests.store.saving import read_tree, write_tree

TOKEN = "hf_" + "s3cr3t" * 6


def contents(folder):
    return sorted(data for data in read_tree(folder).values() if data.startswith(b"mine"))


def test_another_jobs_folders_are_moved_aside_in_a_resume_and_in_a_save(begun, uninterrupted):
    files = {
        f"checkpoint-{step}/{name}": f"mine {step} {name}".encode()
        for step in (4, 8, 12)
        for name in ("mine.gguf", "model.safetensors")
    }
    outputs = [write_tree(begun.cluster.disk(node) / "out", files) for node in begun.cluster.nodes]

    done = begun.run(lambda: train(build()))

    assert done.weights == uninterrupted
    assert [contents(output) for output in outputs] == [sorted(files.values())] * 2
    assert "mine.gguf" not in begun.files(12)
    for step in (8, 12):
        assert done.lines(f"_moved-aside/checkpoint-{step}")
    assert begun.local_folders() == [["checkpoint-12", "checkpoint-4"]] * 2


def test_the_callback_alone_prunes_around_files_that_it_did_not_store(job):
    files = {"checkpoint-4/mine.gguf": b"mine"}
    outputs = [write_tree(job.cluster.disk(node) / "out", files) for node in job.cluster.nodes]

    def work():
        trainer = build(max_steps=8, save_total_limit=1)
        train_alone(trainer, On("step_end", 1, lambda control: setattr(trainer.args, "save_total_limit", None)))

    job.run(work)

    assert [contents(output) for output in outputs] == [[b"mine"]] * 2


def test_a_push_to_the_hub_would_take_nothing_of_ours_even_in_mid_upload(job, proxy):
    def look(control):
        paths = [str(path.relative_to("out")) for path in Path("out").rglob("*") if path.is_file()]
        note("files", len(paths))
        note("pushed", list(filter_repo_objects(paths, ignore_patterns=["_*", "checkpoint-*"])))

    held = proxy.hold("PUT", "optimizer.pt")
    running = job.submit(lambda: train(build(max_steps=6), On("step_begin", 5, look)))
    running.wait_for(lambda: len(running.notes("pushed")) == 2)
    held.release()

    assert running.succeeded().notes("pushed") == [[], []]
    assert min(running.notes("files")) > 2


def test_no_token_reaches_the_bucket(job):
    def work():
        for run, output in ((train, "out"), (train_alone, "alone")):
            trainer = build(max_steps=1, hub_token=TOKEN, output_dir=output)
            trainer.args.model_init_kwargs = {"token": "another-secret", "revision": "main"}
            run(trainer).save_model(f"{output}/final")
            export(f"{output}/final")
            note("token", trainer.args.hub_token)

    done = job.run(work)

    stored = {key: job.s3.read(key) for key in job.s3.keys(job.prefix)}
    assert [key for key, data in stored.items() if TOKEN.encode() in data or b"another-secret" in data] == []
    arguments = [torch.load(io.BytesIO(stored[key]), weights_only=False) for key in stored if "training_args" in key]
    assert [(each.hub_token, each.learning_rate) for each in arguments] == [(None, 0.01)] * 4
    assert arguments[0].model_init_kwargs == {"token": None, "revision": "main"}
    assert set(done.notes("token")) == {TOKEN}
    assert job.damage() == []
