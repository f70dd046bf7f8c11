"""What a process holds on to while the cycle collector is off."""

import gc
import mmap
from contextlib import contextmanager

import torch


@contextmanager
def collector_off():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def tensor_bytes():
    """Of all storages that some tensor of this process refers to, on any device, and reachable or not."""
    tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter))
    storages = (each.untyped_storage() for each in tensors if each.layout == torch.strided and not each.is_meta)
    return sum({storage._cdata: storage.nbytes() for storage in storages}.values())


def mappings():
    """Python's memory maps, among which are the buffers of staged saves."""
    return [each for each in gc.get_objects() if issubclass(type(each), mmap.mmap) and not each.closed]


def mapped_bytes():
    return sum(map(len, mappings()))
