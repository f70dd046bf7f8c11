"""Which ranks share a disk, and the folders that this job writes and deletes on it."""

import errno
import os
import re
import shutil
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

from ...core import names
from ...core.errors import IncompleteCheckpointError, LocalDiskError, SupersededError
from ...core.log import logger
from ...core.units import human_size, some
from ...store.transfer.download import PARTIAL
from ...store.transfer.local_disk import disk_errors, disk_full, free_bytes, require_room
from ..group import Group
from .written_files import Stats, WrittenFiles, stats_of

PRIVATE, ASIDE = "_ray-ckpt", "_moved-aside"  # push_to_hub leaves out names that begin with an underscore
STEP_FOLDER = re.compile(r"(?:tmp-)?checkpoint-(\d+)")


class Signature(NamedTuple):
    size: int
    modified: int

    @classmethod
    def of(cls, path: Path) -> "Signature":
        status = path.stat()
        return cls(status.st_size, status.st_mtime_ns)


def files_below(folder: Path, skip: re.Pattern[str] | None = None) -> dict[str, Signature]:
    """Every file by its relative path, through symbolic links. `skip` matches top-level names to leave out."""

    def walk(at: Path, prefix: str, above: tuple[str, ...]) -> Iterator[tuple[str, Signature]]:
        if (real := os.path.realpath(at)) in above:
            raise IncompleteCheckpointError(f"The link {at} leads to a folder that holds it. Remove the link.")
        for child in at.iterdir():
            path = prefix + child.name
            if not prefix and skip and skip.fullmatch(child.name):
                continue
            if child.is_dir():
                yield from walk(child, f"{path}/", (*above, real))
            elif not child.is_file():
                raise IncompleteCheckpointError(f"{child} is a broken link, or not a regular file. Remove it.")
            elif not names.is_safe_path(path):
                raise IncompleteCheckpointError(f"{str(child)!r} has a name that cannot be stored. Rename it.")
            else:
                yield path, Signature.of(child)

    return dict(walk(folder, "", ())) if folder.is_dir() else {}


def find_leaders(group: Group, folder: Path) -> list[int]:
    """For each rank, the lowest rank that sees the same `folder`. Host names cannot tell: this probes."""
    token = folder / f"{PRIVATE}-probe-{group.agree('probe the disks', uuid.uuid4().hex)}"
    with group.together(), disk_errors(folder, 1 << 12, "write checkpoints"):
        folder.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError), open(token, "x") as file:
            file.write(str(group.rank))
        group.agree("write the probes")
        first: dict[str, int] = {}
        leaders = group.agree(
            "compare the disks",
            token.read_text(),
            lambda seen: [first.setdefault(writer, rank) for rank, writer in enumerate(seen)],
        )
        token.unlink(missing_ok=True)
    return leaders


