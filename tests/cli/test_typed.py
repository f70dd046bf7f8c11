"""What people type, and what comes back when it is wrong."""

import shutil

import pytest

from harness.s3 import BUCKET, KEY, SECRET
from ray_ckpt_bridge import CheckpointStore
from tests.cli.runs import Run
from tests.store.saving import read_tree, trainer_files


def test_every_spelling_of_a_run_works(cli, s3, s3_run, prefix):
    s3_run.save(1)
    storage = prefix.removesuffix("/run")
    for uri in (f"s3://{BUCKET}/{prefix}/", f"S3://{BUCKET}/{prefix}", f"s3a://{BUCKET}/{prefix}"):
        assert cli("ls", uri, "--json", "--endpoint-url", s3.endpoint).steps == [1]
    for uri in (s3.uri(prefix), s3.uri(f"{prefix}/"), f"{s3.uri(storage)}/run"):
        assert cli("ls", uri, "--json").steps == [1]


def test_every_spelling_of_a_path_works(cli, run, tmp_path, monkeypatch):
    run.save(1)
    monkeypatch.chdir(run.uri)
    monkeypatch.setenv("HOME", str(tmp_path))
    for path in (".", "../run/", "~/storage/run", f"file://{run.uri}"):
        assert cli("ls", path, "--json").steps == [1]


@pytest.mark.parametrize("name", ["lr 1e-4 + warm-up", "café 模型", "100%"])
def test_unusual_names_work(cli, s3, tmp_path, name):
    storage = s3.new_prefix()
    run = Run(s3.uri(f"{storage}/{name}"), tmp_path)
    run.save(1)
    assert s3.keys(f"{storage}/{name}/attempts")
    assert name in cli("ls", s3.uri(storage)).out
    assert cli("pull", run.uri, tmp_path / name).code == 0
    assert read_tree(tmp_path / name) == trainer_files(1)


@pytest.mark.parametrize("ending", ["", "/", "/checkpoint", "/manifest.json"])
def test_a_checkpoints_own_folder_stands_for_that_checkpoint(cli, s3, s3_run, prefix, tmp_path, ending):
    uri = s3.uri(f"{prefix}/{s3_run.save(1)}{ending}")
    s3_run.flip_a_bit(s3_run.save(2))
    assert [(row["step"], row["latest"]) for row in cli("ls", uri, "--json").json] == [(1, False)]
    assert cli("verify", uri, "--json").steps == [1]
    assert cli("pull", uri, tmp_path / "to").code == 0
    assert read_tree(tmp_path / "to") == trainer_files(1)


def test_a_copied_checkpoint_can_be_verified(cli, run, tmp_path):
    copy = shutil.copytree(f"{run.uri}/{run.save(7)}", tmp_path / "keeper")
    assert cli("verify", copy, "--json").steps == [7]
    (copy / "checkpoint" / "scheduler.pt").unlink()
    assert cli("verify", copy).code == 1


def test_the_endpoint_comes_from_an_option_on_either_side_or_a_variable(cli, s3, s3_run, prefix, monkeypatch):
    s3_run.save(1)
    uri = f"s3://{BUCKET}/{prefix}"
    assert cli("--endpoint-url", s3.endpoint, "--json", "ls", uri).steps == [1]
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.endpoint)
    assert cli("ls", uri, "--json").steps == [1]


def test_a_profile_supplies_the_credentials(cli, s3_run, tmp_path, monkeypatch):
    s3_run.save(1)
    (tmp_path / "keys").write_text(f"[lab]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    cli("ls", s3_run.uri).fails(4, "credentials")
    cli("ls", s3_run.uri, "--profile", "typo").fails(4, "typo")
    assert cli("ls", s3_run.uri, "--json", "--profile", "lab").steps == [1]
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert cli("ls", s3_run.uri, "--json").steps == [1]


@pytest.mark.parametrize("command", ["ls", "show", "verify", "pull", "gc", "repair"])
def test_a_wrong_bucket_or_run_is_named(cli, s3, s3_run, prefix, tmp_path, command):
    s3_run.save(1)
    rest = [tmp_path / "to"] if command == "pull" else []
    cli(command, "s3://ckpts/run", *rest, "--endpoint-url", s3.endpoint).fails(4, "s3://ckpts/run", "NoSuchBucket")
    cli(command, s3.uri(f"{prefix}2"), *rest).fails(3, f"{prefix}2", "Beside it: run")
    cli(command, s3.uri(f"{prefix}/checkpoint_000009"), *rest).fails(3, "checkpoint_000009", "checkpoint_a0")
    cli(command, tmp_path / "absent", *rest).fails(3, "absent")


@pytest.mark.parametrize("command", ["show", "verify", "pull"])
def test_a_wrong_step_is_named_with_those_that_exist(cli, run, tmp_path, command):
    run.save(10)
    run.save(20)
    rest = [tmp_path / "to"] if command == "pull" else []
    cli(command, run.uri, *rest, "--step", 15).fails(3, "step 15", "20, 10")


def test_an_unreachable_store_is_not_an_empty_one(cli, nowhere, impatient):
    cli("ls", "s3://ckpt/run", "--json", "--endpoint-url", nowhere).fails(4, "s3://ckpt/run", nowhere)


@pytest.mark.parametrize(
    ("arguments", "word"),
    [
        (["ls"], "RUN"),
        (["list", "x"], "list"),
        (["show", "x", "--step", "last"], "--step"),
        (["ls", ""], "s3://"),
        (["ls", "s3://"], "bucket"),
        (["ls", "s3:/ckpt/run"], "slash"),
    ],
)
def test_wrong_usage_exits_2(cli, arguments, word):
    cli(*arguments).fails(2, word)


def test_no_message_repeats_a_login(cli, s3, nowhere, impatient):
    uri = f"s3://{KEY}:{SECRET}@{BUCKET}/absent"
    for arguments in (
        ["ls", uri, "--endpoint-url", s3.endpoint],
        ["ls", "x", uri],
        [uri],
        ["doctor", "s3://ckpt/x", "--json", "--endpoint-url", nowhere.replace("//", f"//{KEY}:{SECRET}@")],
    ):
        code, out, err = cli(*arguments)
        assert code != 0 and SECRET not in out + err


def test_a_bug_is_one_line_unless_debugging(cli, run, monkeypatch):
    monkeypatch.setattr(CheckpointStore, "list", lambda self: 1 / 0)
    cli("ls", run.uri).fails(70, "ZeroDivisionError", "RAY_CKPT_DEBUG")
    monkeypatch.setenv("RAY_CKPT_DEBUG", "1")
    code, _, err = cli("ls", run.uri)
    assert code == 70 and err.startswith("Traceback") and "1 / 0" in err


def test_debugging_changes_no_exit_code(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_CKPT_DEBUG", "1")
    code, _, err = cli("show", tmp_path / "none")
    assert code == 3 and err.startswith("Traceback")
