import os

import pytest

from ray_ckpt_bridge import CheckpointStore
from ray_ckpt_bridge.store.records import ray_list
from ray_ckpt_bridge.store.selection.choice import Choice
from tests.cli.runs import Run, killed_at, living
from tests.store.saving import BLOCK, trainer_files

LARGE = trainer_files(2, 2 * BLOCK + 1)


def is_a_copy(request):
    return "x-amz-copy-source" in request.headers


def test_a_run_comes_back_the_same_through_a_bucket_and_another_endpoint(cli, run, s3, prefix, proxy, tmp_path):
    names = [run.save_as_ray_does(1)[0], run.save(2, LARGE)]
    run.tell_ray(*names)
    run.export("model", {"a": b"a", "empty": b""})
    run.remote.write(f"{names[1]}/.next-steps-0.json.gz", b"record")
    cli("keep", run.uri)
    expected = run.contents()
    run.abandon(3), run.remote.write("notes.txt", b"theirs")

    first, second = f"s3://{CheckpointStore(s3.uri(prefix)).remote.backend.root}", s3.uri(f"{prefix}2", proxy.port)
    endpoint = f"http://127.0.0.1:{s3.port}"
    with living(run):
        assert cli("cp", run.uri, first, "--to-endpoint-url", endpoint, "--json").json["left"] == ["notes.txt"]
    assert cli("cp", first, second, "--endpoint-url", endpoint).code == 0
    assert proxy.requests("PUT", "model.safetensors") and not proxy.requests(when=is_a_copy)
    assert cli("cp", second, tmp_path / "disk/exports/back").code == 0
    assert Run(tmp_path / "disk/exports/back", tmp_path).contents() == expected


@pytest.mark.slow
def test_the_store_copies_where_it_will_and_a_killed_copy_continues(cli, s3, prefix, s3_run, proxy, tmp_path):
    older, newer = s3_run.save(1, LARGE), s3_run.save(2, LARGE)
    s3_run.tell_ray(older, newer)
    places, copy = [s3.uri(each, proxy.port) for each in (prefix, f"{prefix}2")], Run(s3.uri(f"{prefix}2"), tmp_path)
    killed_at(proxy.hold("PUT", f"{older}/manifest.json"), proxy, "cp", *places)
    assert [row["status"] for row in cli("verify", copy.uri, "--json").json] == ["incomplete", "ok"]

    copy.flip_a_bit(older)
    assert cli("cp", *places, "--quick").code == 0
    assert [request.bytes_in for request in proxy.requests("PUT", "/checkpoint/")] == [0, 0, 0]
    assert copy.contents() == s3_run.contents()

    copy.flip_a_bit(newer)
    proxy.inject("403", when=is_a_copy, times=None)
    proxy.inject("503", "PUT", when=lambda request: not is_a_copy(request))
    assert cli("cp", *places).code == 0
    assert copy.contents() == s3_run.contents()


def test_one_checkpoint_takes_along_what_its_resume_needs(cli, run, tmp_path):
    early = run.save(4)
    names = [early, run.save(6), run.save(8, best_step=4, best_name=early, finished=True), best := run.save(2, stage=1)]
    names += [run.save(step, stage=1, best_step=2, best_name=best) for step in (4, 6, 8)]
    run.tell_ray(*names)
    assert cli("cp", run.uri, tmp_path / "to", "--step", 6, "--stage", 1).code == 0

    copy = CheckpointStore(tmp_path / "to")
    assert [found.name for found in copy.list()] == copy.listed_by_ray() == [best, names[5]]
    assert [Choice(copy, stage=stage).next().step for stage in (0, 1)] == [8, 6]
    assert [copy.get(best=True, stage=stage).step for stage in (0, 1)] == [4, 2]


def test_a_kept_checkpoint_becomes_a_run_and_an_export_stays_one(cli, run, tmp_path):
    name, export = run.save(1), run.export("model", {"a": b"a"})
    for source in ([cli("keep", run.uri).out.strip()], [run.uri, "--export", "model"]):
        assert cli("cp", *source, tmp_path / "to").code == 0
    assert os.path.exists(tmp_path / "to" / export / "manifest.json")
    assert [found.name for found in CheckpointStore(tmp_path / "to").list()] == [name]


def test_a_place_that_holds_something_else_is_refused(cli, run, tmp_path):
    run.save(1)
    copy = Run(cli("cp", run.uri, tmp_path / "copy").out.strip(), tmp_path)
    with living(copy):
        cli("cp", run.uri, copy.uri).fails(2, "A job is running")
    copy.save(2)
    before = copy.contents()
    cli("cp", run.uri, copy.uri).fails(2, "another run", "trained on")
    assert copy.contents() == before
    cli("cp", run.uri, tmp_path / "storage").fails(2, "already holds run")
    for inside in (f"{run.uri}/", f"{run.uri}/backup"):
        cli("cp", run.uri, inside).fails(2, "is within")
    cli("cp", tmp_path / "storage", tmp_path / "new").fails(3, "here are: run")


def test_an_old_copy_put_back_does_not_shorten_rays_list(cli, run, tmp_path):
    run.tell_ray(first := run.save(1))
    cli("cp", run.uri, tmp_path / "copy")
    run.tell_ray(first, second := run.save(2))
    run.flip_a_bit(first)
    assert cli("cp", tmp_path / "copy", run.uri).code == cli("verify", run.uri).code == 0
    assert ray_list.read(run.remote).names == [first, second]


def test_damage_is_an_error_after_the_rest_is_copied(cli, run, tmp_path):
    names = [run.save(1), run.save(2, LARGE)]
    run.tell_ray(*names)
    run.flip_a_bit(names[1])
    cli("cp", run.uri, tmp_path / "to", "--quick").fails(1, "model.safetensors differs", "The other 1")
    copy = CheckpointStore(tmp_path / "to")
    assert [found.name for found in copy.list()] == copy.listed_by_ray() == names[:1]


def test_a_copy_catches_up_with_a_job_whose_retention_takes_what_it_is_copying(run, tmp_path):
    run.tell_ray(first := run.save(1))

    def save_again(size):
        if run.saves == 1:
            run.tell_ray(run.save(2))
            run.remote.delete_folder(first)

    result = CheckpointStore(run.uri).copy(tmp_path / "to", progress=save_again)
    assert result.deleted == [first]
    assert Run(tmp_path / "to", tmp_path).contents() == run.contents()
