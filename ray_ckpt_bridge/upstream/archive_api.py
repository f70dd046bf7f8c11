"""The internals of `torch.save`: its archive, taken now and written later."""

import io
import pickle
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from packaging.version import Version


@cache
def can_save_later() -> bool:
    """Whether `records_of` and `write_records` give what `torch.save` does, on a torch from those that tests run."""
    if not (2, 11) <= Version(torch.__version__).release < (3,):
        return False
    sample, first, later = (
        {"a": (weight := torch.arange(4.0, device="cpu")), "b": weight[1:]},
        io.BytesIO(),
        io.BytesIO(),
    )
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
                if (identity := identify(self, each)) and (name := f"data/{identity[2]}") not in storages:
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
