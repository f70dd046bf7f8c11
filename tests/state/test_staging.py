import io
import threading

import numpy
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

from ray_ckpt_bridge import Checkpointer
from ray_ckpt_bridge.state import memory
from ray_ckpt_bridge.state.staging import stager as staging
from ray_ckpt_bridge.state.staging.buffers import Buffer
from ray_ckpt_bridge.state.staging.stager import Stager
from ray_ckpt_bridge.upstream import serialization_api
from tests.state.test_memory import WRITERS


class Nested:
    """Pickles its tensor with a torch.save of its own."""

    def __init__(self):
        self.tensor = torch.arange(5.0)

    def __getstate__(self):
        torch.save(self.tensor, data := io.BytesIO())
        return data.getvalue()


@pytest.fixture
def stager():
    stager = Stager((reasons := []).append)
    stager.reasons = reasons
    return stager


def write_staged(stager, folder):
    for path, write in stager.take().files.items():
        write(folder / path)


def test_this_torch_can_be_staged():
    assert serialization_api.can_save_later()


def test_the_files_are_those_of_the_moment_bit_for_bit(stager, tmp_path):
    flat, counts = torch.randn(100), [1]
    kinds = {"half": torch.randn(3, 5).bfloat16(), "empty": torch.zeros(0, 2), "one": torch.tensor(True)}
    state = {"flat": flat, "view": flat[10:40].view(5, 6).t(), "counts": counts, "nested": Nested(), **kinds}

    def save(folder):
        folder.mkdir(exist_ok=True)
        torch.save(state, folder / "optimizer.pt")
        safetensors.torch.save_file({"flat": flat, **kinds}, folder / "model.safetensors", {"format": "pt"})

    for _ in range(2):  # the second goes into memory that the first has used
        save(tmp_path / "plain")
        with stager.intercepting(tmp_path / "staged", lambda path: True):
            save(tmp_path / "staged")
        assert len(stager.staged.files) == 2
        flat.add_(1), kinds["half"].add_(1), counts.append(2)
        write_staged(stager, tmp_path / "staged")
        for name in ("optimizer.pt", "model.safetensors"):
            assert (tmp_path / "staged" / name).read_bytes() == (tmp_path / "plain" / name).read_bytes()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_each_writers_size_is_known_beforehand(stager, tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "WORTH_A_FORECAST", 0)
    state = {"a": torch.randn(70_001), "é": torch.randn(3, 5).bfloat16(), "c": torch.tensor(True), "d": torch.ones(0)}
    with stager.intercepting(tmp_path, lambda path: True):
        torch.save(state, tmp_path / "a long name.pt")
        safetensors.torch.save_file(state, tmp_path / "model.safetensors")
        dcp.save({**state, "text": "no tensor"}, checkpoint_id=tmp_path / "shards")
    sizes = {path: forecast.size() for path, forecast in stager.staged.forecasts.items()}
    stager.staged.shards["shards"].write(tmp_path / "shards")
    write_staged(stager, tmp_path)
    assert len(sizes) == 3
    assert sizes == {path: (tmp_path / path).stat().st_size for path in sizes}
    assert (tmp_path / "model.safetensors").read_bytes() == safetensors.torch.save(state)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("writer", ["torch", "safetensors", "sharded"])
def test_only_a_copy_that_nothing_else_can_change_is_taken_over(stager, tmp_path, writer):
    trained, kept, array = torch.ones(1 << 16), torch.ones(1 << 16), numpy.ones(1 << 16, "float32")
    stager.live = lambda: {trained.data_ptr()}
    with stager.intercepting(tmp_path, lambda path: True):
        state = {"trained": trained, "kept": kept, "array": torch.from_numpy(array), "gathered": torch.ones(1 << 16)}
        addresses = {each.data_ptr(): name for name, each in state.items()}
        WRITERS[writer](state, tmp_path / "file")
        trained += 1
        del state
    kept += 1
    array += 1
    staged = stager.take()
    held = staged.shards["file"].tensors() if staged.shards else staged.files["file"].args[writer == "torch"].values()
    assert [addresses[each.data_ptr()] for each in held if each.data_ptr() in addresses] == ["gathered"]
    assert [each.view(torch.float32).unique().tolist() for each in held] == [[1.0]] * 4
    assert (staged.copied, staged.taken_over) == (1 << 18, 3 << 18)


