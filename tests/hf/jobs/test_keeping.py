"""Milestones, stages under retention, copies that resume, and their examples, on a cluster."""

import json
import runpy
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

from harness.cluster import ROOT
from harness.jobs.cues import digest, note, wait_for_signal, wipe
from harness.jobs.recipes import build, lora, scored
from harness.jobs.worker import On, crash_at, train
from ray_ckpt_bridge import ConfigurationError, RayTrainReportCallback, export, restore

EXAMPLES = ROOT / "examples"
BY_SCORE = {"num_to_keep": 1, "checkpoint_score_attribute": "eval_score", "checkpoint_score_order": "min"}


def kept(job):
    return [(found.kept, found.step) for found in job.store.kept()]


def run_example(job, name, *options):
    arguments = [f"--storage-path={job.storage}", "--name=run", *options]

    def launch(make_trainer):
        sys.argv[1:] = arguments
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")

    return job.submit(None, launch=launch).succeeded(timeout=800)


@pytest.mark.cluster
def test_a_live_run_is_kept_copied_and_followed_and_the_copy_resumes_exactly(jobs, uninterrupted, monkeypatch):
    job, copy = jobs(), jobs()
    pause = On("step_begin", 9, lambda control: wait_for_signal("go"))
    running = job.submit(
        lambda: train(build(), RayTrainReportCallback(keep_every=6, background=False), pause),
        retention={"num_to_keep": 1},
        prepare=True,
    )
    running.wait_for(lambda: job.steps() == [8] and job.store.listed_by_ray() == [job.store.latest().name])
    store = job.store
    with ThreadPoolExecutor(1) as pool:
        following = pool.submit(list, store.follow(every=0.5, patience=120))
        try:
            store.keep(store.get(8), "mine")
            store.copy(copy.uri)
            for refused in (lambda: store.remove(8), store.repair):
                with pytest.raises(ConfigurationError, match="looks live"):
                    refused()
        finally:
            job.signal("go")
        assert running.succeeded().weights == uninterrupted
        assert [found.step for found in following.result(timeout=30)] == [8, 12]
    assert (job.steps(), kept(job)) == ([12], [("mine", 8), ("step-8", 8), ("step-12", 12)])

    monkeypatch.setattr(sys, "argv", ["evaluate_each.py", job.uri, f"--results={job.folder / 'scores'}"])
    for _ in range(2):
        runpy.run_path(str(EXAMPLES / "evaluate_each.py"), run_name="__main__")
    assert [json.loads(line)["step"] for line in (job.folder / "scores").read_text().splitlines()] == [8, 12]

    copy.store.remove(8)  # which leaves Ray an empty list, and the resume only kept copies
    done = copy.run(lambda: (wipe(), train(build())))
    assert (done.steps, done.weights) == ([9, 10, 11, 12], uninterrupted)
    assert done.lines("WARNING") == []


@pytest.mark.cluster
def test_two_stages_survive_a_crash_under_retention_by_score_and_export_once(job):
    def work():
        wipe()
        first = train(scored({2: 1.0}, max_steps=6, load_best_model_at_end=True))
        note("first", digest(first.model))
        first.save_model("out/model")
        note("export", export("out/model"))
        second = scored({2: 5.0}, max_steps=6, load_best_model_at_end=True, output_dir="out/second")
        best = On("step_end", 2, lambda control: note("best", digest(second.model)))
        train(second, RayTrainReportCallback(background=False), best, crash_at(5))
        note("second", digest(second.model))

    done = job.run(work, retention=BY_SCORE, max_failures=1)

    assert done.steps[:11] == [*range(1, 7), *range(1, 6)] and done.steps[11:] == [5, 6]
    assert len(done.notes("first")) == 4 and len(set(done.notes("first"))) == 1
    assert set(done.notes("second")) == set(done.notes("best"))
    assert kept(job) == [("stage-0-best", 2), ("stage-0-last", 6)]
    assert [(found.stage, found.step) for found in job.store.list()] == [(1, 2), (1, 6)]
    assert {found.uri for found in job.store.export().list()} == set(done.notes("export"))
    assert len(set(done.notes("export"))) == 1
    assert done.lines("damaged") == []


def test_a_retry_exports_again_only_what_differs_or_is_damaged(job):
    def export_all(changed):
        folder = Path("out/files")
        folder.mkdir(parents=True, exist_ok=True)
        for name in ("same", "changed", "damaged", "fewer", "more"):
            (folder / "data").write_text(f"{changed and name == 'changed':d}")
            (folder / "extra").unlink(missing_ok=True)
            if name == ("more" if changed else "fewer"):
                (folder / "extra").write_text("extra")
            export(folder, name)
        for name, alpha in (("same-adapter", 8), ("rescaled-adapter", 16 if changed else 8)):
            model = lora(lora_alpha=alpha, target_modules=["c_attn", "c_fc"])
            # PEFT writes this set in the order of each process's own hashes.
            model.peft_config["default"].target_modules = sorted(["c_attn", "c_fc"], reverse=changed)
            model.save_pretrained("out/adapter")
            export("out/adapter", name)

    job.run(lambda: export_all(False), workers=1)
    versions = job.store.export("damaged")
    versions.remote.write(f"{versions.latest().name}/checkpoint/data", b"x")
    job.run(lambda: export_all(True), workers=1)
    counts = {name: len(job.store.export(name).list()) for name in job.store.exports()}
    assert (counts.pop("same-adapter"), counts.pop("rescaled-adapter")) == (1, 2)
    assert counts == {"same": 1, "changed": 2, "damaged": 2, "fewer": 2, "more": 2}


@pytest.mark.cluster
def test_the_sft_then_dpo_example_gives_an_adapter_that_loads_on_another_machine(job, tmp_path):
    from tokenizers.pre_tokenizers import ByteLevel

    vocabulary = {token: index for index, token in enumerate(["<|endoftext|>", *sorted(ByteLevel.alphabet())])}
    GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(tmp_path / "model")
    config = GPT2Config(vocab_size=len(vocabulary), n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained(tmp_path / "model")

    run_example(
        job, "sft_then_dpo.py", f"--model={tmp_path / 'model'}", "--steps=2", "--save-steps=1", "--cpus-per-worker=4"
    )

    assert [(found.stage, found.step) for found in job.store.list()] == [(1, 1), (1, 2)]
    assert kept(job) == [("stage-0-last", 2)]
    base = job.store.latest().contents.origin["base"]
    assert base["uri"] == job.store.export("merged").latest().uri
    shutil.rmtree(base["path"], ignore_errors=True)
    merged = AutoModelForCausalLM.from_pretrained(restore(job.uri, tmp_path / "merged", export="merged"))
    for name, choice in (("export", {"export": "dpo"}), ("checkpoint", {"weights_only": True})):
        model = AutoModelForCausalLM.from_pretrained(restore(job.uri, tmp_path / name, **choice))
        weights = model.transformer.h[0].attn.c_attn.base_layer.weight
        assert weights.equal(merged.transformer.h[0].attn.c_attn.weight)


@pytest.mark.cluster
def test_the_tune_example_keeps_its_best_trial(job):
    done = run_example(job, "tune.py", "--steps=2", "--rates", "0.0", "0.01")
    assert "Best: run-rate-0.01" in done.log
    assert job.s3.keys(f"{job.prefix}/run-rate-0.01/kept/step-2/")
