"""The examples, the README's code and the tutorial, as a user runs them."""

import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from functools import partial

import pytest

from harness.cluster import ROOT, WARM
from ray_ckpt_bridge import CheckpointStore, cli

pytestmark = pytest.mark.cluster

EXAMPLES = ROOT / "examples"


def options_for(job):
    return [f"--storage-path={job.storage}", "--name=run", "--model=tiny", "--steps=2", "--cpus-per-worker=4"]


def example(job, script, *extra, **settings):
    options = [*options_for(job), *extra]

    def launch(make_trainer):
        sys.path.insert(0, str(script.parent))
        sys.argv[1:] = options
        runpy.run_path(str(script), run_name="__main__")

    return job.submit(None, launch=launch, **settings).succeeded(timeout=800)


@pytest.mark.parametrize(
    ("script", "layout", "file"),
    [
        ("lora.py", "ddp", "adapter_model.safetensors"),
        ("fsdp.py", "fsdp-sharded", "pytorch_model_fsdp_0/__1_0.distcp"),
        ("zero3.py", "zero3", "latest"),
    ],
)
def test_an_example_trains(job, script, layout, file):
    hook = {"worker_process_setup_hook": "harness.jobs.recipes.allow_fsdp_on_cpus"} if script == "fsdp.py" else None
    example(job, EXAMPLES / script, runtime_env=hook)

    assert job.store.latest().contents.layout == layout
    assert file in job.files(2)
    assert job.store.exports() == ([] if script == "fsdp.py" else ["model"])


def test_the_example_trains_a_pretrained_model_whose_tokenizer_cannot_pad(job, tmp_path):
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

    vocabulary = {token: index for index, token in enumerate(["<|endoftext|>", *sorted(ByteLevel.alphabet())])}
    tokenizer = GPT2Tokenizer(vocab=vocabulary, merges=[])
    assert tokenizer.pad_token is None
    tokenizer.save_pretrained(tmp_path / "model")
    config = GPT2Config(vocab_size=len(vocabulary), n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained(tmp_path / "model")

    example(job, EXAMPLES / "finetune.py", f"--model={tmp_path / 'model'}")

    assert {"model.safetensors", "tokenizer.json"} <= set(job.files(2))


def pip(folder, *arguments):
    subprocess.run([sys.executable, "-m", "pip", *arguments, "--quiet", "--no-deps"], check=True, cwd=folder)


def test_an_install_from_git_has_every_file_of_the_package_and_its_command(tmp_path):
    """So it trains as the wheel does."""
    pip(tmp_path, "install", "--no-compile", "--target=site", f"git+file://{ROOT}")
    site, command = tmp_path / "site", ["git", "ls-tree", "-r", "--name-only", "HEAD", "ray_ckpt_bridge"]
    installed = {str(path.relative_to(site)) for path in site.glob("ray_ckpt_bridge/**/*") if path.is_file()}

    assert installed == set(subprocess.check_output(command, cwd=ROOT, text=True).split())
    subprocess.run([site / "bin/ray-ckpt", "--help"], env={"PYTHONPATH": str(site)}, cwd=tmp_path, check=True)


def test_the_main_job_runs_outside_the_checkout_from_an_installed_wheel(job, tmp_path):
    pip(tmp_path, "wheel", ROOT)
    pip(tmp_path, "install", "--target=site", *tmp_path.glob("*.whl"))
    site = tmp_path / "site"
    shutil.copy(EXAMPLES / "finetune.py", tmp_path)
    copied = tmp_path / "finetune.py"
    # The driver and the workers find the installed package first, and say so.
    where = "\n    print('imported from', sys.modules['ray_ckpt_bridge'].__file__)\n    trainer.train()"
    copied.write_text(copied.read_text().replace("\n    trainer.train()", where))
    env = {
        **job.cluster.env,
        "PYTHONPATH": f"{site}:{WARM}",
        "RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps({"runtime_env": {"env_vars": {"PYTHONPATH": str(site)}}}),
    }
    done = subprocess.run(
        [sys.executable, copied, *options_for(job)], env=env, cwd=tmp_path, capture_output=True, text=True
    )

    assert done.returncode == 0, done.stderr
    assert set(re.findall(r"imported from (\S+)/ray_ckpt_bridge", done.stdout)) == {str(site)}
    assert (site / "ray_ckpt_bridge/py.typed").exists()
    listing = subprocess.run([site / "bin/ray-ckpt", "verify", job.uri], env=env, cwd=tmp_path, capture_output=True)
    assert listing.returncode == 0, listing.stderr
    assert job.steps() == [2]


def test_the_readmes_code_trains_and_the_model_loads(job, capsys, monkeypatch):
    training, loading = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    storage = job.storage

    def launch(make_trainer):
        from harness.jobs.recipes import build

        exec(training.replace("s3://my-bucket/runs", storage).replace("my-run", "run"), {"build_trainer": build})

    job.run(None, launch=launch)
    assert job.steps() == [4, 8, 12]

    monkeypatch.setenv("RAY_CKPT_CACHE", str(job.folder / "cache"))
    names = {}
    exec(loading.replace("s3://my-bucket/runs/my-run", job.uri), names)
    assert names["model"].config.n_embd == 16
    monkeypatch.setattr(sys, "argv", ["load_model.py", job.uri])
    runpy.run_path(str(EXAMPLES / "load_model.py"), run_name="__main__")
    assert "Loaded GPT2LMHeadModel" in capsys.readouterr().out


def test_the_tutorial(job, tmp_path, monkeypatch):
    text = (ROOT / "docs/tutorial.md").read_text()
    script, loading = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    (tmp_path / "train.py").write_text(script)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_CKPT_CACHE", str(tmp_path / "cache"))

    def launch(arguments, make_trainer):
        os.chdir(tmp_path)
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")

    for line in "".join(re.findall(r"```bash\n(.*?)```", text, re.DOTALL)).splitlines():
        program, *arguments = shlex.split(line)
        if program == "python":
            job.run(None, launch=partial(launch, arguments))
        else:
            with pytest.raises(SystemExit, match=r"^0$"):
                cli.main(arguments)
    exec(loading, names := {})

    crashed, resumed, rolled_back = CheckpointStore("runs/tutorial").report().attempts
    assert (crashed["cause"], resumed["cause"], resumed["last_step"]) == ("lost worker", "finished", 120)
    assert 41 <= resumed["first_step"] <= 75 and rolled_back["first_step"] == 41
    assert rolled_back["stages"][0]["losses"][-1]["value"] < resumed["stages"][0]["losses"][-1]["value"]
    assert "lost worker" in (tmp_path / "report.html").read_text() and names["model"].config.n_embd == 32
