"""What one rank has been given in a pass. Its file is a line of JSON, and then the digests."""

import json
from array import array
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy
import pyarrow as pa

from . import digests
from .digests import DIGEST

_HEADER = ("number", "is_open", "is_ordered", "is_split", "column", "batches", "obstacle")


@dataclass
class Pass:
    number: int = 0  # of this pass if it is open, and else of the next
    is_open: bool = False
    is_ordered: bool = False  # whether reading it again should give the same batches
    is_split: bool = True
    column: str | None = None  # the only one that is digested
    batches: int = 0
    obstacle: str | None = None  # why there are no digests
    rows: "array[int]" = field(default_factory=lambda: array("Q"))
    sizes: "array[int]" = field(default_factory=lambda: array("I"))  # of the batches since the resume

    def add(self, batch: numpy.ndarray | None) -> None:
        self.batches += 1
        self.sizes.append(0 if batch is None else len(batch))
        if self.obstacle:
            del self.rows[:]
        elif batch is not None:
            self.rows.frombytes(batch.tobytes())

    def save(self, folder: Path, rank: int, size: int, untrained: int) -> None:
        untrained = min(untrained, len(self.sizes))
        header = {name: getattr(self, name) for name in _HEADER} | {"size": size, "batches": self.batches - untrained}
        if not (self.is_open or untrained):
            header |= {"batches": 0, "obstacle": None}
        elif not self.is_open:
            header |= {"is_open": True, "number": self.number - 1}
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / f"{rank}.digests", "wb") as file:
            file.write(json.dumps(header).encode() + b"\n")
            if header["is_open"] and not header["obstacle"]:
                file.write(memoryview(self.rows)[: len(self.rows) - sum(self.sizes[len(self.sizes) - untrained :])])


def load(folder: Path, rank: int, size: int) -> Pass | None:
    """This rank's share of what the ranks saved, however many they were. None unless they were all in one pass."""
    if earlier := sorted(folder.glob("*.arrow")):
        return _of_ids(earlier, rank, size)
    files = sorted(folder.glob("*.digests"), key=lambda file: int(file.stem))
    headers = [*map(_header, files)]
    if len({(each["number"], each["is_open"]) for each in headers}) != 1 or headers[0]["size"] != len(files):
        return None
    saved = Pass(**{name: headers[rank % len(files)][name] for name in _HEADER})
    saved.obstacle = next((each["obstacle"] for each in headers if each["obstacle"]), None)
    saved.is_ordered = len(files) == size and all(each["is_ordered"] for each in headers)
    if saved.is_split and len(files) != size:
        saved.batches = sum(each["batches"] for each in headers) // size
        share = digests.concatenated(_digests(file)[rank::size].copy() for file in files)
    else:
        share = _digests(files[rank % len(files)])
    saved.rows.frombytes(share.tobytes())
    return saved


def is_in(folder: Path) -> bool:
    return any(folder.glob("*.digests"))


def is_ordered(folder: Path) -> bool:
    return not any(folder.glob("*.arrow")) and all(_header(file)["is_ordered"] for file in folder.glob("*.digests"))


def _header(path: Path) -> dict[str, Any]:
    with open(path, "rb") as file:
        return json.loads(file.readline())


def _digests(path: Path) -> numpy.ndarray:
    with open(path, "rb") as file:
        file.readline()
        return numpy.frombuffer(file.read(), DIGEST)


def _of_ids(files: list[Path], rank: int, size: int) -> Pass:
    """Earlier releases stored the column of IDs itself, as `<pass>-<rank>.arrow`."""
    tables = [pa.ipc.open_file(pa.memory_map(str(file))).read_all() for file in files]
    saved = Pass(int(files[0].stem.partition("-")[0]), any(map(len, tables)), column=tables[0].column_names[0])
    saved.rows.frombytes(digests.concatenated(map(digests.of_table, tables[rank::size])).tobytes())
    return saved
