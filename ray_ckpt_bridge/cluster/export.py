"""`export`: store a finished model beside the checkpoints."""

import os
import re
import time
from collections.abc import Collection
from pathlib import Path

from ..core import layouts, names
from ..core.errors import IncompleteCheckpointError
from ..core.log import logger
from ..core.manifest import Manifest
from ..core.units import human_size, some
from ..store.backends.backend import join
from ..store.installed import installed_versions
from .disks.disk import ASIDE, PRIVATE, STEP_FOLDER, files_below, find_leaders
from .disks.ship import upload_and_commit
from .run import current_run, keeping_random_state


def export(folder: str | os.PathLike[str], name: str = "model") -> str | None:
    """Store what `trainer.save_model(folder)` wrote, whole and outside retention, and return its URI.

    All ranks call it. Each call makes a new version, and `restore(run, export=name)` takes the newest. The
    Trainer's `checkpoint-N` folders within `folder` are left out. Outside Ray Train it stores nothing.
    """
    name, source = names.export_name(name), Path(folder).expanduser().absolute()
    run = current_run()
    if run is None:
        logger.warning(
            f"export() stored nothing: there is no run to store {source} in, on the driver or outside Ray. Call it "
            "in the training function, on all ranks, after trainer.save_model(folder)."
        )
        return None
    began = time.monotonic()

    def describe(paths: Collection[str]) -> Manifest:
        is_known = not paths or any(path.endswith("config.json") or layouts.is_weights(path) for path in paths)
        if is_known and not layouts.weight_shards(paths) and (missing := layouts.missing_weights(paths)):
            raise IncompleteCheckpointError(
                f"Nothing was exported: {source} lacks {some(missing)}. Call trainer.save_model(folder) on all ranks "
                "first. Under FSDP that writes weights only with state_dict_type FULL_STATE_DICT."
            )
        return Manifest(step=run.step, layout=layouts.EXPORT, world_size=group.size, versions=installed_versions())

    with keeping_random_state(), run.stopping_if_superseded():
        group = run.group()
        run.join(group)
        leaders = find_leaders(group, source)  # which also waits for every rank to finish writing
        remote = run.store(group).remote
        with group.together():
            listing = files_below(source, _not_the_model(source, remote.uri())) if group.rank in leaders else {}
        if group.rank:  # rank 0 writes the model; on other disks, all but shards is left from earlier attempts
            listing = {path: mark for path, mark in listing.items() if layouts.owner(path) is not None}
        where = join(names.EXPORTS, name, run.next_name(run.step))
        manifest = upload_and_commit(group, run, where, source, listing, leaders, describe)
    if manifest:
        seconds = time.monotonic() - began
        logger.info(f"Exported {name}: {human_size(manifest.size)} in {seconds:.2f} s, {remote.uri(where)}")
    return remote.uri(where)


def _not_the_model(source: Path, run: str) -> re.Pattern[str]:
    """Top-level names to leave out. With a local storage_path, the run itself may lie in the folder."""
    patterns = [STEP_FOLDER.pattern, rf"({PRIVATE}|\.ray-ckpt).*", ASIDE]
    if os.path.isabs(run) and Path(run).resolve().is_relative_to(source.resolve()):
        inside = Path(run).resolve().relative_to(source.resolve()).parts
        patterns += [re.escape(inside[0])] if inside else ["checkpoint_.*", names.ATTEMPTS, names.EXPORTS, r"\..*"]
    return re.compile("|".join(patterns))
