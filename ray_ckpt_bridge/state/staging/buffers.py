"""Host memory that every save uses again, and the copy into it."""

import copy
import ctypes
import fcntl
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

import torch

from ...core.units import human_size
from ...upstream import torch_api
from .. import memory

_ALIGNMENT = 64
_MARGIN = 0.1  # of the node's memory, for training's own peaks
_SMALL = 1 << 20  # bytes, up to which the free memory is not checked


class NotEnoughMemory(Exception):
    pass


def room(size: int) -> int | None:
    """What the node can spare; None if `size` is too small to ask."""
    return memory.room(_MARGIN) if size > _SMALL else None


def shortage(size: int, spare: int | None) -> str | None:
    if spare is None or size <= spare:
        return None
    return f"the copy needs {human_size(size)} more memory, and the node can spare {human_size(spare)}"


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
            try:
                if problem := shortage(size, room(size)):
                    raise NotEnoughMemory(problem)
                self._memory = _Memory(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
                self.size, self._start = size, 0
                _mapped.add(self._memory)
                # Or else each loader worker would keep an old copy alive, and each small page would cost a fault.
                for advice in ("MADV_DONTFORK", "MADV_HUGEPAGE"):
                    with suppress(AttributeError, OSError):
                        self._memory.madvise(getattr(mmap, advice))
                torch.frombuffer(self._memory, dtype=torch.uint8)[:: mmap.PAGESIZE] = 0
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # closing is not enough: a forked child shares the lock
        self._pin(gpu)

    def _pin(self, gpu: torch.device | None) -> None:
        if gpu and not self._memory.unpin:
            self._memory.unpin = torch_api.pin(torch.frombuffer(self._memory, dtype=torch.uint8), gpu)

    def split_off(self, size: int, *, gpu: torch.device | None) -> "Buffer":
        """Its first bytes. The memory stays until all parts are dropped."""
        self._pin(gpu)
        part = copy.copy(self)
        part.size, self.size, self._start = size, self.size - size, self._start + size
        return part

    @staticmethod
    def size_for(tensors: Sequence[torch.Tensor]) -> int:
        return sum(map(_padded, tensors)) or _ALIGNMENT

    def copy(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Each copy has a storage of its own size. All are complete when it returns."""
        copies, at = [], self._start
        for tensor in tensors:
            if count := tensor.numel():
                flat = torch.frombuffer(self._memory, dtype=tensor.dtype, count=count, offset=at)
                copies.append(flat if tensor.dim() == 1 else flat.view(tensor.shape))
            else:
                copies.append(torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu"))
            at += _padded(tensor)
        with torch.no_grad(), ExitStack() as streams:
            for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
                stream = torch.cuda.Stream(device)
                stream.wait_stream(torch.cuda.current_stream(device))
                streams.enter_context(torch.cuda.stream(stream))
                streams.callback(stream.synchronize)
            for target, tensor in zip(copies, tensors, strict=True):
                target.copy_(tensor, non_blocking=True)
        return copies


def _padded(tensor: torch.Tensor) -> int:
    return -(-tensor.numel() * tensor.element_size() // _ALIGNMENT) * _ALIGNMENT
