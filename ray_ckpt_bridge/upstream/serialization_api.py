"""The internals of `torch.save` and `torch.load`: reading without running stored code, and writing later."""

import dataclasses
import enum
import inspect
import io
import os
import pickle
import re
import tempfile
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache
from importlib import import_module
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from typing import Any

import torch
from packaging.version import Version

from .patching import patched_in_this_thread

_RECORDS = [f"torch.distributed.checkpoint.{name}" for name in ("metadata", "filesystem", "storage")]
_NO_STORAGES = {bool, int, float, str, tuple, dict, OrderedDict, type}  # most of what a pickler asks about


class Opaque:
    """Replaces any object that is not on the allow-list. It accepts any contents, and discards them."""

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
    """Read a pickle that `torch.distributed.checkpoint` wrote. Any other class in it is an `UnpicklingError`."""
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


def loading_tensors(*kinds: type) -> AbstractContextManager[None]:
    """Within it, a library's `torch.load` is `load_tensors`."""
    return patched_in_this_thread(torch, "load", lambda real, file, *args, **options: load_tensors(file, *kinds))


@contextmanager
def loading_onto(place: Callable[[str], str]) -> Iterator[None]:
    """Within it, `torch.load` puts a storage on `place(its saved device)`, also one that plain pickle has stored."""

    class MapLocation(dict[Any, Any]):  # torch takes no function where a tensor subclass such as DTensor is stored
        def get(self, saved: Any, default: Any = None) -> str:
            return place(str(saved))

    def load(real: Any, file: Any, map_location: Any = None, *args: Any, **options: Any) -> Any:
        return real(file, MapLocation() if map_location is None else map_location, *args, **options)

    with patched_in_this_thread(torch, "load", load):
        yield


def why_refused(error: pickle.UnpicklingError) -> str:
    """The cause, without torch's advice to turn `weights_only` off."""
    if named := re.search(r"GLOBAL (\S+)", str(error)):
        return f"it names {named[1]}"
    return str(error).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0]


def load_safely(file: Path) -> Any:
    """With `weights_only`, and with tensors read only when they are used, as far as this torch can."""
    is_able = "mmap" in inspect.signature(torch.load).parameters
    return torch.load(file, map_location="cpu", **({"weights_only": True, "mmap": True} if is_able else {}))


# Staged saves: the archive of `torch.save`, collected now and written later.


@cache
def can_save_later() -> bool:
    """Whether `records_of` and `write_records` give the same bytes as `torch.save`, on a tested release of torch."""
    if not (2, 11) <= Version(torch.__version__).release < (3,):
        return False
    weight = torch.arange(4.0, device="cpu")
    sample, first, later = {"a": weight, "b": weight[1:]}, io.BytesIO(), io.BytesIO()
    with suppress(Exception):
        torch.save(sample, first)
        write_records(*records_of(sample), later)
        return first.getvalue() == later.getvalue()
    return False


def records_of(value: Any) -> tuple[list[tuple[Any, ...]], dict[str, torch.Tensor]]:
    """What `torch.save` would put in its archive, without reading a tensor; and the live bytes of each storage."""
    records: list[tuple[Any, ...]] = []
    storages: dict[str, torch.Tensor] = {}

    class Pickler(pickle.Pickler):
        def __init_subclass__(cls) -> None:
            identify: Any = cls.persistent_id

            def persistent_id(self: Any, each: Any) -> Any:
                identity = None if type(each) in _NO_STORAGES else identify(self, each)
                if identity and (name := f"data/{identity[2]}") not in storages:
                    storage = getattr(each, "_untyped_storage", each)
                    storages[name] = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
                return identity

            cls.persistent_id = persistent_id  # type: ignore[method-assign]

        def dump(self, each: Any) -> None:
            super().dump(each)
            later.enter_context(torch.serialization.skip_data())  # no sooner: an object may call torch.save itself

    archive = SimpleNamespace(
        write_record=lambda *record: records.append(record),
        write_record_metadata=lambda name, size: records.append((name, None, size)),
    )
    with ExitStack() as later:
        later.callback(storages.clear)  # the class above refers to them, and only the cycle collector frees a class
        protocol = torch.serialization.DEFAULT_PROTOCOL
        torch.serialization._save(value, archive, SimpleNamespace(Pickler=Pickler), protocol, False)
        return records, dict(storages)


def write_records(records: list[tuple[Any, ...]], storages: dict[str, torch.Tensor], to: Any) -> None:
    with torch.serialization._open_zipfile_writer(str(to) if isinstance(to, Path) else to) as archive:
        for name, data, size in records:
            archive.write_record(name, storages[name].untyped_storage() if data is None else data, size)


def size_of_records(records: list[tuple[Any, ...]], name: str) -> int:
    """Of the file that `write_records` will write under this name. It writes one with holes for the tensors."""
    with tempfile.TemporaryDirectory() as folder:
        with torch.serialization._open_zipfile_writer(file := os.path.join(folder, name)) as archive:
            for record, data, size in records:
                archive.write_record_metadata(record, size) if data is None else archive.write_record(
                    record, data, size
                )
        return os.path.getsize(file)


def size_of_tensor(tensor: torch.Tensor) -> int:
    """Of what `torch.save` writes for it to a stream."""
    sizes: list[int] = []
    stream = SimpleNamespace(write=lambda data: sizes.append(len(data)), seek=lambda by, _: sizes.append(by), flush=int)
    with torch.serialization.skip_data():
        torch.serialization.save(tensor, stream)
    return sum(sizes)
