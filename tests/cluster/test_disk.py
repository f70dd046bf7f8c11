import os

import pytest
from torch.distributed import HashStore

from ray_ckpt_bridge import IncompleteCheckpointError, SupersededError
from ray_ckpt_bridge.cluster.disk import Disk, files_below
from ray_ckpt_bridge.cluster.group import Group
from tests.store.saving import read_tree, write_tree


def disk_at(folder, purpose="run"):
    return Disk(Group(HashStore(), "test", 0, 1, 5), folder, purpose)


def test_a_step_under_both_names_is_merged_and_the_newer_file_wins(tmp_path):
    write_tree(tmp_path, {"checkpoint-4/a": b"old", "checkpoint-4/b": b"b", "tmp-checkpoint-4/a": b"new"})
    os.utime(tmp_path / "checkpoint-4/a", (0, 0))
    disk = disk_at(tmp_path)
    disk.pin(4)
    assert read_tree(disk.pins) == {"a": b"new", "b": b"b"}
    assert (disk.pins / "b").samefile(tmp_path / "checkpoint-4/b")


def test_pins_are_copies_where_links_fail(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    disk = disk_at(write_tree(tmp_path, {"checkpoint-4/a": b"a"}))
    disk.pin(4)
    assert read_tree(disk.pins) == {"a": b"a"}


def test_a_later_attempt_prunes_an_earlier_ones_folders_and_pins_but_no_other_jobs(tmp_path):
    write_tree(tmp_path, {f"checkpoint-{step}/a": b"a" for step in (1, 2, 3, 4, 999)})
    disk_at(tmp_path, "another run").adopt(999)
    earlier = disk_at(tmp_path)
    for step in (1, 2, 3):
        earlier.adopt(step)
    earlier.pin(3)

    later = disk_at(tmp_path)
    assert not earlier.pins.exists()
    later.adopt(4)
    later.prune(1, keep={4, 2})

    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == [f"checkpoint-{n}" for n in (2, 4, 999)]
    with pytest.raises(SupersededError, match="own output_dir"):
        earlier.check_owner()


@pytest.mark.parametrize(("target", "message"), [("nowhere", "broken link"), (".", "folder that holds it")])
def test_a_link_that_cannot_be_followed_is_named(tmp_path, target, message):
    (tmp_path / "link").symlink_to(target)
    with pytest.raises(IncompleteCheckpointError, match=message):
        files_below(tmp_path)
