import errno
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from ray_ckpt_bridge import CheckpointStore, ConfigurationError, DamagedCheckpointError, LocalDiskError, StorageError
from ray_ckpt_bridge.store.transfer import download, local_disk
from ray_ckpt_bridge.store.transfer.remote import Remote
from ray_ckpt_bridge.store.transfer.retry import Retrier
from tests.store.saving import BLOCK, noise, read_tree, save, trainer_files, write_tree

FILES = trainer_files(1, 2 * BLOCK + 100)
TOTAL = sum(map(len, FILES.values()))


@pytest.fixture
def stored(run, tmp_path):
    """The folder that holds the stored files."""
    return Path(run.uri(save(run, tmp_path, FILES))) / "checkpoint"


def fetch(store, to, **options):
    return store.fetch(store.get(), FILES, to, **{"overwrite": False} | options)


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("harm", "words", "shows_in_size"),
    [
        (lambda path: flip(path, BLOCK + 7), f"within bytes {BLOCK} to {2 * BLOCK}", False),
        (lambda path: flip(path, -1), "differs", False),
        (lambda path: os.truncate(path, BLOCK), f"has {BLOCK} bytes", True),
        (Path.unlink, "is missing", True),
    ],
)
def test_damage_is_named_and_none_of_the_checkpoint_appears(harm, words, shows_in_size, store, stored, tmp_path):
    harm(stored / "model.safetensors")
    [problem] = store.verify(store.get())
    assert problem.startswith(f"{stored}/model.safetensors")
    assert words in problem
    assert bool(store.verify(store.get(), quick=True)) == shows_in_size
    with pytest.raises(DamagedCheckpointError, match=r"model\.safetensors"):
        fetch(store, tmp_path / "out")
    assert os.listdir(tmp_path / "out") == [download.PARTIAL]


def test_a_folder_in_a_files_place_is_replaced_only_when_asked(store, stored, tmp_path):
    to = write_tree(tmp_path / "out", {"model.safetensors/shard": b"mine"})
    with pytest.raises(LocalDiskError):
        fetch(store, to)
    fetch(store, to, overwrite=True)
    assert read_tree(to) == FILES


def test_extra_files_are_no_damage(store, stored, tmp_path):
    (stored / "notes.txt").touch()
    assert store.verify(store.get()) == []
    assert read_tree(store.download(store.get(), tmp_path / "out")) == FILES


def test_only_the_blocks_that_this_disk_lacks_are_fetched(store, stored, tmp_path):
    out, moved = tmp_path / "out", []
    assert fetch(store, out, progress=moved.append) == sum(moved) == TOTAL
    assert fetch(store, out) == 0
    flip(out / "model.safetensors", BLOCK)
    assert fetch(store, tmp_path / "second", hints=[tmp_path / "nowhere", out]) == BLOCK
    assert fetch(store, out, overwrite=True) == BLOCK
    assert read_tree(out) == read_tree(tmp_path / "second") == FILES


def test_replacing_a_file_leaves_its_other_hard_links_alone(store, stored, tmp_path):
    out = write_tree(tmp_path / "out", {"optimizer.pt": b"x" * 300})
    os.link(out / "optimizer.pt", tmp_path / "pinned")
    fetch(store, out, overwrite=True)
    assert ((tmp_path / "pinned").read_bytes(), read_tree(out)) == (b"x" * 300, FILES)


def test_an_interrupted_download_continues(proxy, proxied, tmp_path, monkeypatch):
    save(proxied, tmp_path, FILES)
    store = CheckpointStore.over(Remote(proxied.backend, Retrier(0)))
    monkeypatch.setattr(type(proxied.backend), "connections", 1)
    proxy.inject("short", "GET", "model.safetensors", skip=1, times=None)
    with pytest.raises(StorageError):
        fetch(store, tmp_path / "out")
    proxy.clear()
    assert BLOCK < fetch(store, tmp_path / "out") <= TOTAL - BLOCK
    assert read_tree(tmp_path / "out") == FILES


def test_other_peoples_files(store, stored, tmp_path):
    theirs = {"pytorch_model.bin": b"stray", "optimizer.pt": b"differs", "notes.txt": b"kept", "old/optimizer.pt": b""}
    out = write_tree(tmp_path / "out", theirs)
    with pytest.raises(LocalDiskError, match=r"other files: pytorch_model\.bin, optimizer\.pt\..*overwrite=True"):
        fetch(store, out)
    assert read_tree(out) == theirs
    fetch(store, out, overwrite=True)
    assert read_tree(out) == FILES | {"notes.txt": b"kept", "old/optimizer.pt": b""}


