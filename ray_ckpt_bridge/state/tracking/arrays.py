"""NumPy's arrays: a digest that copies nothing, and none at all of a file that is mapped read-only."""

import mmap
import os
from typing import Any

import numpy
import torch
import xxhash

_SMALL = 1 << 20  # bytes, up to which a part of a file is treated as any other array


def _owners(array: Any) -> list[Any]:
    base = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
    return [array, *(() if base is None else _owners(base))]


def _address(array: Any) -> int:
    return array.__array_interface__["data"][0]


def is_constant(array: Any) -> bool:
    """Whether it is large, and nothing in this process can write to its memory."""
    memory = _owners(array)[-1]
    return array.nbytes > _SMALL and isinstance(memory, bytes | mmap.mmap) and memoryview(memory).readonly


def place_in_a_file(array: Any) -> dict[str, Any] | None:
    """For a constant one that `numpy.memmap` or `numpy.load` has mapped."""
    whole = _owners(array)[-2] if is_constant(array) else None
    if not (isinstance(whole, numpy.memmap) and whole.filename):
        return None
    offset = whole.offset + _address(array) - _address(whole)
    return {"file": os.fspath(whole.filename), "offset": offset, "strides": array.strides}


def mark(array: Any) -> Any:
    if is_constant(array):
        return array.dtype.str, array.shape, place_in_a_file(array) or (_address(array), array.strides)
    digest = xxhash.xxh3_128()
    flags = ["external_loop", "buffered", "zerosize_ok"]
    for part in numpy.nditer(array, flags, [["readonly", "contig"]], order="C", buffersize=1 << 16):
        digest.update(part.view(numpy.uint8))
    return array.dtype.str, array.shape, digest.hexdigest()


def as_bytes(array: Any) -> torch.Tensor:
    return torch.from_numpy(numpy.require(array, requirements="CWE").reshape(-1).view(numpy.uint8))


def mapped(entry: dict[str, Any], now: Any) -> Any:
    """`now`, if it is that part of that file already."""
    place, shape, dtype = entry["place"], entry["shape"], entry["dtype"]
    if isinstance(now, numpy.ndarray) and mark(now) == (dtype, shape, place):
        return now
    return numpy.ndarray(shape, dtype, numpy.memmap(place["file"], mode="r"), place["offset"], place["strides"])


def filled(entry: dict[str, Any], now: Any, saved: torch.Tensor) -> Any:
    """`now`, if the values fit into it."""
    array = saved.numpy().view(entry["dtype"])
    if entry["shape"] is None:
        return array.copy()[0]
    array = array.reshape(entry["shape"])
    if isinstance(now, numpy.ndarray) and now.flags.writeable and (now.shape, now.dtype) == (array.shape, array.dtype):
        now[...] = array
        return now
    return array.copy()
