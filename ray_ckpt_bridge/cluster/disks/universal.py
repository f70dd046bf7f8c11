"""Load ZeRO's shards on another number of workers, through a universal checkpoint that each disk makes for itself."""

import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...core.errors import ResumeError
from ...core.log import logger
from ...core.manifest import Manifest
from ...core.units import human_size
from ...state import memory
from ...store.transfer.local_disk import disk_errors, require_room
from ...upstream import deepspeed_api
from ..group import Group
from .disk import Disk
from .written_files import stats_of

_PURPOSE = "convert ZeRO's shards for another number of workers"


def check_room(disk: Disk, saved: Manifest) -> None:
    """On a disk's leader, before the download. The conversion writes the shards twice more: in pieces, and joined."""
    shards = [entry.size for entry in saved.files if entry.path.endswith("_states.pt")]
    here = sum(size for size, _ in stats_of(disk.folder(saved.step)).values())
    require_room(disk.output, max(0, saved.size - here) + 2 * sum(shards), _PURPOSE)
    needed, free = max(shards, default=0) * (disk.neighbours + 1), memory.room(margin=0)
    if needed > free:
        raise ResumeError(
            f"There is not enough memory to {_PURPOSE}: {human_size(needed)} needed, {human_size(free)} free. Use "
            f"nodes with more, or run the job with num_workers={saved.world_size}."
        )


def load(group: Group, disk: Disk, plainly: Callable[..., Any], engine: Any, path: str, **options: Any) -> Any:
    """All ranks call it, in the place of `plainly`."""
    folder, scratch = Path(path), disk.scratch / "universal"
    if (before := len(deepspeed_api.shards_in(folder))) in (0, group.size):
        return plainly(engine, path, **options)
    began, done = time.monotonic(), threading.Event()
    with group.together(), disk_errors(disk.output, 0, _PURPOSE):
        try:
            if disk.leads:
                group.keep_alive_while_changing(lambda: len(stats_of(scratch)), done)
                deepspeed_api.convert(folder, scratch)
        except (KeyError, AssertionError, AttributeError, ImportError) as error:
            raise ResumeError(
                f"DeepSpeed could not convert {folder} ({type(error).__name__}: {error}). It converts the state of "
                f"Adam and AdamW only. Run the job with num_workers={before}, or upgrade DeepSpeed."
            ) from error
        finally:
            done.set()
        group.agree("convert the ZeRO shards")
        loaded = deepspeed_api.load_converted(engine, folder, scratch, strict=options.get("load_module_strict", True))
    group.agree("load the converted shards")
    if disk.leads:
        shutil.rmtree(scratch)
    if group.rank == 0:
        logger.info(
            f"Converted ZeRO's shards from {before} to {group.size} workers in {time.monotonic() - began:.1f} s."
        )
    return loaded
