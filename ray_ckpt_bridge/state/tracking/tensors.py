"""A rank's local values of any tensor, and digests of them."""

import io
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
import xxhash

from ...upstream import fsdp_api, torch_api

_WIDTH = 4093  # a prime, so that no layer's rows line up with it
_SAMPLED = 1024
_BATCH = 64  # tensors, which bounds the memory that reading them takes
_CAN_BE_JOINED = (torch.float32, torch.bfloat16, torch.float16)  # by `torch.cat`; others are joined as bytes

K = TypeVar("K")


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


def checksums(found: Mapping[K, torch.Tensor]) -> dict[K, int]:
    """A number for each that is the same on any device. Each byte is read once, on its device."""
    sums = []
    for keys in _in_batches(found):
        terms = [_terms(found[each]) for each in keys]
        lengths = [each.numel() for each in terms]
        factors = torch.arange(max(lengths), device=terms[0].device) * 0x1E3779B97F4A7C16 + 0x2545F4914F6CDD1D
        mixed = torch.cat(terms) * torch.cat([factors[:length] for length in lengths])
        mixed ^= mixed >> 29
        sums.append((keys, torch.stack([each.sum() for each in mixed.split(lengths)])))
    return {name: total for keys, totals in sums for name, total in zip(keys, totals.tolist(), strict=True)}


def _terms(local: torch.Tensor) -> torch.Tensor:
    """The sum of each whole row of 64-bit words, then the other words, and then the other bytes."""
    data = _bytes(local)
    data = data.clone() if data.storage_offset() % 8 else data
    size, row = data.numel(), 8 * _WIDTH
    rows, words, rest = data.split_with_sizes([size - size % row, size % row - size % 8, size % 8])
    terms = [rows.view(torch.int64).view(-1, _WIDTH).sum(1)] if size >= row else []
    terms += [words.view(torch.int64)] if size % row >= 8 else []
    return torch.cat([*terms, rest.long()] if size % 8 or not size else terms)


def samples(found: Mapping[K, torch.Tensor]) -> dict[K, bytes]:
    """Of each, about a thousand values from all over it."""
    parts, taken = {name: _sample(each) for name, each in found.items()}, dict[K, bytes]()
    for keys in _in_batches(parts):
        data = io.BytesIO(_bytes(torch.cat([parts[name] for name in keys])).cpu().numpy().tobytes())
        taken |= {name: data.read(parts[name].numel() * parts[name].element_size()) for name in keys}
    return taken


def _sample(local: torch.Tensor) -> torch.Tensor:
    step = local.numel() // _SAMPLED | 1
    if local.is_sparse or not local.is_contiguous():
        return _bytes(local)[::step].clone()
    values = local.view(-1)[::step]
    return values if local.dtype in _CAN_BE_JOINED else _bytes(values)


def _in_batches(found: Mapping[K, torch.Tensor]) -> Iterator[list[K]]:
    """Each of one device and dtype. A call into torch takes longer than reading a small tensor does."""
    kinds = defaultdict(list)
    for name, each in found.items():
        kinds[each.device, each.dtype].append(name)
    return (keys[at : at + _BATCH] for keys in kinds.values() for at in range(0, len(keys), _BATCH))


def with_own_storage(local: torch.Tensor) -> torch.Tensor:
    """Copies a view to the host, as `torch.save` would write the whole storage behind it."""
    is_whole = local.is_sparse or torch_api.storage_of(local).nbytes() == local.numel() * local.element_size()
    return local if is_whole else local.to("cpu", copy=True)
