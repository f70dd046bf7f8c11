"""A rank's local values of any tensor, and digests of them."""

from typing import Any

import torch
import xxhash

from ...upstream import fsdp_api, torch_api

_WIDTH = 4093  # a prime, so that no layer's rows line up with it
_SAMPLED = 1024


def local_values(tensor: Any) -> torch.Tensor | None:
    """This rank's values, sharing their memory. None for a kind of tensor whose bytes cannot be read."""
    if is_lazy(tensor):
        return None
    local = fsdp_api.own_shard(tensor)
    if type(local) is not torch.Tensor and type(local).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        local = torch.Tensor.as_subclass(local, torch.Tensor)
    if type(local) is not torch.Tensor or local.is_meta or local.is_quantized:
        return None
    return (
        local if local.is_sparse or (local.layout == torch.strided and (address(local) or not local.numel())) else None
    )


def values_of(tensor: Any) -> torch.Tensor:
    """For a tensor that is known to be readable."""
    local = local_values(tensor)
    assert local is not None
    return local


def is_lazy(tensor: Any) -> bool:
    return isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin)


def copy_into(local: torch.Tensor, saved: torch.Tensor) -> bool:
    """False if the values do not fit. An expanded tensor takes only those that repeat as it does."""
    if (local.shape, local.dtype, local.layout) != (saved.shape, saved.dtype, saved.layout) or local.is_sparse:
        return False
    if is_expanded(local):
        once = tuple(slice(None if step else 1) for step in local.stride())
        if not torch.equal(saved, saved[once].expand_as(saved)):
            return False
        local, saved = local[once], saved[once]
    local.copy_(saved)
    return True


def is_expanded(tensor: torch.Tensor) -> bool:
    is_strided = tensor.layout == torch.strided and not is_lazy(tensor)
    return is_strided and any(size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True))


def address(local: torch.Tensor) -> int:
    return 0 if local.is_sparse else torch_api.storage_of(local).data_ptr()


def _bytes(local: torch.Tensor) -> torch.Tensor:
    if local.is_sparse:
        whole = local.coalesce()
        return torch.cat([_bytes(whole.indices()), _bytes(whole.values())])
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


def checksum(local: torch.Tensor) -> torch.Tensor:
    """One number, on its device, that is the same on any device. It reads each byte once, and waits for nothing."""
    data = _bytes(local)
    data = data.clone() if data.storage_offset() % 8 else data
    words, rest = (
        (data[:end].view(torch.int64), data[end:]) if (end := len(data) - len(data) % 8) else (data[:0].long(), data)
    )
    whole = len(words) - len(words) % _WIDTH
    terms = torch.cat([words[:whole].view(-1, _WIDTH).sum(1), words[whole:], rest.long()])
    mixed = terms * (torch.arange(len(terms), device=terms.device) * 0x1E3779B97F4A7C16 + 0x2545F4914F6CDD1D)
    return (mixed ^ (mixed >> 29)).sum()


def sample(local: torch.Tensor) -> torch.Tensor:
    """The bytes of about a thousand values from all over it, on its device."""
    if local.is_sparse or not local.is_contiguous():
        return _bytes(local)[:: local.numel() // _SAMPLED | 1]
    return _bytes(local.view(-1)[:: local.numel() // _SAMPLED | 1])


def with_own_storage(local: torch.Tensor) -> torch.Tensor:
    """Copies a view to the host, as `torch.save` would write the whole storage behind it."""
    is_whole = local.is_sparse or torch_api.storage_of(local).nbytes() == local.numel() * local.element_size()
    return local if is_whole else local.to("cpu", copy=True)
