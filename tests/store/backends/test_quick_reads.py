"""Ranged reads take a quicker way through botocore, and must give the same answers."""

import pytest

from ray_ckpt_bridge import CheckpointStore
from ray_ckpt_bridge.core import manifest, names
from ray_ckpt_bridge.store.backends import s3_client
from tests.store.saving import BLOCK, read_tree, save, trainer_files


@pytest.fixture
def run(s3):
    prefix = f"{s3.new_prefix()}/a b+é%41"
    for step in range(60):
        name = names.SaveName(names.Claim(1, "a"), step, step)
        data = manifest.dumps(manifest.Manifest(step))
        s3.write(f"{prefix}/{name}/{'other' if step == 7 else names.MANIFEST}", data[:-5] if step == 9 else data)
    return CheckpointStore(f"s3://ckpt/{prefix}", endpoint_url=s3.endpoint)


def usual_reads(remote):
    """The keys that go through botocore's own GetObject from now on."""
    keys = []
    events = remote.backend.connection.client().meta.events
    events.register("provide-client-params.s3.GetObject", lambda params, **_: keys.append(params["Key"]))
    return keys


@pytest.mark.parametrize("works", [True, False])
def test_only_what_the_quick_way_cannot_read_is_asked_for_again(run, monkeypatch, works):
    asked = usual_reads(run.remote)
    if not works:
        monkeypatch.setattr(s3_client, "S3SigV4Auth", None)

    statuses = {found.step: found.status for found in run.list()}

    assert statuses == {**dict.fromkeys(range(60), "committed"), 7: "incomplete", 9: "damaged"}
    assert len({key for key in asked if key.endswith(names.MANIFEST)}) == (1 if works else 60)


def test_blocks_take_the_quick_way_until_the_store_fails(proxy, proxied, clock, tmp_path):
    files = trainer_files(1, 2 * BLOCK + 1000)
    save(proxied, tmp_path, files)
    store = CheckpointStore.over(proxied)
    found, asked = store.get(), usual_reads(proxied)

    assert read_tree(store.download(found, tmp_path / "healthy")) == files
    assert asked == []

    proxy.inject("503", when=lambda request: request.method == "GET", times=1)
    assert read_tree(store.download(found, tmp_path / "troubled")) == files
    asked.clear()
    assert store.verify(found) == []
    assert {key.rpartition("/")[2] for key in asked} >= files.keys()


@pytest.mark.parametrize("fault", ["reset", "500", "short", "empty"])
def test_a_fault_on_the_quick_way_is_no_damage(fault, proxy, proxied, clock, tmp_path):
    save(proxied, tmp_path, trainer_files(1, BLOCK))
    store = CheckpointStore.over(proxied)
    found = store.get()
    rule = proxy.inject(fault, "GET", "model.safetensors", times=4)  # more than wrong bytes are fetched again

    assert store.verify(found) == []
    assert rule.hits == 4
