"""Ranged reads, of odd keys and through faults."""

import pytest

from ray_ckpt_bridge import CheckpointStore
from ray_ckpt_bridge.core import manifest, names
from tests.store.saving import BLOCK, read_tree, save, trainer_files


@pytest.fixture
def run(s3):
    prefix = f"{s3.new_prefix()}/a b+é%41"
    for step in range(60):
        name = names.SaveName(names.Claim(1, "a"), step, step)
        data = manifest.dumps(manifest.Manifest(step))
        s3.write(f"{prefix}/{name}/{'other' if step == 7 else names.MANIFEST}", data[:-5] if step == 9 else data)
    return CheckpointStore(f"s3://ckpt/{prefix}", endpoint_url=s3.endpoint)


def test_each_of_many_manifests_under_an_odd_name_has_its_own_status(run):
    statuses = {found.step: found.status for found in run.list()}

    assert statuses == {**dict.fromkeys(range(60), "committed"), 7: "incomplete", 9: "damaged"}


def test_blocks_arrive_before_during_and_after_a_fault(proxy, proxied, clock, tmp_path):
    files = trainer_files(1, 2 * BLOCK + 1000)
    save(proxied, tmp_path, files)
    store = CheckpointStore.over(proxied)
    found = store.get()

    assert read_tree(store.download(found, tmp_path / "healthy")) == files

    proxy.inject("503", when=lambda request: request.method == "GET", times=1)
    assert read_tree(store.download(found, tmp_path / "troubled")) == files
    assert store.verify(found) == []


@pytest.mark.parametrize("fault", ["reset", "500", "short", "empty"])
def test_a_fault_that_repeats_is_no_damage(fault, proxy, proxied, clock, tmp_path):
    save(proxied, tmp_path, trainer_files(1, BLOCK))
    store = CheckpointStore.over(proxied)
    found = store.get()
    rule = proxy.inject(fault, "GET", "model.safetensors", times=4)  # more than wrong bytes are fetched again

    assert store.verify(found) == []
    assert rule.hits == 4
