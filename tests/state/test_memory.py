"""Large memory goes with its last use, and not when the cycle collector gets to it."""

import mmap
import os
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.utils.data import DataLoader

from harness import leaks
from ray_ckpt_bridge import Checkpointer
from ray_ckpt_bridge.state.staging.buffers import Buffer
from ray_ckpt_bridge.state.staging.stager import Stager

MB = 1 << 20
WRITERS = {
    "torch": lambda state, place: torch.save(state, place),
    "safetensors": lambda state, place: safetensors.torch.save_file(state, place),
    "sharded": lambda state, place: dcp.save(state, checkpoint_id=place),
}


@pytest.fixture
def held():
    """The megabytes of tensors and of mapped memory that the test has added."""
    with leaks.collector_off():
        tensors, mapped = leaks.tensor_bytes(), leaks.mapped_bytes()
        yield lambda: (round((leaks.tensor_bytes() - tensors) / MB), round((leaks.mapped_bytes() - mapped) / MB))


def megabytes(count):
    return torch.ones(count * MB, dtype=torch.uint8)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("writer", WRITERS)
def test_state_that_is_made_for_each_save_and_grows_leaves_one_copy(writer, held, tmp_path):
    stager = Stager(pytest.fail)
    for size in range(1, 5):
        with stager.intercepting(tmp_path, lambda path: True):
            WRITERS[writer]({"weight": megabytes(size)}, tmp_path / "file")
        assert stager.take()
    assert held() == (0, 4)

    with stager.intercepting(tmp_path, lambda path: True):
        WRITERS[writer]({"weight": megabytes(1)}, tmp_path / "never stored")
    stager.close()
    assert held() == (0, 0)


def test_a_save_that_fails_keeps_no_tensor(held, tmp_path):
    with pytest.raises(TypeError), Stager(pytest.fail).intercepting(tmp_path, lambda path: True):
        torch.save([megabytes(2), threading.Lock()], tmp_path / "file")
    assert held() == (0, 0)


class Gathered(torch.nn.Module):
    """Its state is made anew for each save, as FSDP's is."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", megabytes(0))
        self.register_state_dict_post_hook(lambda module, state, *_: state.update(table=megabytes(self.size)))


class Averaged:
    def state_dict(self):
        return {"average": megabytes(2)}

    def load_state_dict(self, state):
        pass


def test_a_loop_holds_one_copy_and_none_once_it_is_closed(held, tmp_path):
    with Checkpointer(tmp_path, {"model": (model := Gathered()), "ema": Averaged()}) as checkpoints:
        for step in range(1, 7):
            model.size = step
            checkpoints.save(step)
        checkpoints.wait()
        assert held() == (0, 6 + 2)
    assert held() == (0, 0)


def test_a_resume_keeps_nothing_of_what_it_read(held, tmp_path):
    def state():
        (model := Gathered()).size, model.table = 3, megabytes(3)
        return {"model": model, "ema": Averaged()}

    with Checkpointer(tmp_path, state()) as checkpoints:
        checkpoints.save(1)
    with Checkpointer(tmp_path, state()) as checkpoints:
        before = held()
        assert checkpoints.resume() == 1
        assert held() == before


class Allocating:
    """Maps memory until some lies where the parent's buffer does, and then drops that buffer."""

    def __init__(self):
        self.buffer = Buffer(8 * MB, gpu=None)
        self.address = self.buffer.copy([torch.ones(1)])[0].data_ptr()
        self.parent = os.getpid()

    def __len__(self):
        return 1

    def __getitem__(self, index):
        assert os.getpid() != self.parent
        own = []
        while not (own and self.address <= own[-1].data_ptr() < self.address + 8 * MB):
            assert len(own) < 4096
            own.append(torch.frombuffer(mmap.mmap(-1, MB), dtype=torch.uint8))
        del self.buffer
        return int(own[-1][0])


def test_a_loaders_worker_that_drops_a_buffer_keeps_its_own_memory():
    assert list(DataLoader(Allocating(), None, num_workers=1, multiprocessing_context="fork")) == [0]


@pytest.fixture
def cuda(monkeypatch):
    """A fake of CUDA's runtime. Notes each call, its device, and whether the memory is mapped then."""
    calls, current = [], threading.local()

    def call(name, address):
        with open("/proc/self/maps") as maps:
            spans = [[int(end, 16) for end in line.split()[0].split("-")] for line in maps]
        calls.append((name, getattr(current, "index", 0), any(start <= address < end for start, end in spans)))
        return 0

    @contextmanager
    def device(chosen):
        current.index = chosen.index
        yield
        del current.index

    runtime = SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: call("register", address),
        cudaHostUnregister=lambda address: call("unregister", address),
    )
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "device", device)
    return calls


def test_dropped_memory_is_unregistered_first_on_its_own_gpu_by_any_thread(cuda, held):
    copies = Buffer(2 * MB, gpu=torch.device("cuda", 3)).copy([torch.ones(1)])
    assert cuda == [("register", 3, True)]

    (writer := threading.Thread(target=copies.clear)).start()
    writer.join()

    assert cuda[1:] == [("unregister", 3, True)]
    assert held() == (0, 0)


def test_a_forked_child_makes_no_call_to_cuda(cuda):
    buffer = Buffer(MB, gpu=torch.device("cuda", 0))
    if not (child := os.fork()):
        del buffer
        os._exit(len(cuda))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
