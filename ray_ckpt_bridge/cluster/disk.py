"""Which ranks share a disk, and this job's housekeeping in its output folder."""

import errno
import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ..core import names
from ..core.errors import IncompleteCheckpointError, SupersededError
from ..core.log import logger
from ..core.units import some
from ..store.transfer.local_disk import disk_errors, disk_full, free_bytes
from .group import Group

PRIVATE = ".ray-ckpt"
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
        group.agree("mark the disks")
        first: dict[str, int] = {}
        leaders = group.agree(
            "compare the disks",
            token.read_text(),
            lambda marks: [first.setdefault(mark, rank) for rank, mark in enumerate(marks)],
        )
        token.unlink(missing_ok=True)
    return leaders


class Disk:
    """The output folder as one rank sees it. Only the leader of each disk changes anything in it."""

    def __init__(self, group: Group, output: Path, purpose: str) -> None:
        """All ranks call it. `purpose` tells this job's folders from others' across restarts."""
        self.output = output
        self.leaders = find_leaders(group, output)
        self.leads = self.leaders[group.rank] == group.rank
        self.ranks = [rank for rank, leader in enumerate(self.leaders) if leader == self.leaders[group.rank]]
        self._token = group.agree("take the output folder", uuid.uuid4().hex)
        self._private = output / PRIVATE
        self._scratch = self._private / "scratch" / self._token
        self._ledger = self._private / f"steps-{hashlib.sha256(purpose.encode()).hexdigest()[:16]}.json"
        self._steps: list[int] = []  # whose folders this job made, oldest first
        self._leftovers: dict[Path, Signature] = {}
        self.pins = self._scratch / "pins"
        if self.leads:
            with group.together(), disk_errors(output, 1 << 12, "write checkpoints"):
                self._private.mkdir(exist_ok=True)
                (self._private / "owner").write_text(self._token)
                shutil.rmtree(self._scratch.parent, ignore_errors=True)
                self._scratch.mkdir(parents=True)
                with suppress(FileNotFoundError, ValueError):
                    self._steps = json.loads(self._ledger.read_text())

    def folder(self, step: int) -> Path:
        return self.output / f"checkpoint-{step}"

    def _folders(self, step: int) -> list[Path]:
        """Some releases of the Trainer stage a save under another name, and rename it on one node only."""
        return [path for path in (self.folder(step), self.output / f"tmp-checkpoint-{step}") if os.path.lexists(path)]

    def check_owner(self) -> None:
        with suppress(FileNotFoundError):
            if self.leads and (self._private / "owner").read_text() != self._token:
                raise SupersededError(
                    f"A newer job has begun to write to {self.output}, so this one stops. Jobs that should run side "
                    "by side each need their own output_dir, and their own RunConfig(name=...)."
                )

    def note_leftovers(self) -> None:
        """Remember the files that are here already, to tell them from what a save writes among them."""
        for folder in self.output.iterdir() if self.leads else ():
            if STEP_FOLDER.fullmatch(folder.name):
                with suppress(IncompleteCheckpointError, OSError):
                    self._leftovers.update({folder / path: mark for path, mark in files_below(folder).items()})

    def adopt(self, step: int) -> None:
        """Count a step's folder among those that `prune` may remove."""
        if self.leads:
            self._steps = [*(other for other in self._steps if other != step), step]
            with disk_errors(self.output, 1 << 12, "write checkpoints"):
                self._scratch.mkdir(parents=True, exist_ok=True)
                self._ledger.write_text(json.dumps(self._steps))

    def copies(self) -> list[Path]:
        """Folders that may hold files which a restore would otherwise download."""
        return [folder for step in self._steps[::-1][:4] for folder in self._folders(step)]

    def clear(self, step: int) -> None:
        """Move a step's folder out of the way, so that a save neither mixes with it nor rewrites its files."""
        for folder in self._folders(step) if self.leads else ():
            self._scratch.mkdir(parents=True, exist_ok=True)
            folder.rename(self._scratch / uuid.uuid4().hex)

    def make_fresh(self, step: int) -> None:
        if self.leads:
            self.clear(step)
            self.adopt(step)
            self.folder(step).mkdir()

    @contextmanager
    def explaining_if_full(self, step: int, size: Callable[[], int]) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # torch reports a full disk as a failed assertion
            free = free_bytes(self.output)
            no_space = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error)
            if not no_space and free > 1 << 20:
                raise
            written = sum(mark.size for mark in files_below(self.folder(step)).values())
            raise disk_full(
                self.output, max(size(), written + free + 1), free + written, f"save step {step}"
            ) from error

    def pin(self, step: int) -> dict[str, Signature]:
        """Hard-link a step's files into `pins`, safe from rotation. The leader gets their list."""
        if not self.leads:
            return {}
        self.adopt(step)
        found = {
            (folder, path): signature
            for folder in self._folders(step)
            for path, signature in files_below(folder).items()
        }
        fresh = [key for key in found if self._leftovers.get(key[0] / key[1]) != found[key]]
        sources = {path: folder / path for folder, path in sorted(fresh, key=lambda key: found[key].modified)}
        with disk_errors(self.output, sum(found[key].size for key in fresh), f"pin step {step}"):
            shutil.rmtree(self.pins, ignore_errors=True)
            for parent in {(self.pins / path).parent for path in sources}:
                parent.mkdir(parents=True, exist_ok=True)
            for path, source in sources.items():
                try:
                    os.link(source.resolve() if source.is_symlink() else source, self.pins / path)
                except OSError:
                    shutil.copyfile(source, self.pins / path)
            pinned = {path: Signature.of(self.pins / path) for path in sources}
        if leftovers := sorted({path for _, path in found} - sources.keys()):
            logger.warning(f"Left out of step {step}, as they were there before training: {some(leftovers)}.")
        return pinned

    def unpin(self) -> None:
        if self.leads:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def prune(self, limit: int | None, keep: Collection[int | None]) -> None:
        """Drop the pins, and this job's oldest folders beyond `limit`. Those of `keep` always stay."""
        if not self.leads:
            return
        # A step is forgotten only once its folder has stayed away, as a late writer may bring it back.
        self._steps = [step for step in self._steps if self._folders(step)]
        spare = [step for step in self._steps if step not in keep]
        for step in spare[: max(0, len(self._steps) - limit)] if limit else ():
            with suppress(OSError):
                self.clear(step)
        self.unpin()