def test_weights_only(store, stored, tmp_path):
    out = store.download(store.get(), tmp_path / "out", weights_only=True)
    assert sorted(os.listdir(out)) == ["model.safetensors", "trainer_state.json"]


def test_nothing_is_written_through_a_link_or_into_the_store(run, store, tmp_path):
    name = save(run, tmp_path, {"sub/x": b"1"})
    for folder in ("out", "elsewhere"):
        (tmp_path / folder).mkdir()
    (tmp_path / "out" / "sub").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(LocalDiskError, match="through a link"):
        store.download(store.get(), tmp_path / "out", overwrite=True)
    with pytest.raises(ConfigurationError, match="inside a stored checkpoint"):
        store.download(store.get(), run.uri(name), overwrite=True)
    assert os.listdir(tmp_path / "elsewhere") == []


def test_room_is_checked_first(store, stored, tmp_path, monkeypatch):
    monkeypatch.setattr(local_disk, "free_bytes", lambda folder: TOTAL - 1)
    with pytest.raises(LocalDiskError, match=rf"{TOTAL} bytes \(10\.5 MB\) needed, {TOTAL - 1} bytes .* free"):
        fetch(store, tmp_path / "out")
    assert os.listdir(tmp_path / "out") == []


def test_another_checkpoints_unfinished_download_gives_up_its_room(store, stored, tmp_path, monkeypatch):
    out = write_tree(tmp_path / "out", {f"{download.PARTIAL}/{path}": b"1" for path in ("step9/x", "optimizer.pt")})
    monkeypatch.setattr(local_disk, "free_bytes", lambda folder: TOTAL - len(read_tree(out / download.PARTIAL)))
    assert fetch(store, out) == TOTAL


def test_a_disk_that_fills_up_meanwhile(store, stored, tmp_path):
    def fill_up(size):
        if threading.current_thread() is not threading.main_thread():
            raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(
        LocalDiskError, match=rf"No room in {tmp_path}/out .* {TOTAL} bytes .* needed, \d+ bytes .* free"
    ):
        fetch(store, tmp_path / "out", progress=fill_up)


def test_downloads_to_one_folder_take_turns_and_fetch_once(store, stored, tmp_path):
    with ThreadPoolExecutor(3) as pool:
        assert sorted(pool.map(lambda _: fetch(store, tmp_path / "out"), range(3))) == [0, 0, TOTAL]
    assert read_tree(tmp_path / "out") == FILES


def test_the_lock_has_one_holder_though_its_file_comes_and_goes(tmp_path):
    inside, crowds = [], set()

    def visit(number):
        with local_disk.locked(tmp_path):
            inside.append(number)
            time.sleep(0.001)  # lets the others run
            crowds.add(len(inside))
            inside.remove(number)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(visit, range(300)))
    assert (crowds, os.listdir(tmp_path)) == ({1}, [])


def test_spans_fetch_only_their_blocks_and_leave_the_rest_of_those_empty(store, tmp_path):
    data = noise(3 * BLOCK)
    save(store.remote, tmp_path, {"shard": data})
    spans = {"shard": [range(2 * BLOCK + 5, 2 * BLOCK + 9), range(10, 20)]}

    assert store.fetch(store.get(), ["shard"], tmp_path / "out", overwrite=True, spans=spans) == 2 * BLOCK

    expected = bytearray(3 * BLOCK)
    for span in spans["shard"]:
        expected[span.start : span.stop] = data[span.start : span.stop]
    assert (tmp_path / "out/shard").read_bytes() == expected
    store.fetch(store.get(), ["shard"], tmp_path / "out", overwrite=True)
    assert (tmp_path / "out/shard").read_bytes() == data


def test_older_copies_that_differ_cost_no_writes(store, tmp_path):
    save(store.remote, tmp_path, {"weights": noise(BLOCK)})
    hints = [write_tree(tmp_path / str(seed), {"weights": noise(BLOCK, seed)}) for seed in (1, 2, 3, 4)]
    found, process = store.get(), psutil.Process()
    before = process.io_counters().write_chars
    store.fetch(found, ["weights"], tmp_path / "out", overwrite=True, hints=hints)
    assert BLOCK <= process.io_counters().write_chars - before < 1.1 * BLOCK
