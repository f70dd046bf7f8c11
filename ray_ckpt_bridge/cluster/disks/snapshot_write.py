"""The write of a snapshot, in the background: the staged files go to memory, and nothing passes through the store."""

import base64
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from ...core import plan
from ...state.staging.stager import Staged
from ..group import Group
from ..held.memory_files import MemoryFolder
from .disk import Disk, files_below


def write_in_memory(staged: Staged, written: Path, own: MemoryFolder) -> dict[str, str]:
    """`written` has the files that were not staged. Returns the places of this rank's shards."""
    for path, write in staged.files.items():
        if not (written / path).exists():  # or else something wrote it after it was staged
            write(own.add(path))
    for path, late in staged.shards.items():
        if name := late.file_name():
            own.add(f"{path}/{name}")
    return {path: base64.b64encode(late.write(own.path / path)).decode() for path, late in staged.shards.items()}


def choose_files(
    group: Group,
    disk: Disk,
    staged: Staged,
    places: dict[str, str],
    written: Path,
    own: Path,
    require: Callable[[Collection[str]], None],
) -> list[str]:
    """All ranks call it. Each gets the paths below `own` that it keeps, chosen as a checkpoint's uploaders are."""
    for path in _sizes(written) if disk.leads else ():
        (own / path).parent.mkdir(parents=True, exist_ok=True)
        (own / path).unlink(missing_ok=True)
        (own / path).symlink_to(written / path)

    def assign(answers: list[Any]) -> list[list[str]]:
        for path, late in staged.shards.items():
            late.finish([base64.b64decode(places[path]) for _, places in answers])
        listings = [_sizes(own), *(sizes for sizes, _ in answers[1:])]
        sizes: dict[int, dict[str, int]] = {leader: {} for leader in disk.leaders}
        writers: dict[tuple[int, str], int] = {}
        for rank, leader in reversed([*enumerate(disk.leaders)]):
            sizes[leader] |= listings[rank]
            writers |= {(leader, path): rank for path in listings[rank]}
        shares: list[list[str]] = [[] for _ in listings]
        for path, rank in (chosen := plan.assign(sizes, disk.leaders)).items():
            shares[writers[disk.leaders[rank], path]].append(path)
        require(chosen.keys())
        return shares

    return group.scatter("plan a snapshot", [_sizes(own), places], assign)


def _sizes(folder: Path) -> dict[str, int]:
    return {path: each.size for path, each in files_below(folder).items()}
