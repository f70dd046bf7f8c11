"""`ray-ckpt rollback`, on runs that no job is needed for. tests/engine/test_rollback.py trains on from one."""

import json

import pytest

from ray_ckpt_bridge import CheckpointStore, SupersededError
from ray_ckpt_bridge.core.manifest import Manifest
from ray_ckpt_bridge.store.records import ray_list
from ray_ckpt_bridge.store.selection.choice import Choice
from ray_ckpt_bridge.store.transfer.remote import Remote
from tests.cli.runs import living


def saved(run, *steps):
    names = [run.save(step) for step in steps]
    run.tell_ray(*(CheckpointStore(run.uri).listed_by_ray() or []), *names)
    return names


def resumes_from(run):
    return Choice(CheckpointStore(run.uri), to_train=True).next().name


def listed(run):
    return [*ray_list.read(run.remote).reports]


def test_the_plan_the_rollback_and_its_undoing(cli, any_run):
    run, names = any_run, saved(any_run, 10, 20, 30)
    before = run.contents()

    plan = cli("rollback", run.uri, "--to", 10)
    assert [line.split()[:3] for line in plan.out.splitlines()[1:]] == [
        ["resume", "from", "10"],
        ["set", "aside", "20"],
        ["set", "aside", "30"],
    ]
    assert "Add --yes" in plan.err and run.contents() == before

    done = cli("rollback", run.uri, "--to", 10, "--yes", "--json").json
    assert (done["applied"], done["name"], done["set_aside"]) == (True, names[0], names[1:])
    assert (resumes_from(run), listed(run)) == (names[0], names[:1])
    assert cli("ls", run.uri, "--json").steps == [10] and "Set aside by a rollback: 20, 30" in cli("ls", run.uri).err
    assert cli("gc", run.uri, "--yes").code == cli("repair", run.uri, "--yes").code == 0
    after = run.contents()
    assert {path for path, data in before.items() if after.get(path) != data} == {ray_list.FILE}
    assert cli("verify", f"{run.uri}/{names[2]}", "--json").json[0]["status"] == "ok"
    assert "newest checkpoint already" in cli("rollback", run.uri, "--to", 10, "--yes").err

    for _ in range(2):
        assert cli("rollback", run.uri, "--undo", "--yes").code == 0
        assert (resumes_from(run), listed(run)) == (names[2], names)
    assert [each["undo"] for each in cli("report", run.uri, "--json").json["rollbacks"]] == [False, True]


def test_each_branch_can_be_had_again_once_training_has_gone_on(run):
    store, old = CheckpointStore(run.uri), saved(run, 10, 20, 30)
    store.rollback(10)
    run.restart()
    new = saved(run, 20, 25)

    def shown():
        assert listed(run) == [each.name for each in store.list()]
        return listed(run)

    assert shown() == [old[0], *new]
    assert (store.rollback(undo=True).set_aside, shown()) == (new, old)
    assert (store.rollback(25).brought_back, shown()) == (new, [old[0], *new])
    store.rollback(20)
    assert shown() == [old[0], new[0]]


def test_a_step_that_only_a_kept_copy_holds(cli, run):
    store, names = CheckpointStore(run.uri), saved(run, 10, 20, 30)
    store.keep(store.get(20))
    store.keep(store.get(30), "late")
    store.remove(20)

    assert cli("rollback", run.uri, "--to", 20, "--yes").code == 0

    assert (resumes_from(run), listed(run), store.verify(store.latest())) == (names[1], names[:2], [])
    assert [found.kept for found in store.kept()] == ["step-20"]
    assert store.get(kept="late").step == 30


def test_a_kept_name_and_following_go_by_the_branch_that_the_run_is_on(run):
    store, names = CheckpointStore(run.uri), saved(run, 10, 20)
    store.keep(store.get(20))
    store.rollback(10)
    run.restart()
    saved(run, 20)
    store.keep(store.get(20))
    store.rollback(undo=True)
    with living(run):
        pass
    assert store.get(kept="step-20").folder == names[1]
    assert [found.folder for found in store.follow()] == names


def test_rays_list_stays_ranked(run):
    ranking = {"key": "score", "mode": "min"}
    scores = {10: 2.0, 20: 1.0, 30: 3.0}
    names = [run.save(step, metrics={"score": score}, ranking=ranking) for step, score in scores.items()]
    commits = [
        (name, Manifest(0, metrics={"score": score}, ranking=ranking))
        for name, score in zip(names, scores.values(), strict=True)
    ]
    run.remote.write(ray_list.FILE, (first := ray_list.RayList.of(commits).dumps()))
    CheckpointStore(run.uri).rollback(10)
    CheckpointStore(run.uri).rollback(undo=True)
    assert run.remote.read(ray_list.FILE, 1 << 20) == first
    assert ray_list.read(run.remote).names == [names[2], names[0], names[1]]


def test_checkpoints_of_rays_own_callback(run):
    names = [run.save_as_ray_does(step)[0] for step in (1, 2)]
    run.tell_ray(*names)
    CheckpointStore(run.uri).rollback(1)
    assert resumes_from(run) == names[0]
    CheckpointStore(run.uri).rollback(undo=True)
    assert resumes_from(run) == names[1]


