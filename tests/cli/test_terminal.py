"""The program as a process: on a terminal, in a pipe, and what it imports."""

import json
import os
import re
import subprocess

import pytest

from ray_ckpt_bridge.store.installed import installed_versions
from tests.cli.runs import COMMAND, ROOT, Run, in_a_pipe, on_a_terminal

HOSTILE = "[bold]x[/red]:smile:\x1b]0;title\x07\x9b\u202e\n"
AS_TEXT = r"[bold]x[/red]:smile:\x1b]0;title\x07\x9b\u202e\n"
TRAINING = {"torch", "transformers", "ray"}


def imported(*arguments):
    code, _, err = in_a_pipe(*arguments, PYTHONPROFILEIMPORTTIME="1")
    assert code == 0, err
    return set(re.findall(r"^import time:.*\| +(\w+)", err, re.MULTILINE))


@pytest.mark.parametrize("option", ["--help", "--version"])
def test_help_and_version_import_nothing_heavy(option):
    assert imported(option) & {"typer", "boto3", "botocore", "pyarrow", *TRAINING} == {"typer"}


def test_no_command_imports_the_training_stack(s3_run, tmp_path):
    s3_run.save(1)
    modules = imported("pull", s3_run.uri, tmp_path / "to", "--weights-only") | imported("doctor", s3_run.uri)
    assert modules & {"boto3", *TRAINING} == {"boto3"}


def test_help_names_every_command(cli):
    code, out, _ = cli()
    assert code == 0
    assert re.findall(r"^  (\w+) ", out.partition("Commands:")[2].partition("Exit")[0], re.MULTILINE) == [
        *("ls", "show", "verify", "pull", "keep", "cp", "diff", "rm", "gc", "repair", "report", "rollback", "doctor")
    ]


def test_version(cli, monkeypatch):
    monkeypatch.setitem(installed_versions(), "ray-ckpt-bridge", "1.2.3")
    assert cli("--version") == (0, "ray-ckpt 1.2.3\n", "")


def test_the_shell_can_complete_a_command():
    outcome = in_a_pipe(_RAY_CKPT_COMPLETE="complete_bash", COMP_WORDS="ray-ckpt ve", COMP_CWORD="1")
    assert outcome[:2] == (0, "verify\n")


@pytest.mark.parametrize("command", ["verify", "pull"])
def test_a_terminal_gets_a_bar_and_stdout_stays_data(run, tmp_path, command):
    run.save(1)
    rest = [tmp_path / "to"] if command == "pull" else []
    code, out, shown = on_a_terminal(command, run.uri, *rest, "--json", stdout=subprocess.PIPE)
    assert code == 0 and json.loads(out)
    shown = re.sub(r"\x1b\[[\d;?]*\w", "", shown)
    assert re.search(r"1\.3/1\.3 kB +\S+( \w+/s)? +0:00:00", shown), shown


def test_a_pipe_gets_no_bar_even_with_colour_forced(run, tmp_path):
    run.save(1)
    outcome = in_a_pipe("pull", run.uri, tmp_path / "to", FORCE_COLOR="1", TERM="xterm")
    assert outcome == (0, f"{tmp_path / 'to'}\n", "Pulled step 1 (1.3 kB, verified).\n")


def test_names_print_as_text_on_a_terminal(run):
    run.save(1, metrics={HOSTILE: HOSTILE}, arguments={HOSTILE: 1})
    code, _, shown = on_a_terminal("show", run.uri)
    assert code == 0 and "\x1b[1mMETRIC" in shown
    assert shown.count(AS_TEXT) == 3


def test_names_print_as_text_in_tables_messages_and_json(cli, tmp_path):
    storage = tmp_path / "storage"
    run = Run(storage / "[red]\x1b[2J", tmp_path)
    run.save(1, metrics={HOSTILE: 1})
    assert f"{AS_TEXT}=1" in cli("ls", run.uri).out
    assert "[red]\\x1b[2J " in cli("ls", storage).out
    cli("ls", storage / "other").fails(3, r"[red]\x1b[2J")
    outcome = cli("ls", run.uri, "--json")
    assert outcome.out.isascii() and outcome.json[0]["metrics"] == {HOSTILE: 1}


def test_an_ascii_locale_is_no_crash(run):
    run.save(1, metrics={"précision": 1})
    code, out, _ = in_a_pipe("ls", run.uri, PYTHONIOENCODING="ascii")
    assert code == 0 and r"pr\xe9cision=1" in out


def test_a_reader_that_leaves_does_not_turn_success_into_damage(run):
    run.save(1)
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*COMMAND, "verify", run.uri], stdout=writing, stderr=subprocess.PIPE, cwd=ROOT)
    os.close(writing)
    assert (done.returncode, done.stderr) == (0, b"1 ok.\n")
