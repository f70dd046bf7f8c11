"""torch's stored formats, read without running the code that their pickles name. It uses torch's internals."""

import dataclasses
import enum
import inspect
import io
import math
import os
import pickle
import re
import threading
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from .patching import patched

_RECORDS = [f"torch.distributed.checkpoint.{name}" for name in ("metadata", "filesystem", "storage")]
_replacing = threading.RLock()


class Opaque:
    """Stands in for whatever is not on the allow-list. It takes any contents, and gives none back."""

    def __init__(self, *args: Any, **options: Any) -> None:
        pass

    def __call__(self, *args: Any) -> "Opaque":
        return self

    __setstate__ = __setitem__ = append = extend = add = __init__


def _member(kind: Any, name: str) -> Any:
    """Some releases of Python 3.11 pickle a member of an enum as a call of `getattr`."""
    return kind[name] if isinstance(kind, enum.EnumMeta) else Opaque()


def _allowed(module: str, name: str) -> Any:
    """Containers, plain tensors and the records of `torch.distributed.checkpoint`. None for anything else."""
    if module in _RECORDS:
        found = vars(import_module(module)).get(name)
        is_record = isinstance(found, enum.EnumMeta) or dataclasses.is_dataclass(found)
        return found if is_record and found.__module__ == module else None
    if module == "torch" and isinstance(found := vars(torch).get(name), torch.dtype):
        return found
    match module.replace("__builtin__", "builtins"), name:
        case "builtins", "getattr":
            return _member
        case "collections", "OrderedDict":
            return OrderedDict
        case "pathlib" | "pathlib._local", "PosixPath":
            return PurePosixPath
        case "torch._tensor", "_rebuild_from_type_v2":  # without its class and its attributes
            return lambda rebuild, kind, args, attributes: rebuild(*args)
        case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
            return lambda tensor, *rest: tensor
        case (
            ("torch", "Size")
            | ("torch._utils", "_rebuild_tensor_v2" | "_rebuild_tensor_v3")
            | ("torch.serialization", "_get_layout")
            | ("torch.storage", "UntypedStorage")
        ):
            return getattr(import_module(module), name)
    return None


class _Strict(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (found := _allowed(module, name)) is None:
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return found


def loads(data: bytes) -> Any:
    """A pickle that `torch.distributed.checkpoint` wrote. One that names more is an `UnpicklingError`."""
    return _Strict(io.BytesIO(data)).load()


def load_tensors(file: str | os.PathLike[str], *kinds: type, on: str = "cpu") -> Any:
    """What `torch.save` wrote, with an `Opaque` for each object of a class that is neither plain nor among `kinds`."""
    extra = {(kind.__module__, kind.__name__): kind for kind in kinds}

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return extra.get((module, name)) or _allowed(module, name) or Opaque

    # torch.load would pass TorchScript and its own oldest format to readers that run code.
    path, modules = os.fspath(file), SimpleNamespace(Unpickler=Unpickler)
    if not zipfile.is_zipfile(path):
        raise pickle.UnpicklingError(f"{os.path.basename(path)} is no archive of torch.save")
    with torch.serialization._open_zipfile_reader(path) as archive:
        if on == "meta":  # reads no tensor
            return torch.serialization._load(archive, on, modules)
        mapped = torch.UntypedStorage.from_file(path, False, os.path.getsize(path))
        return torch.serialization._load(archive, on, modules, overall_storage=mapped)


@contextmanager
def _replacing_here(owner: Any, name: str, ours: Callable[..., Any]) -> Iterator[None]:
    """For this thread only. `ours` is given the original first."""
    with _replacing:  # or two threads could undo their patches in the wrong order
        real, thread = getattr(owner, name), threading.get_ident()

        def either(*args: Any, **options: Any) -> Any:
            return ours(real, *args, **options) if threading.get_ident() == thread else real(*args, **options)

        with patched(owner, **{name: either}):
            yield


def loading_tensors(*kinds: type) -> AbstractContextManager[None]:
    """Within it, a library's `torch.load` is `load_tensors`."""
    return _replacing_here(torch, "load", lambda real, file, *args, **options: load_tensors(file, *kinds))


@contextmanager
def loading_weights_only() -> Iterator[None]:
    """Within it, a library's `torch.load` has `weights_only=True`, and an index of shards is read by `loads`."""
    from torch.distributed.checkpoint import FileSystemReader

    def load(real: Any, *args: Any, **options: Any) -> Any:
        return real(*args, **{**options, "weights_only": True})

    def read_metadata(real: Any, reader: Any, *args: Any, **options: Any) -> Any:
        return _read_index(Path(reader.path, ".metadata"))

    with _replacing_here(torch, "load", load), _replacing_here(FileSystemReader, "read_metadata", read_metadata):
        yield


@contextmanager
def loading_onto(place: Callable[[str], str]) -> Iterator[None]:
    """Within it, `torch.load` puts a storage on `place(its saved device)`, also one that plain pickle has stored."""

    class Places(dict[Any, Any]):  # torch takes no function where a tensor subclass such as DTensor is stored
        def get(self, saved: Any, default: Any = None) -> str:
            return place(str(saved))

    def load(real: Any, file: Any, map_location: Any = None, *args: Any, **options: Any) -> Any:
        return real(file, Places() if map_location is None else map_location, *args, **options)

    with _replacing_here(torch, "load", load):
        yield


@contextmanager
def raising_the_cause() -> Iterator[None]:
    """torch wraps all ranks' errors in one that is no `Exception`, and warns of every call in a lone process."""
    from torch.distributed.checkpoint import CheckpointException

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from error


def why_refused(error: pickle.UnpicklingError) -> str:
    """Without torch's advice to turn `weights_only` off."""
    if named := re.search(r"GLOBAL (\S+)", str(error)):
        return f"it names {named[1]}"
    return str(error).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0]


