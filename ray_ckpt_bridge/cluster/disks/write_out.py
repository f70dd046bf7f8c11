"""The write of a staged save, in the background."""

import base64
import posixpath
from contextlib import suppress
from typing import Any

from ...state.staging.stager import Staged
from ...store.transfer.remote import Remote
from ..group import Group
from .disk import Disk, Signature
from .post import Post


def write_out(group: Group, place: Remote, disk: Disk, step: int, staged: Staged) -> dict[str, Signature]:
    """All ranks call it. A file appears whole or not at all. Each leader gets the new files of its disk, pinned."""
    folder = disk.folder(step)
    unfinished = folder / f".ray-ckpt-writing-{group.rank}"

    def conclude(parts: list[Any]) -> list[list[str]]:
        for path, late in staged.shards.items():
            late.finish([base64.b64decode(places[path]) for _, places in parts])
        written: list[list[str]] = [[] for _ in parts]
        for rank, (files, places) in enumerate(parts):
            written[disk.leaders[rank]] += [*files, *(places if disk.leaders[rank] == rank else ())]
        return written

    group.agree(f"pin step {step}")  # or a leader could list what another rank is writing
    with group.together(), disk.naming_a_full_disk(step, lambda: 0):
        for path, write in staged.files.items():
            for parent in (unfinished, (folder / path).parent):
                parent.mkdir(parents=True, exist_ok=True)
            write(file := unfinished / posixpath.basename(path))  # torch puts a file's name inside it
            file.replace(folder / path)
        with suppress(FileNotFoundError):
            unfinished.rmdir()
        places = {path: base64.b64encode(late.write()).decode() for path, late in staged.shards.items()}
        return disk.pin_more(
            step, Post(group, place).scatter(f"write out step {step}", [[*staged.files], places], conclude)
        )