@pytest.mark.parametrize("undo", [False, True])
def test_interrupted_at_any_write_the_run_is_as_before_or_as_after(run, tmp_path, monkeypatch, undo):
    store, names = CheckpointStore(run.uri), saved(run, 10, 20, 30)
    store.keep(store.get(20))
    store.remove(20)
    if undo:
        store.rollback(10)
    start, write, seen = run.contents(), Remote.write, []
    options, before, after = ({"undo": True}, names[0], names[2]) if undo else ({"step": 20}, names[2], names[1])

    for allowed in range(99):
        for path in run.contents().keys() - start.keys():
            run.remote.delete(path)
        run.remote.write(ray_list.FILE, start[ray_list.FILE])
        left = iter(range(allowed))

        def failing(self, key, data, left=left):
            if self.uri() == run.remote.uri() and next(left, None) is None:  # earlier tests' threads write too
                raise KeyboardInterrupt
            write(self, key, data)

        with monkeypatch.context() as patch:
            patch.setattr(Remote, "write", failing)
            try:
                store.rollback(**options)
                break
            except KeyboardInterrupt:
                seen.append(resumes_from(run))
        assert set(listed(run)) <= set(run.remote.children())
        store.rollback(**options)
        assert (resumes_from(run), listed(run)) == (after, [found.name for found in store.list() if found.usable])
    assert len(seen) >= 2 and set(seen) == ({before} if undo else {before, after})


def test_a_live_run_is_refused_and_force_ends_its_job(cli, run):
    names = saved(run, 10, 20)
    with living(run):
        assert "Stop the job first" in cli("rollback", run.uri, "--to", 10).err
        cli("rollback", run.uri, "--to", 10, "--yes").fails(2, "looks live", "--force")
        assert resumes_from(run) == names[1]
        assert cli("rollback", run.uri, "--to", 10, "--yes", "--force").code == 0
        with pytest.raises(SupersededError):
            run.save(30)
    assert resumes_from(run) == names[0]
    assert len(cli("report", run.uri, "--json").json["attempts"]) == 1


def test_what_is_refused(cli, run):
    names = [run.save(5, resumable=False), *saved(run, 10, 20), run.save(20, stage=1), run.abandon(25)]
    run.remote.delete(f"{names[1]}/checkpoint/optimizer.pt")
    before = run.contents()

    def refused(*arguments, uri=run.uri):
        return cli("rollback", uri, *arguments, "--yes")

    refused().fails(2, "--to STEP", "--undo")
    refused("--to", 10, "--undo").fails(2, "in one way")
    refused("--to", -1).fails(2, "whole number")
    refused("--to", 15).fails(3, "Its steps: 20, 10, 5")
    refused("--to", 25).fails(3, "never committed")
    refused("--to", 10).fails(1, "optimizer.pt is missing")
    refused("--to", 5).fails(2, "lacks the training state")
    refused("--to", 20).fails(2, "--stage")
    refused("--undo").fails(3, "nothing to undo")
    refused("--to", 20, uri=f"{run.uri}/{names[2]}").fails(2, "Name the run itself")
    refused("--to", 20, uri=f"{run.uri}-typo").fails(3, "Nothing is stored")
    assert run.contents() == before
    assert cli("rollback", run.uri, "--to", 20, "--stage", 0, "--json").json["set_aside"] == names[3:]


def test_a_run_of_train_v1_is_refused(cli, run):
    run.save_as_ray_does(1, "checkpoint_000000")
    cli("rollback", run.uri, "--to", 1).fails(2, "Train V1", "new run")


def test_the_plan_warns_of_a_later_export_and_a_lost_best(cli, run):
    run.save(20, best_step=10, best_name="checkpoint_a000001_000000_step00000010_aaaa")
    run.save(30)
    run.export("model", {"model.safetensors": b"weights"})
    best, export = cli("rollback", run.uri, "--to", 20, "--json").json["warnings"]
    assert "of step 10, was deleted" in best and export.endswith("exports again: model.")


def test_a_damaged_record_is_an_error_and_never_a_resume_from_what_was_set_aside(cli, run):
    saved(run, 10, 20)
    CheckpointStore(run.uri).rollback(10)
    run.remote.write("rollbacks/000001.json", b'{"set_aside": {}}')
    cli("show", run.uri).fails(1, "rollbacks/000001.json is unreadable")


def test_a_copy_follows_the_rollback_and_rm_takes_what_is_set_aside(cli, run, tmp_path):
    names, copy = saved(run, 10, 20, 30), tmp_path / "copy"
    assert cli("cp", run.uri, copy).code == 0
    CheckpointStore(run.uri).rollback(10)
    assert cli("cp", run.uri, copy, "--json").json["left"] == []
    assert CheckpointStore(copy).latest().step == 10

    cli("rm", run.uri, "--step", 20, "--yes").fails(3, "set aside", f"{run.uri}/{names[1]}")
    assert cli("rm", f"{run.uri}/{names[2]}", "--yes").code == 0
    assert CheckpointStore(run.uri).set_aside() == names[1:2]
    cli("rollback", run.uri, "--undo").fails(3, "was deleted")
    assert cli("rm", run.uri, "--all", "--yes").code == 0 and run.contents() == {}


def test_a_record_as_release_0_2_0_wrote_it_still_counts(run):
    first, second = run.save(1), run.save(2)
    record = {"time": "2026-12-31T10:44:50+00:00", "attempt": 1, "step": 1, "stage": 0, "checkpoint": first}
    record |= {"before": second, "undo": False, "set_aside": {second: {"loss": 2.1}}}
    run.remote.write("rollbacks/000001.json", json.dumps(record).encode())
    store = CheckpointStore(run.uri)
    assert (store.latest().step, store.set_aside()) == (1, [second])
    assert store.rollback(undo=True).checkpoint.step == store.latest().step == 2
