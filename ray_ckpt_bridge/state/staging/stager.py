"""Intercept the three libraries' writers: copy the tensors now, and call the real writer later."""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch

from ...core.manifest import MIB
from ...core.plan import lasting_name
from ...upstream import dcp_api, safetensors_api, serialization_api, torch_api
from ...upstream.patching import patched
from .buffers import Buffer, NotEnoughMemory, can_stage

# These modules bound safetensors' writer when they were imported.
_ALIASES = ("transformers.modeling_utils", "peft.peft_model")
_SAVE_FILE = safetensors.torch.save_file
WORTH_A_FORECAST = 5 * MIB
WORTH_TAKING_OVER = 1 << 16


class Forecast(NamedTuple):
    """What can be known of a file before it is written, by a writer that only appends."""

    size: Callable[[], int]
    pickle: bytes = b""


@dataclass
class Staged:
    """One rank's part of one save, by paths within its folder."""

    files: dict[str, Callable[[Path], None]] = field(default_factory=dict)  # each writes its file to a given place
    shards: dict[str, dcp_api.DeferredShardWriter] = field(default_factory=dict)
    weights: dict[str, dict[str, torch.Tensor]] = field(default_factory=dict)  # of the safetensors among the files
    copies: dict[str, dict[int, torch.Tensor]] = field(default_factory=dict)  # of host memory, by its address
    forecasts: dict[str, Forecast] = field(default_factory=dict)  # of the large files, in the order of their writes
    copied: int = 0  # bytes
    taken_over: int = 0  # bytes of the framework's own copies

    def __bool__(self) -> bool:
        return bool(self.files or self.shards)


