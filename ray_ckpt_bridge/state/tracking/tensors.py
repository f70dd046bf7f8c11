"""A rank's local values of any tensor, and digests of them."""

from typing import Any

import torch
import xxhash

from ...upstream import fsdp_api, torch_api

_WIDTH = 4093  # a prime, so that no layer's rows line up with it


def local_values(tensor: Any) -> torch.Tensor | None:
    """This rank's values, sharing their memory. None for a kind of tensor whose bytes cannot be read."""
    local = fsdp_api.own_shard(tensor)
    if type(local) is not torch.Tensor or local.layout != torch.strided or local.is_meta or local.is_quantized:
        return None
    return local if address(local) or not local.numel() else None


def address(local: torch.Tensor) -> int:
    return torch_api.storage_of(local).data_ptr()


def _bytes(local: torch.Tensor) -> torch.Tensor:
    flat = local.reshape(-1)
    return (flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)


def key(local: torch.Tensor) -> str:
    """A digest of the contents that is the same on any device. It copies all of them to the host."""
    digest = xxhash.xxh3_128(f"{local.dtype}{list(local.shape)}".encode())
    for part in _bytes(local).split(1 << 28) if local.numel() else ():
        digest.update(part.cpu().numpy())
    return digest.hexdigest()


def fingerprint(local: torch.Tensor) -> str:
    """Changes when the contents do. A version counter would miss every write through `.data`."""
    return key(local) if local.device.type == "cpu" else device_digest(local)


def device_digest(local: torch.Tensor) -> str:
    """Reads every byte on its device, and copies only the sums of rows and of columns to the host."""
    data = _bytes(local)
    if not (whole := len(data) - len(data) % (8 * _WIDTH)):
        return key(local)
    words = (data.clone() if data.storage_offset() % 8 else data)[:whole].view(torch.int64).view(-1, _WIDTH)
    sums = torch.cat([words.sum(0), words.sum(1)]).view(torch.uint8)
    return f"{local.dtype}{list(local.shape)}{key(torch.cat([sums, data[whole:]]))}"


def with_own_storage(local: torch.Tensor) -> torch.Tensor:
    """Copies a view to the host, as `torch.save` would write the whole storage behind it."""
    is_whole = torch_api.storage_of(local).nbytes() == local.numel() * local.element_size()
    return local if is_whole else local.to("cpu", copy=True)
