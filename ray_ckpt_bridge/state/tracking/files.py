"""The ranks' records in a checkpoint's folder. A tensor that rank 0 or a weights file already holds is stored once."""

from collections.abc import Callable, Collection, Iterator
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from ...core import layouts
from ...core.errors import ResumeError
from ...upstream import fsdp_api, serialization_api
from .. import devices
from . import paths, tensors
from .records import Entries, Record

Locations = dict[str, tuple[str, str]]  # a file and a name in it, by the key of the contents
Weights = dict[str, dict[str, torch.Tensor]]  # by file and name


def weights_in(folder: Path, staged: Weights) -> tuple[Locations, list[list[int]]]:
    """The locations of the tensors in a checkpoint's weight files, and their shapes."""

    def each_weight() -> Iterator[tuple[str, str, torch.Tensor]]:
        yield from ((path, name, tensor) for path in staged for name, tensor in staged[path].items())
        written = (path.relative_to(folder).as_posix() for path in folder.rglob("*.safetensors"))
        for path in filter(layouts.is_weights, written):
            with safe_open(folder / path, "pt") as file:
                yield from ((path, name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118

    places, shapes = {}, set()
    for path, name, tensor in each_weight():
        places[tensors.key(tensor)] = (path, name)
        shapes.add(tuple(tensor.shape))
    return places, [*map(list, shapes)]


def write(file: Path, record: Record, facts: dict[str, Any], places: Locations, elsewhere: Collection[str]) -> None:
    """Without the tensors whose keys are `elsewhere`. Only rank 0's `places` and `facts` are read back."""
    own = {key: tensors.with_own_storage(local) for key, local in record.tensors.items() if key not in elsewhere}
    file.parent.mkdir(parents=True, exist_ok=True)
    contents = {"entries": record.entries, "slices": record.slices, "tensors": own, "places": places}
    torch.save({**facts, **contents, "own": record.own, "devices": devices.order(), "is_compact": True}, file)


class SavedRecords:
    """The records as one rank reads them. A rank that the save did not have reads rank 0's."""

    def __init__(
        self, folder: Path, rank: int, size: int, file_of: Callable[[int], str] = layouts.loop_rank_file
    ) -> None:
        self.folder, self._file = folder, cache(partial(_load, folder, file_of))
        self.facts = self._file(0)
        self._rank, self._size = rank, size
        self._source = rank if rank < self.facts["world_size"] else 0
        self.entries: Entries = self._file(self._source)["entries"]
        self.place = devices.placing(partial(dict, self._file(self._source).get("devices", {})))
        self.own: dict[str, Any] = self._file(self._source).get("own", {})
        self.slices: dict[str, dict[str, Any]] = self.facts.get("slices", {})

    @staticmethod
    def exists(folder: Path, file_of: Callable[[int], str] = layouts.loop_rank_file) -> bool:
        return (folder / file_of(0)).is_file()

    def by_key(self, key: str) -> torch.Tensor:
        return self._by_key(self._source, key)

    def read(self, path: paths.Path, now: Any) -> torch.Tensor:
        entry, before = self.entries[path], self.facts["world_size"]
        if not entry.get("shard") or before == self._size:
            return self._tensor(self._source, path)
        if entry["shard"] != "rows" or fsdp_api.shard_kind(now) != "rows":
            raise ResumeError(
                f"{self.folder} holds {paths.text(path)} in shards for {before} workers, which cannot be split for "
                f"{self._size}. Run it with num_workers={before}."
            )
        return _rows(lambda rank: self._tensor(rank, path), before, self._rank, self._size)

    def read_slice(self, name: str, start: int, count: int) -> torch.Tensor:
        """Other ranks' files are opened only if this rank's own lacks some of the values."""
        pieces: dict[int, torch.Tensor] = {}  # replicas give the same ones
        for rank in (self._source, *range(self.facts["world_size"])):
            stored = self._file(rank)["slices"][name]
            values, first = self._by_key(rank, stored["key"]), max(start, stored["start"])
            piece = values[first - stored["start"] :][: max(0, start + count - first)]
            if len(piece) == count:
                return piece
            if len(piece):
                pieces[first] = piece
        return torch.cat([pieces[first] for first in sorted(pieces)])

    def _tensor(self, rank: int, path: paths.Path) -> torch.Tensor:
        return self._by_key(rank, self._file(rank)["entries"][path]["key"])

    def _by_key(self, rank: int, key: str) -> torch.Tensor:
        for file in (self._file(rank), self.facts):
            if key in file["tensors"]:
                return file["tensors"][key]
        name, inner = self.facts["places"][key]
        with safe_open(self.folder / name, "pt") as weights:
            return weights.get_tensor(inner)

    def differing_between_ranks(self) -> list[str]:
        """The names of the state that differed between the ranks that saved, other than shards."""
        first, others = self.facts["entries"], (self._file(rank) for rank in range(1, self.facts["world_size"]))
        replicas = {
            name
            for rank in range(1, self.facts["world_size"])
            for name in self._file(rank).get("own", {}).get("replicas", ())
        }
        return sorted(
            replicas
            | {
                paths.text(path[:2])
                for other in others
                for path, entry in other["entries"].items()
                if repr(entry) != repr(first.get(path)) and not any(map(entry.get, ("shard", "setting", "clock")))
            }
        )


def _load(folder: Path, file_of: Callable[[int], str], rank: int) -> Any:
    """Pickle writes `b""` as a call of `bytes`, which torch does not allow by itself."""
    if not (file := folder / file_of(rank)).is_file():
        raise ResumeError(f"{file} is missing. Copy the whole checkpoint to every node, or pass its s3:// URI.")
    needs_it = hasattr(torch.serialization, "safe_globals") and bytes not in torch.serialization.get_safe_globals()
    with torch.serialization.safe_globals([bytes]) if needs_it else nullcontext():
        return serialization_api.load_safely(file)


def _rows(piece: Callable[[int], torch.Tensor], before: int, rank: int, size: int) -> torch.Tensor:
    whole = torch.cat([piece(each) for each in range(before)])
    share = -(-len(whole) // size)
    return whole[rank * share : (rank + 1) * share]
