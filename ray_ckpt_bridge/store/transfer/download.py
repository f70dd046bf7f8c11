"""Ranged downloads, verified by the block and written in place.

Files are written in a hidden folder inside the destination, and renamed into place once all of them are whole. A block
that is already on this disk, in the destination or in an older checkpoint, is copied instead of downloaded.
"""

import os
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from ...core import layouts
from ...core.errors import LocalDiskError
from ...core.manifest import FileEntry
from ...core.units import some
from .blocks import Block, LocalFolder, holds, largest_first
from .fill import Fill, Spans
from .local_disk import disk_errors, locked, require_room
from .remote import Progress, Remote, in_parallel, no_progress

PARTIAL = ".ray-ckpt-partial"
Mover = Callable[[Fill, Remote, Progress], int]  # runs a `Fill`, perhaps in another process


def in_this_process(fill: Fill, source: Remote, progress: Progress) -> int:
    return fill(source, progress, threading.Event())


def intact(entries: Sequence[FileEntry], folder: Path, progress: Progress = no_progress) -> list[str]:
    """The paths of those files that `folder` holds, bit for bit."""
    differing = {entry.path for entry in _differing(entries, {}, folder, lambda size: progress(0))}
    return [entry.path for entry in entries if entry.path not in differing]


def download(
    source: Remote,
    entries: Sequence[FileEntry],
    to: Path,
    *,
    overwrite: bool,
    keep: Iterable[str] = (),
    hints: Sequence[Path] = (),
    spans: Spans | None = None,
    progress: Progress = no_progress,
    mover: Mover = in_this_process,
) -> int:
    """Make `to` hold these files, and return how many bytes had to be fetched.

    Files in `to` that differ, and other files that a loader would read instead of these, are replaced or deleted under
    `overwrite`, and are an error otherwise. `keep` names files to leave alone, and `hints` folders with likely copies.
    A file with `spans` is zero outside them, even within a fetched block, so that no tensor is ever half there.
    """
    total, spans = sum(entry.size for entry in entries), _partial(entries, spans or {})
    with disk_errors(to, total, "restore a checkpoint"), locked(to):
        for entry in entries:
            if not (to / entry.path).parent.resolve().is_relative_to(to.resolve()):
                raise LocalDiskError(f"{to / entry.path} leads out of {to} through a link. Use another folder.")
        stale = _differing(entries, spans, to, progress)
        known = {entry.path for entry in entries}.union(keep)
        strays = [path for path in _loadable_files(to) if path not in known]
        in_the_way = strays + [entry.path for entry in stale if os.path.lexists(to / entry.path)]
        if in_the_way and not overwrite:
            raise LocalDiskError(
                f"{to} already holds other files: {some(in_the_way)}. Choose an empty folder, or allow "
                "replacing them (--force, or overwrite=True)."
            )

        begun = _allocate(stale, spans, to / PARTIAL)
        caches = {e.path: [folder for folder in (to, *hints) if has_size(folder / e.path, e.size)] for e in stale}
        fetched = mover(Fill(to / PARTIAL, [*wanted_blocks(stale, spans)], spans, begun, caches), source, progress)
        for path in strays:
            (to / path).unlink()
        for entry in stale:
            if (to / entry.path).is_dir() and not (to / entry.path).is_symlink():  # as Lightning's shards are
                shutil.rmtree(to / entry.path)
            (to / entry.path).parent.mkdir(parents=True, exist_ok=True)
            os.replace(to / PARTIAL / entry.path, to / entry.path)
        shutil.rmtree(to / PARTIAL, ignore_errors=True)
    return fetched


def _loadable_files(folder: Path) -> list[str]:
    """Files that a loader would read. Subfolders count only if the Trainer writes folders of that name."""
    found = [path.name for path in folder.iterdir() if path.is_file()]
    for child in folder.iterdir():
        if child.is_dir() and not child.is_symlink() and layouts.is_training_state(f"{child.name}/x"):
            found += [f"{child.name}/{path.name}" for path in child.iterdir() if path.is_file()]
    return sorted(filter(layouts.is_loaded, found))


def _partial(entries: Iterable[FileEntry], spans: Spans) -> Spans:
    """The spans of those files that are not wanted whole, with adjacent spans merged."""
    partial: Spans = {}
    for entry in (entry for entry in entries if entry.path in spans):
        joined: list[range] = []
        for span in sorted(spans[entry.path], key=lambda span: span.start):
            start = joined.pop().start if joined and joined[-1].stop == span.start else span.start
            joined.append(range(start, span.stop))
        if joined != [range(entry.size)]:
            partial[entry.path] = joined
    return partial


def wanted_blocks(entries: Iterable[FileEntry], spans: Spans) -> Iterator[Block]:
    for block in largest_first(entries):
        wanted = spans.get(block.entry.path, [range(block.entry.size)])
        if any(span.start < block.offset + block.length and block.offset < span.stop for span in wanted):
            yield block


def _differing(entries: Sequence[FileEntry], spans: Spans, folder: Path, progress: Progress) -> list[FileEntry]:
    """The files that `folder` does not already hold, bit for bit."""
    differing = {entry.path for entry in entries if not has_size(folder / entry.path, entry.size)}

    def compare(block: Block) -> None:
        path = block.entry.path
        if path not in differing and not holds(LocalFolder(folder), block):
            differing.add(path)
        progress(0)

    present = [entry for entry in entries if entry.path not in differing]
    in_parallel(compare, wanted_blocks(present, spans), LocalFolder.connections, threading.Event())
    progress(sum(entry.size for entry in entries if entry.path not in differing))
    return [entry for entry in entries if entry.path in differing]


def _allocate(entries: Sequence[FileEntry], spans: Spans, partial: Path) -> set[str]:
    """Create a sparse file for each entry. Returns the paths that an interrupted download had already begun."""
    begun = {entry.path for entry in entries if has_size(partial / entry.path, entry.size)} - spans.keys()
    for path in list(partial.rglob("*")):  # files from a download of another checkpoint only take up room
        if not path.is_dir() and path.relative_to(partial).as_posix() not in begun:
            path.unlink()
    held = sum(min(e.size, (partial / e.path).stat().st_blocks * 512) for e in entries if e.path in begun)
    needed = sum(sum(map(len, spans[e.path])) if e.path in spans else e.size for e in entries)
    require_room(partial.parent, needed - held, "restore a checkpoint")
    for entry in entries:
        if entry.path not in begun:
            (partial / entry.path).parent.mkdir(parents=True, exist_ok=True)
            with open(partial / entry.path, "wb") as file:
                file.truncate(entry.size)
    return begun


def has_size(path: Path, size: int) -> bool:
    return path.is_file() and path.stat().st_size == size
