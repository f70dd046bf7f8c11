import pytest

from ray_ckpt_bridge import CheckpointStore
from ray_ckpt_bridge.store.records import ray_list


def statuses(outcome):
    return outcome.code, [result["status"] for result in outcome.json]


def test_a_flipped_bit_is_named_by_checkpoint_and_file(cli, any_run):
    first, second = any_run.save(1), any_run.save(2)
    any_run.abandon(3)
    assert statuses(cli("verify", any_run.uri, "--json")) == (0, ["ok", "ok", "incomplete"])

    any_run.flip_a_bit(first, "optimizer.pt")
    code, out, err = cli("verify", any_run.uri)
    assert code == 1
    assert f"{first}/checkpoint/optimizer.pt" in err and second not in err
    assert [line.split()[3] for line in out.splitlines()[1:3]] == ["damaged", "ok"]
    assert statuses(cli("verify", any_run.uri, "--step", 2, "--json")) == (0, ["ok"])


def test_quick_checks_sizes_and_reads_no_file(cli, s3, s3_run, prefix, proxy):
    name = s3_run.save(1)
    s3_run.flip_a_bit(name)
    assert cli("verify", s3.uri(prefix, proxy.port), "--quick").code == 0
    assert proxy.requests("GET", "manifest.json") and not proxy.requests("GET", "model.safetensors")

    s3_run.remote.write(f"{name}/checkpoint/model.safetensors", b"short")
    s3_run.remote.delete(f"{name}/checkpoint/scheduler.pt")
    outcome = cli("verify", s3_run.uri, "--quick", "--json")
    assert statuses(outcome) == (1, ["damaged"])
    assert len(outcome.json[0]["problems"]) == 2
    assert "model.safetensors has 5 bytes" in outcome.err and "scheduler.pt is missing" in outcome.err


def test_exports_are_verified_too(cli, run):
    run.save(1)
    run.flip_a_bit(run.export("model", {"model.safetensors": b"weights"}))
    outcome = cli("verify", run.uri, "--json")
    assert statuses(outcome) == (1, ["ok", "damaged"])
    assert outcome.json[1]["export"] == "model"


def test_a_folder_that_ray_lists_and_the_store_lacks_is_damage(cli, any_run):
    first, second = any_run.save(1), any_run.save(2)
    any_run.tell_ray(first, second)
    any_run.remote.delete_folder(second)
    assert statuses(cli("verify", any_run.uri, "--json")) == (1, ["ok", "damaged"])


def test_an_unreadable_list_is_damage(cli, run):
    run.save(1)
    run.remote.write(ray_list.FILE, b"{")
    outcome = cli("verify", run.uri, "--json")
    assert statuses(outcome) == (1, ["ok", "damaged"])
    assert ray_list.FILE in outcome.err


@pytest.mark.parametrize("half_way", [False, True])
def test_retention_during_a_verify_is_no_damage(cli, run, monkeypatch, half_way):
    first, second = run.save(1), run.save(2)
    run.tell_ray(first, second)
    verify = CheckpointStore.verify

    def after_retention(*arguments, **options):
        run.tell_ray(second)
        run.remote.delete_folder(f"{first}/checkpoint" if half_way else first)
        return verify(*arguments, **options)

    monkeypatch.setattr(CheckpointStore, "verify", after_retention)
    assert statuses(cli("verify", run.uri, "--json")) == (0, ["deleted", "ok"])


def test_rays_own_checkpoints_are_never_called_ok(cli, any_run):
    name, _ = any_run.save_as_ray_does(5)
    any_run.tell_ray(name)
    assert statuses(cli("verify", any_run.uri, "--json")) == (0, ["unverified"])
    any_run.remote.delete(f"{name}/checkpoint/optimizer.pt")
    outcome = cli("verify", any_run.uri)
    assert outcome.code == 1 and "optimizer.pt" in outcome.err


def test_nothing_to_verify_is_no_success(cli, run):
    run.restart()
    cli("verify", run.uri).fails(3, "no committed checkpoint yet")
    run.abandon(1)
    cli("verify", run.uri).fails(3, "never committed")


def test_an_outage_is_not_damage(cli, s3, s3_run, prefix, proxy, impatient):
    s3_run.save(1)
    proxy.inject("503", "GET", "model.safetensors", times=None)
    cli("verify", s3.uri(prefix, proxy.port)).fails(4, "model.safetensors", "503")
