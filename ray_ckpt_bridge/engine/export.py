"""`export`: store a finished model beside the checkpoints."""

import json
import os
import re
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..cluster.disks.disk import ASIDE, PRIVATE, STEP_FOLDER, files_below, find_leaders
from ..cluster.disks.uploading import upload_and_commit
from ..cluster.group import Group
from ..cluster.run import Run, current_run, keeping_random_state
from ..core import layouts, names
from ..core.errors import ConfigurationError, IncompleteCheckpointError
from ..core.log import logger
from ..core.manifest import MAX_BYTES, Manifest
from ..core.units import human_size, some
from ..state.model_folder import ADAPTER, adapter_config
from ..store import catalog
from ..store.backends.backend import join
from ..store.checkpoints import CheckpointStore
from ..store.installed import installed_versions
from ..store.transfer.download import intact
from . import origins


def export(folder: str | os.PathLike[str], name: str = "model") -> str:
    """Store what `trainer.save_model(folder)` wrote, whole and outside retention, and return its URI.

    All ranks call it. Each call makes a new version, and `restore(run, export=name)` takes the newest, but a
    restarted job does not store the same files again. The Trainer's `checkpoint-N` folders within `folder` are left
    out.
    """
    name, source = names.export_name(name), Path(folder).expanduser().absolute()
    run = current_run()
    if run is None:
        raise ConfigurationError(
            f"export() has no run to store {source} in, on the driver or outside Ray. Call it in the training "
            "function, on all ranks, after trainer.save_model(folder)."
        )
    began = time.monotonic()

    def describe(paths: Collection[str]) -> Manifest:
        is_known = not paths or any(path.endswith("config.json") or layouts.is_weights(path) for path in paths)
        if is_known and not layouts.weight_shards(paths) and (missing := layouts.missing_weights(paths)):
            raise IncompleteCheckpointError(
                f"Nothing was exported: {source} lacks {some(missing)}. Call trainer.save_model(folder) on all ranks "
                "first. Under FSDP that writes weights only with state_dict_type FULL_STATE_DICT."
            )
        adapter = adapter_config(source)
        origin = origins.of_an_export(str(adapter.get("base_model_name_or_path")) if adapter else None)
        return Manifest(
            run.step, layout=layouts.EXPORT, world_size=group.size, versions=installed_versions(), origin=origin
        )

    with keeping_random_state():
        group = run.group()
        run.join(group)
        leaders = find_leaders(group, source)  # which also waits for every rank to finish writing
        remote = run.store(group).remote
        with group.together():
            listing = files_below(source, _not_the_model(source, remote.uri())) if group.rank in leaders else {}
        if group.rank:  # rank 0 writes the model; on other disks, all but shards is left from earlier attempts
            listing = {path: mark for path, mark in listing.items() if layouts.owner(path) is not None}
        versions = remote.below(join(names.EXPORTS, name))
        if same := _stored_before(group, run, CheckpointStore.over(versions), source, listing):
            if group.rank == 0:
                logger.info(f"Exported {name} before, with the same files: {versions.uri(same)}")
            return versions.uri(same)
        where = join(names.EXPORTS, name, run.next_name(run.step))
        manifest = upload_and_commit(group, run, where, source, listing, leaders, describe)
    if manifest:
        seconds = time.monotonic() - began
        run.events.emit(
            "exported", f"Exported {name}: {human_size(manifest.size)} in {seconds:.2f} s, {remote.uri(where)}"
        )
    return remote.uri(where)


def _stored_before(
    group: Group, run: Run, versions: CheckpointStore, source: Path, listing: Collection[str]
) -> str | None:
    """The newest version, if an earlier attempt stored it, it has these very files, and it is intact."""

    def newest() -> str | None:
        found = next((found for found in versions.newest_first() if found.status != "incomplete"), None)
        saved = names.parse(found.name) if found and found.status == "committed" else None
        return str(saved) if saved and saved.claim < run.claim else None

    if (name := group.decide("look for an earlier export", newest)) is None:
        return None
    with group.together():
        found = catalog.inspect(versions.remote, name, ()) if listing or group.rank == 0 else None
        held = _matching(group, versions, found, source, listing) if found else []

    def is_the_same(answers: list[list[int] | None]) -> bool:
        covered = {index for answer in answers for index in answer or ()}
        if not (found and found.usable) or None in answers or len(covered) < len(found.contents.files):
            return False
        run.check_claim()
        return not versions.verify(found, progress=group.keep_alive)

    return name if group.agree("compare with the earlier export", held, is_the_same) else None


def _matching(
    group: Group, versions: CheckpointStore, found: catalog.StoredCheckpoint, source: Path, listing: Collection[str]
) -> list[int] | None:
    """Which of that version's files this disk holds, by their places in its manifest; None if any here differs."""
    files = found.manifest.files if found.manifest else []
    held = {index: entry for index, entry in enumerate(files) if entry.path in listing}
    # The pickled arguments name the attempt's own folders and ports, and PEFT writes sets in any order.
    compared = [entry for entry in held.values() if entry.path not in (layouts.ARGUMENTS, ADAPTER)]
    if len(held) < len(listing) or len(intact(compared, source, group.keep_alive)) < len(compared):
        return None
    if ADAPTER in listing:
        stored = versions.remote.read(join(found.name, found.contents.folder, ADAPTER), MAX_BYTES)
        if _settings(stored or b"") != _settings((source / ADAPTER).read_bytes()):
            return None
    return [*held]


def _settings(adapter: bytes) -> Any:
    with suppress(ValueError, TypeError, AttributeError):
        sets = ("target_modules", "exclude_modules")
        return {k: sorted(v) if k in sets and isinstance(v, list) else v for k, v in json.loads(adapter).items()}
    return adapter


def _not_the_model(source: Path, run: str) -> re.Pattern[str]:
    """Top-level names to leave out. With a local storage_path, the run itself may lie in the folder."""
    patterns = [STEP_FOLDER.pattern, rf"({PRIVATE}|\.ray-ckpt).*", ASIDE]
    if os.path.isabs(run) and Path(run).resolve().is_relative_to(source.resolve()):
        inside = Path(run).resolve().relative_to(source.resolve()).parts
        patterns += (
            [re.escape(inside[0])] if inside else ["checkpoint_.*", names.ATTEMPTS, names.EXPORTS, names.KEPT, r"\..*"]
        )
    return re.compile("|".join(patterns))
