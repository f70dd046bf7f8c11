"""The write of a staged save, in the background."""

import base64
from collections.abc import Callable
from typing import Any

from ...state.staging.stager import Staged
from ...store.transfer.remote import Remote
from ..group import Group
from .disk import Disk, Signature
from .messages import LargeMessages


def write_staged(
    group: Group, place: Remote, disk: Disk, step: int, staged: Staged, size: Callable[[], int]
) -> dict[str, Signature]:
    """All ranks call it, once every leader has linked its files. Each leader gets the new files of its disk.

    They are written in the upload folder, which no rotation touches, and then appear whole in the step's folder.
    """
    unfinished = disk.unfinished(step)

    def conclude(parts: list[Any]) -> list[list[str]]:
        for path, late in staged.shards.items():
            late.finish([base64.b64decode(places[path]) for _, places in parts])
        written: list[list[str]] = [[] for _ in parts]
        for rank, (files, places) in enumerate(parts):
            written[disk.leaders[rank]] += [*files, *(places if disk.leaders[rank] == rank else ())]
        return written

    with group.together(), disk.naming_a_full_disk(step, size):
        for path, write in staged.files.items():
            if (disk.upload_folder / path).exists():  # something wrote it after it was staged
                continue
            for parent in (unfinished, disk.upload_folder):
                (parent / path).parent.mkdir(parents=True, exist_ok=True)
            write(file := unfinished / path)  # torch puts a file's name inside it
            file.replace(disk.upload_folder / path)
        places = {
            path: base64.b64encode(late.write(disk.upload_folder / path)).decode()
            for path, late in staged.shards.items()
        }
        return disk.publish(
            step, LargeMessages(group, place).scatter(f"write out step {step}", [[*staged.files], places], conclude)
        )