def test_the_first_save_of_a_loop_takes_no_more_memory_than_was_reserved(tmp_path, monkeypatch):
    def note_the_thread(buffer, size, **options):
        threads.extend([threading.current_thread().name] * (size > 1 << 20))
        make(buffer, size, **options)

    make, threads = Buffer.__init__, []
    monkeypatch.setattr(Buffer, "__init__", note_the_thread)
    optimizer = torch.optim.AdamW((model := torch.nn.Linear(2000, 2000)).parameters())
    with Checkpointer(tmp_path, {"model": model, "optimizer": optimizer}) as checkpoints:
        for step in (1, 2):
            model(torch.ones(2000)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            checkpoints.due()
            checkpoints.save(step)
    assert threads == ["ray-ckpt-reserve"]


def test_only_this_threads_writes_of_chosen_paths_in_the_folder_are_intercepted(stager, tmp_path):
    (folder := tmp_path / "checkpoint-1").mkdir()
    (beside := tmp_path / "checkpoint-10").mkdir()
    real, state = torch.save, torch.ones(2)
    with pytest.raises(KeyError), stager.intercepting(folder, lambda path: path != "small"):
        for place in (beside / "a", folder / ".." / "b", folder / "small", folder / "staged"):
            torch.save(state, place)
        (other := threading.Thread(target=lambda: torch.save(state, folder / "thread"))).start()
        other.join()
        raise KeyError
    assert {path.name for path in tmp_path.rglob("*") if path.is_file()} == {"a", "b", "small", "thread"}
    assert list(stager.staged.files) == ["staged"]
    assert torch.save is real


def test_the_second_write_of_a_file_counts(stager, tmp_path):
    with stager.intercepting(tmp_path, lambda path: True):
        torch.save(1, tmp_path / "file")
        torch.save(2, tmp_path / "file", pickle_protocol=2)
    write_staged(stager, tmp_path)
    assert torch.load(tmp_path / "file") == 2


def limit(root, version, most, used, cached):
    files = {
        "proc/meminfo": f"MemTotal: {1 << 30} kB\nMemAvailable: {1 << 29} kB\n",
        "proc/self/cgroup": "0::/pod/ray\n" if version == 2 else "4:memory:/\n",
        "sys/fs/cgroup/pod/ray/memory.max": "max\n",
    }
    names = ["pod/memory.max", "pod/memory.current", "pod/memory.stat"]
    if version == 1:
        names = ["memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat"]
    stat = f"{'total_' * (version == 1)}inactive_file {cached}\n"
    files |= {f"sys/fs/cgroup/{name}": text for name, text in zip(names, [most, used, stat], strict=True)}
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))


@pytest.mark.parametrize("version", [1, 2])
def test_room_is_judged_by_the_containers_limit_and_rays_threshold(version, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "ROOT", tmp_path)
    limit(tmp_path, version, most=1000, used=700, cached=200)
    assert memory.room(0) == 450
    monkeypatch.setenv("RAY_memory_usage_threshold", "0.75")
    assert memory.room(0.125) == 125


def test_this_machine_has_room():
    assert memory.room(0) > 0


def test_without_room_a_file_is_written_at_once(stager, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "ROOT", tmp_path)
    limit(tmp_path, 2, most=100 << 20, used=82 << 20, cached=0)
    with stager.intercepting(tmp_path, lambda path: True):
        torch.save(torch.ones(1 << 20), tmp_path / "large")
        torch.save(torch.ones(1 << 19), tmp_path / "small")
    assert torch.load(tmp_path / "large").sum() == 1 << 20
    assert list(stager.staged.files) == ["small"]
    assert stager.reasons == ["the copy needs 4.2 MB more memory, and the node can spare 3.1 MB"]