class Stager:
    def __init__(self, explain: Callable[[str], None]) -> None:
        """`explain` is told why a file is written at once."""
        self._explain = explain
        self._buffers: dict[str, Buffer] = {}
        self._reserve: Buffer | None = None  # what is left of it
        self._borrowed: dict[str, list[torch.Tensor]] = {}  # by path, until the framework has returned
        self.staged = Staged()
        # With it, tensors in host memory that have none of these storages may be taken over instead of copied.
        self.live: Callable[[], set[int]] | None = None

    @property
    def capacity(self) -> int:
        return sum(buffer.size for buffer in (*self._buffers.values(), self._reserve) if buffer)

    def reserve(self, size: int) -> None:
        """Any thread may call it, before the first save. It makes no call to an accelerator."""
        with suppress(NotEnoughMemory, OSError):
            self._reserve = Buffer(size + size // 100, gpu=None)

    @contextmanager
    def intercepting(self, folder: Path, defers: Callable[[str], bool]) -> Iterator[None]:
        """The previous save's writes must have ended. Other threads, and other paths, are not intercepted."""
        import torch.distributed.checkpoint as dcp

        thread = threading.get_ident()

        def staged_path(place: Any, inside: str = "") -> str | None:
            if threading.get_ident() != thread or not isinstance(place, str | os.PathLike):
                return None
            path = Path(os.path.relpath(os.path.realpath(place), os.path.realpath(folder)))
            return path.as_posix() if os.pardir not in path.parts and defers((path / inside).as_posix()) else None

        writers: list[Any] = [(torch, "save", self._save), (dcp, "save", self._save_shards)]
        writers += [(safetensors.torch, "save_file", self._save_file)]
        writers += [(sys.modules.get(name), "safe_save_file", self._save_file) for name in _ALIASES]
        with ExitStack() as patches:
            for module, name, replacement in writers:
                if real := getattr(module, name, None):
                    patches.enter_context(patched(module, **{name: partial(replacement, real, staged_path)}))
            patches.callback(self._borrowed.clear)
            yield
            for tensors in self._borrowed.values():
                self._take_over(tensors)

    def copy_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The staged copy of a tensor in host memory, if this save has staged that tensor unchanged."""
        for copies in self.staged.copies.values():
            copy = copies.get(tensor.data_ptr()) if tensor.is_cpu and not tensor.is_sparse else None
            if copy is not None and tensor.is_contiguous() and 0 < tensor.nbytes <= copy.nbytes:
                flat = copy.view(-1)
                is_longer = tensor.nbytes < copy.nbytes
                return (flat.view(torch.uint8)[: tensor.nbytes] if is_longer else flat).view(tensor.dtype)
        return None

    def take(self) -> Staged:
        staged, self.staged = self.staged, Staged()
        if used := {*map(lasting_name, staged.copies)}:
            staged.copied = sum(self._buffers[name].size for name in used & self._buffers.keys())
            is_wasteful = self._reserve and self._reserve.size > self.capacity // 10
            self._buffers = {name: each for name, each in self._buffers.items() if name in used and not is_wasteful}
        if staged:
            self._reserve = None
        return staged

    def close(self) -> None:
        self._buffers, self._reserve, self.staged = {}, None, Staged()

    def _copy(self, path: str, tensors: Sequence[Any]) -> list[torch.Tensor] | None:
        """Tensors that keep these values. None if the file must be written at once."""
        if not all(map(can_stage, tensors)):
            self._explain("some tensors are of a kind that cannot be copied to memory")
            return None
        borrowed = {index: each.detach() for index, each in enumerate(tensors) if self.live and _may_be_a_copy(each)}
        if borrowed and self.live:
            live = self.live()
            borrowed = {index: each for index, each in borrowed.items() if each.data_ptr() not in live}
        others = [each for index, each in enumerate(tensors) if index not in borrowed]
        try:
            copies = iter(self._into_a_buffer(path, others))
        except (NotEnoughMemory, OSError) as error:
            self._explain(str(error))
            return None
        self._borrowed[path] = [*borrowed.values()]
        return [borrowed[index] if index in borrowed else next(copies) for index in range(len(tensors))]

    def _into_a_buffer(self, path: str, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        name, size = lasting_name(path), Buffer.size_for(tensors)
        if name not in self._buffers or self._buffers[name].size < size:
            self._buffers.pop(name, None)
            gpu, reserve = next((each.device for each in tensors if each.is_cuda), None), self._reserve
            self._buffers[name] = (reserve.split_off if reserve and size <= reserve.size else Buffer)(size, gpu=gpu)
        copies = self._buffers[name].copy(tensors)
        pairs = zip(tensors, copies, strict=True)
        self.staged.copies[path] = {
            each.data_ptr(): copy for each, copy in pairs if each.is_cpu and each.is_contiguous()
        }
        return copies

    def _take_over(self, tensors: list[torch.Tensor]) -> None:
        """The framework has dropped its own copies by now. What anything else still refers to is copied after all."""
        for tensor in tensors:
            if not torch_api.is_only_user(tensor):
                tensor.data = tensor.clone()
            self.staged.taken_over += tensor.nbytes

    def _discard(self, path: str | None) -> None:
        """A file may be written twice in one save, and the second write counts."""
        self.staged.files.pop(str(path), None)
        self.staged.weights.pop(str(path), None)
        self.staged.copies.pop(str(path), None)
        self.staged.forecasts.pop(str(path), None)
        self._borrowed.pop(str(path), None)

    def _forecast(self, path: str, tensors: Iterable[torch.Tensor], forecast: Forecast) -> None:
        if sum(each.numel() * each.element_size() for each in tensors) >= WORTH_A_FORECAST:
            self.staged.forecasts[path] = forecast

    def _save(self, real: Any, staged_path: Any, obj: Any, f: Any, *args: Any, **options: Any) -> None:
        self._discard(path := staged_path(f))
        if path and (args or options not in ({}, {"_use_new_zipfile_serialization": True})):
            self._explain("torch.save is asked for another format than its usual one")
        elif path:
            records, storages = serialization_api.records_of(obj)
            if (copies := self._copy(path, [*storages.values()])) is not None:
                self.staged.files[path] = partial(
                    serialization_api.write_records, records, dict(zip(storages, copies, strict=True))
                )
                size = partial(serialization_api.size_of_records, records, Path(path).name)
                self._forecast(path, copies, Forecast(size, next(each[1] for each in records if each[0] == "data.pkl")))
                return
        real(obj, f, *args, **options)

    def _save_file(self, real: Any, staged_path: Any, tensors: Any, filename: Any, metadata: Any = None) -> None:
        self._discard(path := staged_path(filename))
        # An empty one is ZeRO-3's placeholder, which the Trainer deletes next.
        if not (path and tensors and (copies := self._copy(path, [*tensors.values()]))):
            return real(tensors, filename, metadata=metadata)
        weights = self.staged.weights[path] = dict(zip(tensors, copies, strict=True))
        metadata = metadata and dict(metadata)
        if real is _SAVE_FILE and safetensors_api.can_write(frozenset(each.dtype for each in copies)):
            self.staged.files[path] = partial(safetensors_api.write, weights, metadata)
            self._forecast(path, copies, Forecast(partial(safetensors_api.size_of, weights, metadata)))
        else:
            self.staged.files[path] = partial(real, weights, metadata=metadata)

    def _save_shards(self, real: Any, staged_path: Any, state_dict: Any, **options: Any) -> Any:
        """The ranks plan together now, as usual. Each writes its shards later, and rank 0 then writes the index."""
        writer = dcp_api.plain_shard_writer(options)
        if not (writer and (path := staged_path(writer.path, ".metadata"))):
            return real(state_dict, **options)
        deferred = self.staged.shards[path] = dcp_api.DeferredShardWriter(writer, partial(self._copy, path))
        with deferred.intercepting() as stand_in:
            result = real(state_dict, **{**options, "storage_writer": stand_in})
        if name := deferred.file_name():
            self._forecast(f"{path}/{name}", deferred.tensors(), Forecast(deferred.file_size))
        return result


def _may_be_a_copy(tensor: torch.Tensor) -> bool:
    """Whether it is large, in host memory, and all of its storage."""
    is_whole = tensor.is_cpu and tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
    return is_whole and tensor.nbytes >= WORTH_TAKING_OVER
