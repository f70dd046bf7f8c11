import os
import shutil

import pytest

from ray_ckpt_bridge.store.records import heartbeat, ray_list
from tests.cli.runs import Run, killed_at, living
from tests.store.saving import BLOCK, read_tree, trainer_files


def test_a_kept_checkpoint_is_listed_verified_pulled_and_removed(cli, run, tmp_path):
    first, second = run.save(1), run.save(2)
    run.tell_ray(first, second)
    with living(run):
        kept = cli("keep", run.uri, "--step", 1, "--as", "early", "--json").json
    assert (kept["name"], kept["verified"]) == (f"kept/early/{first}", True)
    assert cli("rm", run.uri, "--step", 1, "--yes").code == 0

    rows = cli("ls", run.uri, "--json").json
    assert [(row["step"], row["kept"], row["latest"]) for row in rows] == [(1, "early", False), (2, None, True)]
    assert "kept:early" in cli("ls", run.uri).out
    for number, place in enumerate([[run.uri, "--kept", "early/"], [run.uri, "--step", 1], [kept["uri"]]]):
        assert cli("pull", *place, tmp_path / str(number)).code == 0
        assert read_tree(tmp_path / str(number)) == trainer_files(1)
    cli("show", run.uri, "--kept", "late").fails(3, "It keeps: early")
    cli("rm", run.uri, "--step", 1).fails(3, "kept as 'early'")

    run.flip_a_bit(kept["name"])
    assert [row["status"] for row in cli("verify", run.uri, "--json").json] == ["damaged", "ok"]
    assert cli("rm", run.uri, "--kept", "early", "-y").code == 0
    assert run.remote.children() == [".heartbeat", "attempts", second, ray_list.FILE]


def test_stages_are_shown_and_chosen(cli, run):
    names = [run.save(step, stage=stage) for stage in (0, 1) for step in (4, 8)]
    run.tell_ray(*names)
    lines = [line.split()[:2] for line in cli("ls", run.uri).out.splitlines()]
    assert lines == [["STAGE", "STEP"], ["0", "4"], ["0", "8"], ["1", "4"], ["1", "8"]]
    assert [row["latest"] for row in cli("ls", run.uri, "--stage", 0, "--json").json] == [False, True]
    for command in ("show", "keep", "rm"):
        cli(command, run.uri, "--step", 4).fails(2, names[0], names[2], "--stage")
    assert cli("show", run.uri, "--stage", 0, "--json").json["name"] == names[1]
    assert cli("verify", run.uri, "--stage", 1, "--json").steps == [4, 8]
    assert cli("keep", run.uri, "--json").json["kept"] == "stage-1-step-8"

    assert "ends stage 0" in cli("rm", run.uri, "--step", 8, "--stage", 0, "-y").err
    assert ray_list.read(run.remote).names == [names[0], *names[2:]]


def test_rm_shows_its_plan_and_says_what_the_run_will_miss(cli, run):
    run.tell_ray(run.save(1), newest := run.save(2, best_step=2))
    before = run.contents()
    code, out, err = cli("rm", run.uri, "--step", 2)
    assert (code, run.contents()) == (0, before)
    assert newest in out
    assert all(words in err for words in ("go back to step 1", "best", "--yes"))


def test_rm_must_be_told_what_to_remove(cli, run):
    name = run.save(1)
    before = run.contents()
    for arguments in ([run.uri], [run.uri, "--all", "--step", 1], [f"{run.uri}/{name}", "--all"]):
        cli("rm", *arguments, "--yes").fails(2, "in one way")
    for name in ("", "..", "/"):
        cli("rm", run.uri, "--kept", name, "--yes").fails(2, "cannot name")
        cli("rm", run.uri, "--export", name, "--yes").fails(2, "cannot name")
    run.remote.below("..").write(".validate_storage_marker", b"")
    cli("rm", os.path.dirname(run.uri), "--all", "--yes").fails(3, "here are")
    assert run.contents() == before


def test_rm_and_repair_refuse_a_live_run(cli, run):
    name = run.save(1)
    run.tell_ray(name, run.save(2))
    kept, export = cli("keep", run.uri).out.strip(), run.export("model", {"a": b"a"})
    with living(run):
        before = run.contents()
        for place in ([run.uri, "--all"], [f"{run.uri}/{name}"], [kept], [f"{run.uri}/{export}"]):
            refused = cli("rm", *place, "--yes")
            assert refused.code == 2 and "looks live" in refused.err
        cli("repair", run.uri, "--yes").fails(2, "looks live")
        assert run.contents() == before
        assert cli("rm", kept, "--yes", "--force").code == cli("repair", run.uri, "--yes", "--force").code == 0
    assert cli("rm", run.uri, "--export", "model", "--yes").code == 0
    assert not {"kept", "exports"} & set(run.remote.children())


