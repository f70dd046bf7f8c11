"""A long listing takes a quicker way through botocore, and must give the same answers."""

import pytest

from ray_ckpt_bridge import CheckpointStore
from ray_ckpt_bridge.core import manifest, names
from ray_ckpt_bridge.store import catalog, s3_client


@pytest.fixture
def run(s3):
    prefix = f"{s3.new_prefix()}/a b+é%41"
    for step in range(60):
        name = names.SaveName(names.Claim(1, "a"), step, step)
        data = manifest.dumps(manifest.Manifest(step))
        s3.write(f"{prefix}/{name}/{'other' if step == 7 else names.MANIFEST}", data[:-5] if step == 9 else data)
    return CheckpointStore(f"s3://ckpt/{prefix}", endpoint_url=s3.endpoint)


@pytest.mark.parametrize("works", [True, False])
def test_only_what_the_quick_way_cannot_read_is_asked_for_again(run, monkeypatch, works):
    asked, usual = [], catalog.inspect
    monkeypatch.setattr(catalog, "inspect", lambda *arguments: asked.append(arguments[1]) or usual(*arguments))
    if not works:
        monkeypatch.setattr(s3_client, "S3SigV4Auth", None)

    statuses = {found.step: found.status for found in run.list()}

    assert statuses == {**dict.fromkeys(range(60), "committed"), 7: "incomplete", 9: "damaged"}
    assert len(asked) == (2 if works else 60)
