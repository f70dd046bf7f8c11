"""The layout of a safetensors file, so that it can be written from its first byte to its last, with its size known.

The library itself sizes a file of another name first, and fills it later.
"""

import json
from contextlib import suppress
from functools import cache
from pathlib import Path

import safetensors.torch
import torch

Weights = dict[str, torch.Tensor]  # contiguous, in host memory
_METADATA = "__metadata__"


@cache
def can_write(dtypes: frozenset[torch.dtype]) -> bool:
    """Whether `pieces` gives the same bytes as the library, for tensors of these types."""
    with suppress(Exception):
        sample = {"z é\n": torch.tensor(1.0, device="cpu"), "empty": torch.ones(0, 2, device="cpu")}
        for dtype in dtypes:
            for name in "ba":
                sample[f"{name}{dtype}"] = torch.arange(48, dtype=torch.uint8, device="cpu").view(dtype).view(3, -1)
        return b"".join(pieces(sample, {"a": "b"})) == safetensors.torch.save(sample, {"a": "b"})
    return False


def pieces(weights: Weights, metadata: dict[str, str] | None) -> list[memoryview]:
    """The file's bytes, with no copy. The library chooses the tensors' order, and names their types."""
    empty = safetensors.torch.save({name: each.new_empty(0) for name, each in weights.items()}, metadata)
    header, data, at = json.loads(empty[8:]), [], 0
    for name in (name for name in header if name != _METADATA):
        data.append(memoryview(weights[name].detach().reshape(-1).view(torch.uint8).numpy()))
        header[name] |= {"shape": [*weights[name].shape], "data_offsets": [at, at := at + len(data[-1])]}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    return [memoryview(len(text).to_bytes(8, "little") + text), *data]


def write(weights: Weights, metadata: dict[str, str] | None, to: Path) -> None:
    with open(to, "wb") as file:
        file.writelines(pieces(weights, metadata))


def size_of(weights: Weights, metadata: dict[str, str] | None) -> int:
    return sum(map(len, pieces(weights, metadata)))
