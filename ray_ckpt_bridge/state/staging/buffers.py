"""Host memory that every save uses again, and the copy into it."""

import ctypes
import fcntl
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch

from ...core.units import human_size
from ...upstream import torch_api
from .. import memory

_ALIGNMENT = 64
_MARGIN = 0.1  # of the node's memory, for training's own peaks
_SMALL = 1 << 20  # bytes, up to which the free memory is not checked


class NotEnoughMemory(Exception):
    pass


def can_stage(tensor: object) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and isinstance(tensor, torch.Tensor)
    return is_plain and torch_api.is_dense(tensor)


class _Memory(mmap.mmap):
    """Unmapped with the last tensor that uses it, on whichever thread drops that tensor."""

    unpin: Callable[[], None] | None = None

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if self.unpin and not is_exiting():
            self.unpin()


_mapped: "weakref.WeakSet[_Memory]" = weakref.WeakSet()


def _never_unmap() -> None:
    """A forked child does not inherit the memory, and may have mapped something else at the same address."""
    for each in _mapped:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(each))


os.register_at_fork(after_in_child=_never_unmap)


class Buffer:
    def __init__(self, size: int, *, gpu: torch.device | None) -> None:
        """The ranks of a node allocate one at a time, and touch every page, so that each sees the others' usage."""
        with open(os.path.join(tempfile.gettempdir(), f"ray-ckpt-memory-{os.getuid()}"), "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if size > _SMALL and size > (room := memory.room(_MARGIN)):
                raise NotEnoughMemory(
                    f"the copy needs {human_size(size)} more memory, and the node can spare {human_size(room)}"
                )
            self.size, self._memory = size, _Memory(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            _mapped.add(self._memory)
            if hasattr(mmap, "MADV_DONTFORK"):  # or else each loader worker would keep an old copy alive
                self._memory.madvise(mmap.MADV_DONTFORK)
            whole = torch.frombuffer(self._memory, dtype=torch.uint8)
            whole[:: mmap.PAGESIZE] = 0
        if gpu:
            self._memory.unpin = torch_api.pin(whole, gpu)

    @staticmethod
    def size_for(tensors: Sequence[torch.Tensor]) -> int:
        return sum(map(_padded, tensors)) or _ALIGNMENT

    def copy(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Each copy has a storage of its own size. All are complete when it returns."""
        copies, at = [], 0
        for tensor in tensors:
            if count := tensor.numel() * tensor.element_size():
                flat = torch.frombuffer(self._memory, dtype=torch.uint8, count=count, offset=at)
                copies.append(flat.view(tensor.dtype).view(tensor.shape))
            else:
                copies.append(torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu"))
            at += _padded(tensor)
        with torch.no_grad(), ExitStack() as streams:
            for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
                stream = torch.cuda.Stream(device)
                stream.wait_stream(torch.cuda.current_stream(device))
                streams.enter_context(torch.cuda.stream(stream))
                streams.callback(stream.synchronize)
            for copy, tensor in zip(copies, tensors, strict=True):
                copy.copy_(tensor, non_blocking=True)
        return copies


def _padded(tensor: torch.Tensor) -> int:
    return -(-tensor.numel() * tensor.element_size() // _ALIGNMENT) * _ALIGNMENT
