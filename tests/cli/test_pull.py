import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from harness.s3 import wait_until
from tests.cli.runs import COMMAND, ROOT
from tests.store.saving import BLOCK, read_tree, trainer_files, write_tree


@pytest.fixture
def to(tmp_path):
    return tmp_path / "my model"


def test_pull_puts_the_latest_files_directly_in_the_folder(cli, any_run, to):
    any_run.save(1)
    any_run.save(2)
    any_run.abandon(3)
    assert cli("pull", any_run.uri, to)[:2] == (0, f"{to}\n")
    assert read_tree(to) == trainer_files(2)
    again = cli("pull", any_run.uri, to, "--json").json
    assert (again["step"], again["path"], again["verified"]) == (2, str(to), True)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--step", 2], trainer_files(2)),
        (["--best"], trainer_files(1)),
        (["--export", "model"], {"model.safetensors": b"newer"}),
        (["--weights-only"], {path: trainer_files(3)[path] for path in ("model.safetensors", "trainer_state.json")}),
    ],
)
def test_options_choose_what_is_pulled(cli, run, to, options, expected):
    for step in (1, 2, 3):
        run.save(step, best_step=1)
    run.export("model", {"model.safetensors": b"older"})
    run.export("model", {"model.safetensors": b"newer"})
    assert cli("pull", run.uri, to, *options).code == 0
    assert read_tree(to) == expected


def test_sharded_weights_are_merged_only_when_asked(cli, run, to, monkeypatch):
    files = {"trainer_state.json": b"{}", "pytorch_model_fsdp_0/__0_0.distcp": b"shard"}
    name = run.save(1, files, layout="fsdp-sharded")
    calls = []

    def download_weights(store, checkpoint, to, *, overwrite, progress):
        calls.append((store.uri, checkpoint.name, to, overwrite))

    merger = SimpleNamespace(download_weights=download_weights)
    monkeypatch.setitem(sys.modules, "ray_ckpt_bridge.state.stored_shards", merger)
    assert cli("pull", run.uri, to, "--json").json["merged"] is False
    assert (read_tree(to), calls) == (files, [])
    assert cli("pull", run.uri, to, "--weights-only", "--force", "--json").json["merged"] is True
    assert calls == [(run.uri, name, to, True)]


def test_other_files_are_replaced_only_with_force(cli, run, to):
    run.save(1)
    mine = {"model.safetensors": b"mine", "notes.txt": b"keep me"}
    write_tree(to, mine)
    cli("pull", run.uri, to).fails(5, "model.safetensors", "--force")
    assert read_tree(to) == mine
    assert cli("pull", run.uri, to, "--force").code == 0
    assert read_tree(to) == trainer_files(1) | {"notes.txt": b"keep me"}


def test_damage_leaves_no_file_that_could_be_loaded(cli, any_run, to):
    any_run.flip_a_bit(any_run.save(1))
    cli("pull", any_run.uri, to).fails(1, "Step 1", "model.safetensors")
    assert list(to.glob("[!.]*")) == []


def test_passing_over_a_damaged_checkpoint_is_said_aloud(cli, run, to):
    run.save(1)
    name = run.save(2)
    run.remote.write(f"{name}/manifest.json", b"")
    code, _, err = cli("pull", run.uri, to)
    assert (code, read_tree(to)) == (0, trainer_files(1))
    assert "warning: Taking step 1" in err and name in err
    cli("pull", run.uri, to, "--step", 2).fails(1, name)


def test_a_checkpoint_of_rays_own_callback_comes_with_a_warning(cli, any_run, to):
    name, files = any_run.save_as_ray_does(5)
    any_run.tell_ray(name)
    outcome = cli("pull", any_run.uri, to, "--json")
    assert (read_tree(to), outcome.json["verified"]) == (files, False)
    assert "no hashes" in outcome.err


def test_an_interrupted_pull_continues(cli, s3, s3_run, prefix, proxy, to):
    files = trainer_files(1, weights=BLOCK + 1000)
    s3_run.save(1, files)
    uri, tail = s3.uri(prefix, proxy.port), f"bytes={BLOCK}-{BLOCK + 999}"
    proxy.inject("503", "GET", "model.safetensors", when=lambda request: request.headers["range"] == tail, times=None)

    def has_first_block():
        return any(path.read_bytes()[:BLOCK] == files[path.name][:BLOCK] for path in to.rglob("model.safetensors"))

    with subprocess.Popen(
        [*COMMAND, "pull", uri, to],
        cwd=ROOT,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits "ignore"
    ) as process:
        wait_until(lambda: has_first_block() or process.poll() is not None, "the first block")
        process.send_signal(signal.SIGINT)
        err = process.communicate()[1]
    assert process.returncode == 130, err
    assert "to continue" in err and "Traceback" not in err

    proxy.clear()
    proxy.log.clear()
    assert cli("pull", uri, to).code == 0
    assert read_tree(to) == files
    assert [request.headers["range"] for request in proxy.requests("GET", "model.safetensors")] == [tail]


def test_what_cannot_be_pulled_says_what_can(cli, run, to):
    run.save(1)
    run.abandon(2)
    run.export("model", {"model.safetensors": b"w"})
    cli("pull", run.uri, to, "--step", 2).fails(3, "never committed")
    cli("pull", run.uri, to, "--export", "merged").fails(3, "'merged'", "Its exports: model")
    cli("pull", run.uri, to, "--best").fails(3, "no best checkpoint")
    cli("pull", run.uri, to, "--best", "--export", "model").fails(2, "only one")
    assert not to.exists()


def test_the_destination_must_be_a_local_folder(cli, run, to, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run.save(1)
    cli("pull", run.uri, "").fails(2, "local folder")
    cli("pull", run.uri, "s3://ckpt/elsewhere").fails(2, "local folder")
    to.write_text("a file")
    cli("pull", run.uri, to).fails(5, str(to))