def _read_index(file: Path) -> Any:
    from torch.distributed.checkpoint import Metadata

    if not isinstance(index := loads(file.read_bytes()), Metadata):
        raise pickle.UnpicklingError("it is no index of shards")
    return index


def read_sharded(folder: Path, prefix: str) -> dict[str, Any]:
    """The items of a `torch.distributed.checkpoint` folder whose names begin so, in this one process.

    Each that is no tensor stays unread, and is an `Opaque`.
    """
    from torch.distributed.checkpoint import DefaultLoadPlanner, FileSystemReader
    from torch.distributed.checkpoint.state_dict_loader import _load_state_dict

    items = _read_index(folder / ".metadata").state_dict_metadata
    names = [name for name in items if name.startswith(prefix)]
    tensors = {
        name: torch.empty(items[name].size, dtype=items[name].properties.dtype, device="cpu")
        for name in names
        if hasattr(items[name], "chunks")
    }
    with loading_weights_only(), raising_the_cause():
        planner = DefaultLoadPlanner(flatten_state_dict=False)
        _load_state_dict(tensors, FileSystemReader(folder), planner=planner, no_dist=True)
    return {name.removeprefix(prefix): tensors.get(name, Opaque()) for name in names}


class Piece(NamedTuple):
    """One stored item of a `torch.distributed.checkpoint` folder."""

    name: str
    file: str
    offset: int
    length: int
    is_whole: bool  # or empty; either way, every rank may read it
    rows: range | None = None  # which of a tensor's rows, if it holds them whole
    of: int = 0


def stored_pieces(index: Path) -> list[Piece]:
    """From a `.metadata` file."""
    metadata = _read_index(index)
    shapes = {
        (name, tuple(chunk.offsets)): (chunk.sizes, tensor.size)
        for name, tensor in metadata.state_dict_metadata.items()
        for chunk in getattr(tensor, "chunks", ())
        if math.prod(chunk.sizes) and chunk.sizes != tensor.size
    }
    pieces = []
    for key, place in metadata.storage_data.items():
        piece = Piece(key.fqn, place.relative_path, place.offset, place.length, True)
        if shape := shapes.get((key.fqn, tuple(key.offset or ()))):
            rows = range(key.offset[0], key.offset[0] + shape[0][0]) if shape[0][1:] == shape[1][1:] else None
            piece = piece._replace(is_whole=False, rows=rows, of=shape[1][0])
        pieces.append(piece)
    return pieces


def load_safely(file: Path) -> Any:
    """With `weights_only`, and with tensors read only when they are used, as far as this torch can."""
    is_able = "mmap" in inspect.signature(torch.load).parameters
    return torch.load(file, map_location="cpu", **({"weights_only": True, "mmap": True} if is_able else {}))
