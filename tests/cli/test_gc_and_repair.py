import pytest

from ray_ckpt_bridge.store.records import commit, ray_list
from tests.store.saving import BLOCK


def test_gc_plans_first_and_spares_the_live_attempt(cli, any_run):
    any_run.save(1)
    abandoned = any_run.abandon(2)
    any_run.restart()
    any_run.abandon(2)  # in flight
    before = any_run.contents()

    code, out, err = cli("gc", any_run.uri)
    assert code == 0 and "--yes" in err
    assert [line.split()[-1] for line in out.splitlines()[1:]] == [abandoned]
    assert cli("gc", any_run.uri, "--json").json["applied"] is False
    assert any_run.contents() == before

    done = cli("gc", any_run.uri, "--yes", "--json").json
    assert (done["applied"], [folder["path"] for folder in done["folders"]]) == (True, [abandoned])
    assert any_run.contents() == {path: data for path, data in before.items() if not path.startswith(abandoned)}
    assert "nothing to collect" in cli("gc", any_run.uri, "--yes").err


def test_gc_aborts_open_uploads(cli, s3_run):
    name = s3_run.abandon(1)
    commit.announce(s3_run.remote, s3_run.claim, name, "checkpoint", {"big": 2 * BLOCK})
    parts, key = s3_run.remote.backend.parts, f"{name}/checkpoint/big"
    parts.begin(key)
    s3_run.restart()
    assert cli("gc", s3_run.uri).out.splitlines()[-1].split() == ["abort", "upload", "-", key]
    assert len(parts.open_uploads(key)) == 1
    assert "aborted 1 upload." in cli("gc", s3_run.uri, "--yes").err
    assert parts.open_uploads(key) == []


def test_repair_plans_first_and_keeps_the_old_list(cli, any_run):
    good, lost, damaged = (any_run.save(step) for step in (1, 2, 3))
    any_run.tell_ray(good, lost, damaged)
    any_run.remote.delete_folder(lost)
    any_run.flip_a_bit(damaged)
    before = any_run.contents()

    code, out, err = cli("repair", any_run.uri)
    assert code == 0 and "--yes" in err
    assert [line.split()[:2] for line in out.splitlines()[1:]] == [["drop", lost], ["drop", damaged]]
    assert cli("repair", any_run.uri, "--quick", "--json").json["listed"] == [good, damaged]
    assert any_run.contents() == before

    done = cli("repair", any_run.uri, "--yes", "--json").json
    assert done["applied"] and ray_list.read(any_run.remote).names == done["listed"] == [good]
    assert any_run.contents()[done["backup"].rpartition("/")[2]] == before[ray_list.FILE]
    assert "needs no repair" in cli("repair", any_run.uri).err


def test_repair_rebuilds_an_unreadable_list(cli, run):
    names = [run.save(1), run.save(2)]
    run.remote.write(ray_list.FILE, b"{")
    cli("gc", run.uri, "--yes").fails(1, "ray-ckpt repair")
    code, out, _ = cli("repair", run.uri, "--yes")
    assert code == 0 and "unreadable" in out
    assert ray_list.read(run.remote).names == names


def test_repair_repairs_a_run_of_rays_own_callback(cli, s3_run):
    kept, lost = (s3_run.save_as_ray_does(step)[0] for step in (1, 2))
    s3_run.tell_ray(kept, lost)
    s3_run.remote.delete_folder(lost)
    assert cli("repair", s3_run.uri, "--yes").code == 0
    assert ray_list.read(s3_run.remote).names == [kept]


@pytest.mark.parametrize("command", ["gc", "repair"])
def test_a_storage_path_is_not_reported_as_a_tidy_run(cli, run, tmp_path, command):
    run.save(1)
    cli(command, tmp_path / "storage", "--yes").fails(3, "here are: run")