class Disk:
    """The output folder as one rank sees it. Only the disk's leader, its lowest rank, changes anything in it."""

    def __init__(self, group: Group, output: Path, run: str, stage: int = 0, neighbours: int = 1) -> None:
        """All ranks call it. `run` tells this job's folders from others' across restarts."""
        self.output, self._group = output, group
        self.neighbours = neighbours  # the ranks on this node, which share its memory
        self.leaders = find_leaders(group, output)
        self.leads = self.leaders[group.rank] == group.rank
        self.ranks = ranks_beside(group.rank, self.leaders)
        self._token = group.agree("take the output folder", uuid.uuid4().hex)
        self._private = output / PRIVATE
        self.scratch = self._private / "scratch" / self._token
        self.snapshots = self.scratch.with_name(f"{self._token}-snapshots")  # their small files, for a moment
        self._leftovers: dict[Path, Stats] = {}
        self._fetched: int | None = None  # the step whose folder the last download made
        self._has_warned_of_copies = False
        self._written: dict[str, Stats] = {}  # by the latest save
        self._linked: set[str] = set()
        self.upload_folder = self.scratch / "upload"
        if self.leads:
            with group.together(), disk_errors(output, 1 << 12, "write checkpoints"):
                shutil.rmtree(self.scratch.parent, ignore_errors=True)
                self._written_files = WrittenFiles(self._private / "steps", run, stage)
                (self._private / "owner").write_text(self._token)

    def folder(self, step: int) -> Path:
        return self.output / f"checkpoint-{step}"

    def unfinished(self, step: int) -> Path:
        """Where this rank writes its staged files, before each moves to `upload_folder`."""
        return self.scratch / f"checkpoint-{step}-rank-{self._group.rank}"

    def _folders(self, step: int) -> list[Path]:
        """Some releases of the Trainer write a save under another name, and rename it on one node only."""
        return [path for path in (self.folder(step), self.output / f"tmp-checkpoint-{step}") if os.path.lexists(path)]

    def _step_folders(self) -> list[Path]:
        return [path for path in self.output.iterdir() if STEP_FOLDER.fullmatch(path.name)] if self.leads else []

    def check_owner(self) -> None:
        with suppress(FileNotFoundError):
            if self.leads and (self._private / "owner").read_text() != self._token:
                raise SupersededError(
                    f"A newer job has begun to write to {self.output}, so this one stops. Jobs that should run side "
                    "by side each need their own output_dir, and their own RunConfig(name=...)."
                )

    def note_leftovers(self) -> None:
        """Remember the files that are here already, to tell them from what a save writes among them."""
        self._leftovers = {folder: stats_of(folder) for folder in self._step_folders()}

    def newest_writes(self) -> Stats:
        """Changes for as long as a save is being written."""
        newest = max(self._step_folders(), key=os.path.getmtime, default=self.upload_folder)
        return stats_of(newest) | stats_of(self.scratch)

    @contextmanager
    def writing(self, step: int, size: Callable[[], int]) -> Iterator[Path]:
        """An empty folder, so that a save neither mixes with an older one nor rewrites its files.

        The leader empties it, so the ranks must meet within the block before any of them writes.
        """
        folder = self.folder(step)
        if self.leads:
            with disk_errors(self.output, 1 << 12, "write checkpoints"):
                self._remove(step)
                self._written_files.note(step)
                folder.mkdir()
        with self.naming_a_full_disk(step, size):
            yield folder

    @contextmanager
    def naming_a_full_disk(self, step: int, size: Callable[[], int]) -> Iterator[None]:
        folder = self.folder(step)
        try:
            yield
        except Exception as error:  # torch reports a full disk as a failed assertion
            free = free_bytes(self.output)
            no_space = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error)
            if not no_space and free > 1 << 20:
                raise
            room = free + sum(size for each in (folder, self.scratch) for size, _ in stats_of(each).values())
            full = disk_full(self.output, needed := size(), room, f"save step {step}")
            if needed <= room:  # other ranks' shards or other files took the rest
                full = LocalDiskError(
                    f"No room in {self.output} to save step {step}: more is needed than the {room} bytes "
                    f"({human_size(room)}) that were free. Free some space there, or use a larger disk."
                )
            self._group.fail(full)
            for each in (folder, self.scratch):  # or the next attempt could not even start
                shutil.rmtree(each, ignore_errors=True)
            raise full from error

    @contextmanager
    def filling(self, step: int) -> Iterator[list[Path]]:
        """Around the leader's download of a step. Gives the folders that may hold some of its blocks."""
        folder = self.folder(step)
        with disk_errors(self.output, 1 << 12, "restore a checkpoint"):
            copies = [*self._move_foreign_aside(step), *map(self.folder, self._written_files.steps[::-1][:4])]
            self._written_files.note(step)
        self._fetched = None if folder.exists() else step
        try:
            yield copies
        finally:
            self._written_files.note(step, {folder.name: stats_of(folder)})

    def discard(self, step: int) -> None:
        """Undo a download that met damage on some disk. What was here before may be the last good copy, and stays."""
        if self.leads and step in self._written_files.steps:
            shutil.rmtree(self.folder(step) / PARTIAL, ignore_errors=True)
            if self._fetched == step:
                self._remove(step)
                self.clear_scratch()

    def link_for_upload(self, step: int, *, is_whole: bool = True) -> dict[str, Signature]:
        """Hard-link a step's files into `upload_folder`, safe from rotation. The leader gets their list."""
        if not self.leads:
            return {}
        fresh: list[tuple[str, Path, Signature]] = []
        written, stale = {}, set()
        for folder in self._folders(step):
            stats, before = stats_of(folder), self._leftovers.get(folder, {})
            written[folder.name] = {path: stat for path, stat in stats.items() if before.get(path) != stat}
            stale |= (old := stats.keys() - written[folder.name].keys())
            fresh += [(path, folder / path, stat) for path, stat in files_below(folder).items() if path not in old]
        sources = {path: source for path, source, _ in sorted(fresh, key=lambda file: file[2].modified)}
        if left_out := sorted(stale - sources.keys()):
            logger.warning(f"Left out of step {step}, as they were there before training: {some(left_out)}.")
        with disk_errors(self.output, sum(stat.size for _, _, stat in fresh), f"link step {step}"):
            self._written, self._linked = written, {*sources}
            self._written_files.note(step, written if is_whole else None)
            shutil.rmtree(self.upload_folder, ignore_errors=True)
            for parent in {(self.upload_folder / path).parent for path in sources}:
                parent.mkdir(parents=True, exist_ok=True)
            self._copy(
                step, {path: source for path, source in sources.items() if not _link(source, self.upload_folder / path)}
            )
            return {path: Signature.of(self.upload_folder / path) for path in sources}

    def publish(self, step: int, places: Collection[str]) -> dict[str, Signature]:
        """Link into the step's folder the files and folders that a staged save has written in `upload_folder`.

        The leader gets their list, also if the step's folder has been removed meanwhile.
        """
        if not self.leads:
            return {}
        folder = self.folder(step)
        files: dict[str, Signature] = {}
        with disk_errors(self.output, 1 << 12, f"link step {step}"):
            for place in places:
                inside = files_below(self.upload_folder / place) if (self.upload_folder / place).is_dir() else [""]
                paths = [Path(place, path).as_posix() for path in inside]
                files |= {path: Signature.of(self.upload_folder / path) for path in paths if path not in self._linked}
        with suppress(FileNotFoundError):
            for path in sorted(files, key=lambda path: files[path].modified):  # an index comes after its shards
                if not _link(self.upload_folder / path, draft := self.scratch / uuid.uuid4().hex):
                    shutil.copyfile(self.upload_folder / path, draft)
                for parent in reversed(Path(path).parents[:-1]):
                    (folder / parent).mkdir(exist_ok=True)
                draft.replace(folder / path)
        stats = {path: stat for path, stat in stats_of(folder).items() if path in files}
        self._written_files.note(step, {**self._written, folder.name: self._written.get(folder.name, {}) | stats})
        return files

    def _copy(self, step: int, sources: dict[str, Path]) -> None:
        if size := sum(source.stat().st_size for source in sources.values()):
            require_room(self.output, size, f"copy step {step}, as hard links fail there")
            if not self._has_warned_of_copies:
                self._has_warned_of_copies = True
                logger.warning(
                    f"Hard links fail in {self.output}, so each save copies {human_size(size)} while training waits, "
                    "and needs that much more room. Put output_dir on a local disk."
                )
        for path, source in sources.items():
            shutil.copyfile(source, self.upload_folder / path)

    def clear_scratch(self) -> None:
        if self.leads:
            shutil.rmtree(self.scratch, ignore_errors=True)

    def prune(self, limit: int | None, keep: Collection[int | None]) -> None:
        """Delete the links, and this job's oldest folders beyond `limit`. Those of `keep` always stay."""
        if not self.leads:
            return
        # A step is forgotten only once its folder has stayed away, as a late writer may bring it back.
        for step in [step for step in self._written_files.steps if not self._folders(step)]:
            self._written_files.forget(step)
        steps = self._written_files.steps
        for step in [step for step in steps if step not in keep][: max(0, len(steps) - limit)] if limit else ():
            with suppress(OSError):
                self._remove(step)
        self.clear_scratch()

    def remove(self, step: int) -> None:
        """A folder that only a resume has needed, or a refused save, which the Trainer's own resume would find."""
        if self.leads:
            with suppress(OSError):
                self._remove(step)
            self.clear_scratch()

    def remove_part(self, step: int, part: str) -> None:
        """Of a step's folder, and the folder itself if nothing else is in it."""
        if self.leads:
            shutil.rmtree(self.folder(step) / part, ignore_errors=True)
            with suppress(OSError):
                self.folder(step).rmdir()

    def _remove(self, step: int) -> None:
        """At once, by a rename. `clear_scratch` frees the room."""
        self._move_foreign_aside(step)
        for folder in self._folders(step):
            self.scratch.mkdir(parents=True, exist_ok=True)
            folder.rename(self.scratch / uuid.uuid4().hex)

    def _move_foreign_aside(self, step: int) -> list[Path]:
        """Whatever this run did not write, or has changed since. Returns where it went."""
        places = []
        for folder in self._folders(step):
            if not (others := self._written_files.foreign_files(folder, step)):
                continue
            titles = (f"{folder.name}.{number}" if number else folder.name for number in count())
            place = next(
                self.output / ASIDE / name for name in titles if not os.path.lexists(self.output / ASIDE / name)
            )
            for path in others:
                (place / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).rename(place / path)
            what = "it" if others == [""] else f"{some(others, 3)} from it"
            logger.warning(
                f"{folder} holds what this run did not store. Moved {what} to {place} [{self._group.origin}]."
            )
            places.append(place)
        return places


def ranks_beside(rank: int, leaders: list[int]) -> list[int]:
    """All ranks on this rank's disk."""
    return [other for other, leader in enumerate(leaders) if leader == leaders[rank]]


def _link(source: Path, to: Path) -> bool:
    with suppress(OSError):
        os.link(source.resolve() if source.is_symlink() else source, to)
        return True
    return False
