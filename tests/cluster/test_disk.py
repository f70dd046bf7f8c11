import os

import pytest
from torch.distributed import HashStore

from ray_ckpt_bridge import IncompleteCheckpointError, LocalDiskError, SupersededError
from ray_ckpt_bridge.cluster.disks.disk import Disk, files_below
from ray_ckpt_bridge.cluster.group import Group
from tests.store.saving import read_tree, write_tree


def disk_at(folder, purpose="run"):
    return Disk(Group(HashStore(), "test", 0, 1, 5), folder, purpose)


def refuse(*arguments):
    raise PermissionError


def test_a_step_under_both_names_is_merged_and_the_newer_file_wins(tmp_path):
    write_tree(tmp_path, {"checkpoint-4/a": b"old", "checkpoint-4/b": b"b", "tmp-checkpoint-4/a": b"new"})
    os.utime(tmp_path / "checkpoint-4/a", (0, 0))
    disk = disk_at(tmp_path)
    disk.link_for_upload(4)
    assert read_tree(disk.upload_folder) == {"a": b"new", "b": b"b"}
    assert (disk.upload_folder / "b").samefile(tmp_path / "checkpoint-4/b")


def test_pins_are_copies_where_links_fail(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(os, "link", refuse)
    disk = disk_at(write_tree(tmp_path, {"checkpoint-4/a": b"a"}))
    disk.link_for_upload(4)
    assert read_tree(disk.upload_folder) == {"a": b"a"}
    disk.link_for_upload(4)
    assert caplog.text.count("Hard links fail") == 1

    monkeypatch.setattr("ray_ckpt_bridge.store.transfer.local_disk.free_bytes", lambda folder: 0)
    with pytest.raises(LocalDiskError, match="as hard links fail there"):
        disk.link_for_upload(4)


@pytest.mark.parametrize("links", [True, False])
def test_what_is_written_late_appears_in_the_steps_folder_and_is_pruned_with_it(tmp_path, monkeypatch, links):
    if not links:
        monkeypatch.setattr(os, "link", refuse)
    disk, late = disk_at(tmp_path), {"a": b"a", "deep/shards/.metadata": b"index"}
    write_tree(tmp_path, {"checkpoint-4/early": b"early"})
    disk.link_for_upload(4, is_whole=False)
    write_tree(disk.upload_folder, late)
    assert disk.publish(4, ["a", "deep/shards", "early"]).keys() == late.keys()
    assert read_tree(disk.folder(4)) == late | {"early": b"early"}
    assert (disk.upload_folder / "a").samefile(disk.folder(4) / "a") == links
    with pytest.raises(LocalDiskError):
        disk.publish(4, ["lost"])
    saved(disk, 5, {"a": b"a"})
    disk.prune(1, keep={5})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["_ray-ckpt", "checkpoint-5"]


def test_a_later_attempt_prunes_an_earlier_ones_folders_and_pins_but_no_other_jobs(tmp_path):
    write_tree(tmp_path, {f"checkpoint-{step}/a": b"a" for step in (1, 2, 3, 4, 999)})
    disk_at(tmp_path, "another run").link_for_upload(999)
    earlier = disk_at(tmp_path)
    for step in (1, 2, 3):
        earlier.link_for_upload(step)

    later = disk_at(tmp_path)
    assert not earlier.upload_folder.exists()
    later.link_for_upload(4)
    later.prune(1, keep={4, 2})

    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == [f"checkpoint-{n}" for n in (2, 4, 999)]
    with pytest.raises(SupersededError, match="own output_dir"):
        earlier.check_owner()


@pytest.mark.parametrize(("target", "message"), [("nowhere", "broken link"), (".", "folder that holds it")])
def test_a_link_that_cannot_be_followed_is_named(tmp_path, target, message):
    (tmp_path / "link").symlink_to(target)
    with pytest.raises(IncompleteCheckpointError, match=message):
        files_below(tmp_path)


def saved(disk, step, files):
    with disk.writing(step, int) as folder:
        write_tree(folder, files)
    disk.link_for_upload(step)


def test_what_was_added_to_our_folder_or_changed_in_it_outlives_pruning(tmp_path, caplog):
    disk = disk_at(tmp_path)
    saved(disk, 1, {"a": b"ours", "b": b"ours"})
    write_tree(tmp_path, {"checkpoint-1/b": b"edited", "checkpoint-1/deep/c": b"added"})
    (tmp_path / "checkpoint-1/link").symlink_to("nowhere")
    saved(disk, 2, {"a": b"ours"})

    disk.prune(1, keep={2})

    assert not (tmp_path / "checkpoint-1").exists()
    assert read_tree(tmp_path / "_moved-aside") == {"checkpoint-1/b": b"edited", "checkpoint-1/deep/c": b"added"}
    assert (tmp_path / "_moved-aside/checkpoint-1/link").is_symlink()
    assert str(tmp_path / "_moved-aside/checkpoint-1") in caplog.text


def test_two_runs_that_take_turns_in_one_folder_delete_nothing_of_each_other(tmp_path):
    for turn, run in enumerate(["a", "b", "a"]):
        disk = disk_at(tmp_path, run)
        saved(disk, 1, {"w": b"%d" % turn})
        disk.prune(1, keep={1})
    assert read_tree(tmp_path / "_moved-aside") == {"checkpoint-1/w": b"0", "checkpoint-1.1/w": b"1"}


def test_a_file_or_a_link_with_a_steps_name_is_moved_aside_and_never_followed(tmp_path):
    write_tree(tmp_path, {"out/checkpoint-1": b"a file", "elsewhere/w": b"theirs"})
    (tmp_path / "out/checkpoint-2").symlink_to(tmp_path / "elsewhere")
    disk = disk_at(tmp_path / "out")
    for step in (1, 2):
        saved(disk, step, {"w": b"ours"})
    disk.prune(1, keep={2})

    assert read_tree(tmp_path / "elsewhere") == {"w": b"theirs"}
    assert (tmp_path / "out/_moved-aside/checkpoint-1").read_bytes() == b"a file"


def test_a_half_written_folder_of_this_run_is_removed_by_the_next_attempt(tmp_path):
    with pytest.raises(KeyError), disk_at(tmp_path).writing(1, int) as folder:
        write_tree(folder, {"half": b"h"})
        raise KeyError
    saved(disk_at(tmp_path), 1, {"w": b"w"})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["_ray-ckpt", "checkpoint-1"]
    assert read_tree(tmp_path / "checkpoint-1") == {"w": b"w"}


def test_a_rejected_download_is_discarded_but_a_copy_from_before_it_stays(tmp_path):
    disk = disk_at(tmp_path)
    saved(disk, 1, {"w": b"the last good copy"})
    for step in (2, 1):
        with disk.filling(step):
            write_tree(disk.folder(step), {"fetched": b"f"})
        disk.discard(step)
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-1"]
