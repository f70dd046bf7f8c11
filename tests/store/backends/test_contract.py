"""What every backend must do."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from ray_ckpt_bridge import CheckpointStore, DamagedCheckpointError, SupersededError
from ray_ckpt_bridge.store.backends.backend import Missing
from ray_ckpt_bridge.store.probe import probe
from ray_ckpt_bridge.store.records import claims
from ray_ckpt_bridge.store.transfer.upload import upload
from tests.store.conftest import BACKENDS, LOCAL, open_run
from tests.store.saving import BLOCK, noise, read_tree, save, trainer_files, upload_files, write_tree

ODD_NAMES = ["a b.txt", "a+b", "100%", "a%20b", "é ü/ñ.bin", "deep/er/still/x", "a.gz", "q?x=1&y#z", "[a]*", " lead"]


def get(run, key, *span):
    with run.backend.get(key, *span) as chunks:
        return b"".join(chunks)


def test_a_checkpoint_comes_back_bit_for_bit(any_run, tmp_path):
    files = {**trainer_files(7, 2 * BLOCK + 1), "empty": b"", "sub/empty": b"", "one block": noise(BLOCK)}
    files |= {name: name.encode() for name in ODD_NAMES}
    name = save(any_run, tmp_path, files, step=7)

    store = CheckpointStore.over(any_run)
    [found] = store.list()
    assert (found.name, found.status, found.step) == (name, "committed", 7)
    assert store.verify(found) == []
    assert read_tree(store.download(found, tmp_path / "out")) == files
    assert set(any_run.walk(name)) == {"manifest.json", *(f"checkpoint/{path}" for path in files)}


def test_a_run_may_have_an_odd_name(any_run, tmp_path):
    run = any_run.below("my run+é 5%41")
    save(run, tmp_path)
    store = CheckpointStore.over(run)
    assert read_tree(store.download(store.get(), tmp_path / "out")) == trainer_files()
    assert any_run.children() == ["my run+é 5%41"]


def test_a_symbolic_link_is_stored_as_what_it_points_to(any_run, tmp_path):
    source = write_tree(tmp_path / "source", {"real": b"bytes"})
    (source / "link").symlink_to("real")
    upload(any_run, source, {"link": 5})
    assert any_run.read("link", 10) == b"bytes"


def test_listings(any_run):
    for key in ("a/x", "a/b/y", "ab/z", "top"):
        any_run.write(key, key.encode())
    assert any_run.children() == ["a", "ab", "top"]
    assert any_run.children("a") == ["b", "x"]
    assert {path: stat.size for path, stat in any_run.walk("a").items()} == {"x": 3, "b/y": 5}
    assert set(any_run.walk("")) == {"a/x", "a/b/y", "ab/z", "top"}
    assert any_run.children("top") == []
    assert any_run.backend.at(any_run.backend.root + "/").children("a") == ["b", "x"]


@pytest.mark.parametrize("kind", [kind for kind in BACKENDS if kind not in LOCAL])
def test_the_folder_markers_that_ray_writes_are_not_files(kind, s3, tmp_path):
    prefix = s3.new_prefix()
    for key in ("", "a/", "a/x"):
        s3.write(f"{prefix}/{key}", b"")
    run = open_run(kind, s3, tmp_path, prefix=prefix)
    assert (run.children(), run.children("a"), list(run.walk(""))) == (["a"], ["x"], ["a/x"])
    run.delete_folder("a")
    assert s3.keys(f"{prefix}/a") == []


def test_what_is_absent(any_run):
    assert (any_run.children(), any_run.walk("x"), any_run.read("x/y", 10)) == ([], {}, None)
    with pytest.raises(Missing):
        get(any_run, "x")
    any_run.delete("x")
    any_run.delete_folder("x")
    assert CheckpointStore.over(any_run).latest() is None


def test_a_folder_is_not_an_object_and_an_object_has_no_children(any_run):
    any_run.write("folder/x", b"1")
    assert any_run.read("folder", 10) is None
    assert any_run.read("folder/x/below", 10) is None


def test_ranges(any_run):
    any_run.write("x", b"0123456789")
    any_run.write("empty", b"")
    assert [get(any_run, "x", *span) for span in ((), (3,), (3, 4), (8, 9), (10, 1), (99, 1))] == [
        *(b"0123456789", b"3456789", b"3456", b"89", b"", b"")
    ]
    assert any_run.read("empty", 10) == b""
    assert any_run.read("x", 4) == b"01234"


@pytest.mark.parametrize("doomed", ["a", "[a]*"])
def test_deleting_spares_the_neighbours(any_run, doomed):
    for key in (f"{doomed}/x", f"{doomed}/b/y", "ab/z", "ab/gone", "ab/[z]"):
        any_run.write(key, b"1")
    any_run.delete_folder(doomed)
    any_run.delete("ab/gone")
    any_run.delete("ab/[z]")
    assert set(any_run.walk("")) == {"ab/z"}
    assert any_run.children() == ["ab"]


def test_the_probe_leaves_nothing(any_run):
    probe(any_run.backend)
    assert any_run.children() == []


def test_truncation_and_loss_are_damage(any_run, tmp_path):
    name = save(any_run, tmp_path)
    store = CheckpointStore.over(any_run)
    any_run.write(f"{name}/checkpoint/optimizer.pt", trainer_files()["optimizer.pt"][:-1])
    with pytest.raises(DamagedCheckpointError, match=r"optimizer\.pt differs"):
        store.download(store.get(), tmp_path / "out")
    any_run.delete(f"{name}/checkpoint/optimizer.pt")
    with pytest.raises(DamagedCheckpointError, match=r"optimizer\.pt is missing"):
        store.download(store.get(), tmp_path / "out")
    assert not (tmp_path / "out" / "model.safetensors").exists()


def test_a_later_attempt_collects_only_what_was_abandoned(any_run, tmp_path):
    old = claims.take(any_run, "aaaa")
    kept = save(any_run, tmp_path, claim=old)
    abandoned = "checkpoint_a000001_000002_step00000002_aaaa"
    upload_files(any_run, old, abandoned, tmp_path / "two", trainer_files(2))
    store = CheckpointStore.over(any_run)
    assert not store.collect_garbage()

    claims.take(any_run, "bbbb")
    assert list(store.collect_garbage().folders) == [abandoned]
    assert any_run.children() == ["attempts", kept]
    with pytest.raises(SupersededError):
        claims.take(any_run, "aaaa")


@pytest.mark.parametrize("kind", BACKENDS)
def test_another_machines_writes_are_seen_at_once(kind, s3, tmp_path):
    prefix = s3.new_prefix()
    here = open_run(kind, s3, tmp_path, prefix=prefix)
    there = open_run("path" if kind in LOCAL else "boto3", s3, tmp_path, prefix=prefix)
    there.write("a/x", b"1")
    assert (here.children("a"), here.read("a/x", 9), here.read("a/y", 9)) == (["x"], b"1", None)
    there.write("a/x", b"123")
    there.write("a/y", b"2")
    assert (here.read("a/x", 9), here.read("a/y", 9), here.children("a")) == (b"123", b"2", ["x", "y"])


@pytest.fixture(scope="module")
def crowded(s3, tmp_path_factory):
    prefix, folder = s3.new_prefix(), tmp_path_factory.mktemp("crowded")
    keys = [f"{number:04d}" for number in range(1010)]
    write_tree(folder / prefix / "many", dict.fromkeys(keys, b""))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda key: s3.write(f"{prefix}/many/{key}", b""), keys))
    return folder, prefix, keys


@pytest.mark.slow
@pytest.mark.parametrize("kind", BACKENDS)
def test_listings_go_past_a_thousand_keys(kind, s3, crowded):
    folder, prefix, keys = crowded
    run = open_run(kind, s3, folder, prefix=prefix)
    assert run.children("many") == keys
    assert sorted(run.walk("many")) == keys