def test_a_job_that_has_trained_counts_as_live_only_while_it_beats(cli, run, monkeypatch):
    monkeypatch.setattr(heartbeat, "PERIOD", 0.5)
    run.save(1)
    with living(run) as heart:
        heart.set("idle")
        assert cli("rm", run.uri, "--all", "--yes").code == 2
        heart.stop()
        assert cli("rm", run.uri, "--all", "--yes").code == 0
    assert not os.path.exists(run.uri)


def test_rm_of_a_run_takes_only_what_is_ours_or_rays(cli, s3, prefix, s3_run, tmp_path):
    run, neighbour = s3_run, Run(s3.uri(f"{prefix}2"), tmp_path)
    neighbour.save(1)
    run.remote.write("mine/model.pt", b"reported")
    run.tell_ray(run.save(1), run.save_as_ray_does(2)[0], "mine")
    run.abandon(3), run.export("model", {"a": b"a"}), cli("keep", run.uri, "--step", 1)
    run.remote.write(".validate_storage_marker", b"")
    theirs = dict.fromkeys(["notes.txt", "checkpoint_notes/a", "kept/step-1/why.txt", "attempts/log"], b"theirs")
    for path, data in theirs.items():
        run.remote.write(path, data)

    done = cli("rm", run.uri, "--all", "--yes", "--json").json
    assert run.contents() == theirs
    assert done["left"] == ["attempts/log", "checkpoint_notes", "kept/step-1/why.txt", "notes.txt"]
    assert cli("verify", neighbour.uri).code == 0


@pytest.mark.parametrize(("named", "other"), [("lr%201", "lr 1"), ("a%20b/run", "a b/run"), ("base /", "base")])
@pytest.mark.parametrize("on_s3", [False, True])
def test_a_second_rm_does_not_take_a_run_of_a_similar_name(on_s3, named, other, cli, s3, tmp_path):
    storage = s3.uri(s3.new_prefix()) if on_s3 else tmp_path / "runs"
    first, second = (Run(f"{storage}/{name}/", tmp_path) for name in (named, other))
    first.save(1), second.save(2)
    before = second.contents()
    assert cli("rm", f"{storage}/{named}", "--all", "--yes").code == 0
    cli("rm", f"{storage}/{named}", "--all", "--yes").fails(3, "Nothing is stored", "as it is written")
    assert (first.contents(), second.contents()) == ({}, before)


def test_rm_does_not_follow_a_link_out_of_the_run(cli, run, tmp_path):
    name = run.save(1)
    os.symlink(shutil.move(f"{run.uri}/{name}", tmp_path / "elsewhere"), f"{run.uri}/{name}")
    before = read_tree(tmp_path / "elsewhere")
    assert cli("rm", run.uri, "--all", "--yes").code == 0
    assert (read_tree(tmp_path / "elsewhere"), os.path.exists(run.uri)) == (before, False)


def test_a_killed_keep_leaves_no_checkpoint_and_is_finished_by_the_next(cli, s3, prefix, s3_run, proxy):
    s3_run.save(1, trainer_files(1, 2 * BLOCK + 1))
    killed_at(proxy.hold("PUT", "model.safetensors", skip=1), proxy, "keep", s3.uri(prefix, proxy.port))
    assert "committed" not in [row["status"] for row in cli("ls", s3_run.uri, "--json").json if row["kept"]]

    name = cli("keep", s3_run.uri, "--json").json["name"]
    assert [row["status"] for row in cli("verify", s3_run.uri, "--json").json] == ["ok", "ok"]
    assert s3_run.remote.backend.parts.open_uploads(f"{name}/checkpoint/model.safetensors") == []


@pytest.mark.slow
@pytest.mark.parametrize("what", [["--step", "2"], ["--all"]])
def test_a_killed_rm_leaves_no_damage_and_is_finished_by_the_next(cli, s3, prefix, s3_run, proxy, what):
    names = [s3_run.save(step) for step in (1, 2, 3)]
    s3_run.tell_ray(*names)
    held = proxy.hold("DELETE", f"{names[1]}/checkpoint/optimizer.pt")
    killed_at(held, proxy, "rm", s3.uri(prefix, proxy.port), *what, "--yes")
    assert [row["status"] for row in cli("verify", s3_run.uri, "--json").json][-2:] == ["incomplete", "ok"]

    assert cli("rm", s3_run.uri, *what, "--yes").code == 0
    assert s3_run.remote.children() == ([] if "--all" in what else ["attempts", *names[::2], ray_list.FILE])
