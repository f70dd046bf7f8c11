"""NumPy arrays: a digest that copies nothing, and no read at all of a file that is mapped read-only."""

import mmap
import os
from typing import Any

import numpy
import torch
import xxhash

_SMALL = 1 << 20  # bytes, up to which a part of a file is treated as any other array


def _bases(array: Any) -> list[Any]:
    base = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
    return [array, *(() if base is None else _bases(base))]


def _address(array: Any) -> int:
    return array.__array_interface__["data"][0]


def is_constant(array: Any) -> bool:
    """Whether the array is large, and nothing in this process can write to its memory."""
    memory = _bases(array)[-1]
    return array.nbytes > _SMALL and isinstance(memory, bytes | mmap.mmap) and memoryview(memory).readonly


def file_location(array: Any) -> dict[str, Any] | None:
    """Of a constant array that `numpy.memmap` or `numpy.load` has mapped. None for any other."""
    whole = _bases(array)[-2] if is_constant(array) else None
    if not (isinstance(whole, numpy.memmap) and whole.filename):
        return None
    offset = whole.offset + _address(array) - _address(whole)
    return {"file": os.fspath(whole.filename), "offset": offset, "strides": array.strides}


def fingerprint(array: Any) -> Any:
    if is_constant(array):
        return array.dtype.str, array.shape, file_location(array) or (_address(array), array.strides)
    digest = xxhash.xxh3_128()
    flags = ["external_loop", "buffered", "zerosize_ok"]
    for part in numpy.nditer(array, flags, [["readonly", "contig"]], order="C", buffersize=1 << 16):
        digest.update(part.view(numpy.uint8))
    return array.dtype.str, array.shape, digest.hexdigest()


def as_bytes(array: Any) -> torch.Tensor:
    return torch.from_numpy(numpy.require(array, requirements="CWE").reshape(-1).view(numpy.uint8))


def map_again(entry: dict[str, Any], live: Any) -> Any:
    """Returns `live` if that already maps the saved part of the file."""
    location, shape, dtype = entry["place"], entry["shape"], entry["dtype"]
    if isinstance(live, numpy.ndarray) and fingerprint(live) == (dtype, shape, location):
        return live
    return numpy.ndarray(
        shape, dtype, numpy.memmap(location["file"], mode="r"), location["offset"], location["strides"]
    )


def restore(entry: dict[str, Any], live: Any, saved: torch.Tensor) -> Any:
    """Copies into `live` if the values fit. Otherwise returns a new array."""
    array = saved.numpy().view(entry["dtype"])
    if entry["shape"] is None:
        return array.copy()[0]
    array = array.reshape(entry["shape"])
    if (
        isinstance(live, numpy.ndarray)
        and live.flags.writeable
        and (live.shape, live.dtype) == (array.shape, array.dtype)
    ):
        live[...] = array
        return live
    return array.copy()
