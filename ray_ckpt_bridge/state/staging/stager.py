"""Stand in for the three libraries' writers: copy the tensors now, and leave the real writer to be called later."""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from ...core.plan import lasting_name
from ...upstream import dcp_api, serialization_api
from ...upstream.patching import patched
from .buffers import Buffer, NoRoom, can_hold

# These modules bound safetensors' writer when they were imported.
_ALIASES = ("transformers.modeling_utils", "peft.peft_model")


@dataclass
class Staged:
    """One rank's part of one save, by paths within its folder."""

    files: dict[str, Callable[[Path], None]] = field(default_factory=dict)  # each writes its file to a given place
    shards: dict[str, dcp_api.DeferredShardWriter] = field(default_factory=dict)
    weights: dict[str, dict[str, torch.Tensor]] = field(default_factory=dict)  # of the safetensors among the files
    copies: dict[str, dict[int, torch.Tensor]] = field(default_factory=dict)  # of host memory, by its address

    def __bool__(self) -> bool:
        return bool(self.files or self.shards)


class Stager:
    def __init__(self, explain: Callable[[str], None]) -> None:
        """`explain` is told why a file is written at once."""
        self._explain = explain
        self._buffers: dict[str, Buffer] = {}
        self.staged = Staged()

    @contextmanager
    def intercepting(self, folder: Path, defers: Callable[[str], bool]) -> Iterator[None]:
        """The writes of the save before must have ended. Other threads, and other paths, are left alone."""
        import torch.distributed.checkpoint as dcp

        thread = threading.get_ident()

        def within(place: Any, inside: str = "") -> str | None:
            if threading.get_ident() != thread or not isinstance(place, str | os.PathLike):
                return None
            path = Path(os.path.relpath(os.path.realpath(place), os.path.realpath(folder)))
            return path.as_posix() if os.pardir not in path.parts and defers((path / inside).as_posix()) else None

        writers: list[Any] = [(torch, "save", self._save), (dcp, "save", self._save_shards)]
        writers += [(safetensors.torch, "save_file", self._save_file)]
        writers += [(sys.modules.get(name), "safe_save_file", self._save_file) for name in _ALIASES]
        with ExitStack() as patches:
            for module, name, ours in writers:
                if real := getattr(module, name, None):
                    patches.enter_context(patched(module, **{name: partial(ours, real, within)}))
            yield

    def copy_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """Of a tensor in host memory, if this save has staged it as it is."""
        size = tensor.numel() * tensor.element_size()
        for copies in self.staged.copies.values() if size and tensor.is_contiguous() else ():
            if (copy := copies.get(tensor.data_ptr())) is not None and copy.nbytes >= size:
                return copy.view(-1).view(torch.uint8)[:size].view(tensor.dtype)
        return None

    def take(self) -> Staged:
        staged, self.staged = self.staged, Staged()
        if used := {*map(lasting_name, [*staged.files, *staged.shards])}:
            self._buffers = {name: buffer for name, buffer in self._buffers.items() if name in used}
        return staged

    def close(self) -> None:
        self._buffers, self.staged = {}, Staged()

    def _copy(self, path: str, tensors: Sequence[Any]) -> list[torch.Tensor] | None:
        name = lasting_name(path)
        if not all(map(can_hold, tensors)):
            self._explain("some tensors are of a kind that cannot be copied to memory")
            return None
        size = Buffer.size_for(tensors)
        if name not in self._buffers or self._buffers[name].size < size:
            self._buffers.pop(name, None)
            try:
                self._buffers[name] = Buffer(size, gpu=next((each.device for each in tensors if each.is_cuda), None))
            except (NoRoom, OSError) as lack:
                self._explain(str(lack))
                return None
        copies = self._buffers[name].copy(tensors)
        pairs = zip(tensors, copies, strict=True)
        self.staged.copies[path] = {
            each.data_ptr(): copy for each, copy in pairs if each.is_cpu and each.is_contiguous()
        }
        return copies

    def _forget(self, path: str | None) -> None:
        """A file may be written twice in one save, and the second write counts."""
        self.staged.files.pop(str(path), None)
        self.staged.weights.pop(str(path), None)
        self.staged.copies.pop(str(path), None)

    def _save(self, real: Any, within: Any, obj: Any, f: Any, *args: Any, **options: Any) -> None:
        self._forget(path := within(f))
        if path and (args or options not in ({}, {"_use_new_zipfile_serialization": True})):
            self._explain("torch.save is asked for another format than its usual one")
        elif path:
            records, storages = serialization_api.records_of(obj)
            if (copies := self._copy(path, [*storages.values()])) is not None:
                self.staged.files[path] = partial(
                    serialization_api.write_records, records, dict(zip(storages, copies, strict=True))
                )
                return
        real(obj, f, *args, **options)

    def _save_file(self, real: Any, within: Any, tensors: Any, filename: Any, metadata: Any = None) -> None:
        self._forget(path := within(filename))
        # An empty one is ZeRO-3's placeholder, which the Trainer deletes next.
        if not (path and tensors and (copies := self._copy(path, [*tensors.values()]))):
            return real(tensors, filename, metadata=metadata)
        weights = self.staged.weights[path] = dict(zip(tensors, copies, strict=True))
        self.staged.files[path] = partial(real, weights, metadata=metadata and dict(metadata))

    def _save_shards(self, real: Any, within: Any, state_dict: Any, **options: Any) -> Any:
        """The ranks plan together now, as ever. Each writes later, and rank 0 then writes the index."""
        writer = dcp_api.plain_shard_writer(options)
        if not (writer and (path := within(writer.path, ".metadata"))):
            return real(state_dict, **options)
        late = self.staged.shards[path] = dcp_api.DeferredShardWriter(writer, partial(self._copy, path))
        with late.standing_in() as stand_in:
            return real(state_dict, **{**options, "storage_writer": stand_in})
