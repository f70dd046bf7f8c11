"""A checkpoint or an export as a folder that `from_pretrained` loads: shards merged, and an adapter with its base."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..core import layouts
from ..core.errors import BridgeError, CheckpointNotFoundError, LocalDiskError, StorageError
from ..core.log import logger
from ..core.manifest import FileEntry, Manifest, block_size_for
from ..store import origin
from ..store.catalog import StoredCheckpoint
from ..store.checkpoints import CheckpointStore
from ..store.selection import ranking
from ..store.transfer.download import intact
from ..store.transfer.local_disk import disk_errors
from ..store.transfer.remote import Progress, Remote
from ..store.transfer.upload import block_hashes

ADAPTER = "adapter_config.json"
BASE = "base_model"
_KEY = "base_model_name_or_path"
_AS_STORED = ".ray-ckpt-adapter"  # within BASE: a folder with the adapter's config as it was stored


def fill(
    store: CheckpointStore,
    found: StoredCheckpoint,
    folder: Path,
    *,
    weights_only: bool,
    overwrite: bool,
    hints: Sequence[Path] = (),
    progress: Progress,
) -> None:
    """Download the checkpoint's files. An adapter's config that `add_base` has rewritten is kept."""
    paths = [entry.path for entry in found.contents.files]
    if weights_only and layouts.weight_shards(paths):
        from .stored_shards import download_weights  # imports torch

        download_weights(store, found, folder, overwrite=overwrite, progress=progress)
        return
    keep = [ADAPTER] if _is_redirected(found, folder) else []
    wanted = [path for path in (layouts.for_inference(paths) if weights_only else paths) if path not in keep]
    store.fetch(found, wanted, folder, overwrite=overwrite, keep=keep, hints=hints, progress=progress)


def add_base(
    store: CheckpointStore, found: StoredCheckpoint, folder: Path, *, overwrite: bool, progress: Progress
) -> StoredCheckpoint | None:
    """If this adapter was trained on a restored base that this machine lacks, fetch it and point the adapter there."""
    record, is_redirected = origin.recorded(found.contents, "base"), _is_redirected(found, folder)
    as_stored = folder / BASE / _AS_STORED / ADAPTER
    config = adapter_config(as_stored.parent if is_redirected else folder)
    if not record or not config or not isinstance(path := record.get("path"), str) or config.get(_KEY) != path:
        return None
    try:
        source, base = _open(store, record)
        weights = [entry for entry in base.contents.files if layouts.is_weights(entry.path)]
        if not is_redirected and weights and len(intact(weights, Path(path), lambda size: progress(0))) == len(weights):
            return None
        overwrite = overwrite or is_redirected
        fill(source, base, folder / BASE, weights_only=True, overwrite=overwrite, progress=lambda size: progress(0))
    except BridgeError as error:
        if not is_redirected and _weights_in(Path(path), progress) == record.get("weights"):
            return None
        if isinstance(error, LocalDiskError) or (isinstance(error, StorageError) and error.code == "unreachable"):
            raise
        logger.warning(
            f"This adapter was trained on {record['uri']}, which could not be fetched: {str(error).rstrip('.')}. "
            f"Load that model yourself, and then the adapter with PeftModel.from_pretrained(model, {str(folder)!r})."
        )
        if is_redirected or not os.path.exists(path):
            return None
        base = None  # from_pretrained must not put the adapter on the other model that lies at that path
    with disk_errors(folder, 1 << 12, "restore a checkpoint"):
        as_stored.parent.mkdir(parents=True, exist_ok=True)
        if not is_redirected:
            as_stored.write_bytes((folder / ADAPTER).read_bytes())
        (draft := as_stored.with_suffix(".new")).write_text(json.dumps({**config, _KEY: str(folder / BASE)}, indent=2))
        os.replace(draft, folder / ADAPTER)
    return base


def adapter_config(folder: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError, RecursionError):
        config = json.loads((folder / ADAPTER).read_bytes())
        return config if isinstance(config, dict) else None
    return None


def _weights_in(folder: Path, progress: Progress) -> str:
    """The digest that a manifest of this folder's weights would have."""
    entries = []
    with suppress(OSError):
        for file in folder.rglob("*"):
            if layouts.is_weights(path := file.relative_to(folder).as_posix()):
                size, hashes = file.stat().st_size, block_hashes(file, lambda size: progress(0))
                entries.append(FileEntry(path, size, 0, block_size_for(size), hashes))
    return origin.weights_of(Manifest(0, entries))


def _is_redirected(found: StoredCheckpoint, folder: Path) -> bool:
    """Whether the folder has this adapter's config, with only the path of its base model rewritten."""
    entries, aside = [entry for entry in found.contents.files if entry.path == ADAPTER], folder / BASE / _AS_STORED
    now, before = adapter_config(folder), adapter_config(aside)
    if not (entries and now and before and str(now.get(_KEY)).endswith(f"/{BASE}") and intact(entries, aside)):
        return False
    return {**now, _KEY: None} == {**before, _KEY: None}


def _open(store: CheckpointStore, record: dict[str, Any]) -> tuple[CheckpointStore, StoredCheckpoint]:
    """The base with the recorded weights: in the adapter's own run, which may be a copy, or where it was.

    Retention may have left only a kept copy of it.
    """
    run, uri = store.owner()[0], record["run"]
    name = record["uri"].removeprefix(uri).lstrip("/")

    def elsewhere() -> CheckpointStore:
        if re.match("s3://", uri) and run.uri.startswith("s3://"):  # the record has no endpoint or credentials
            return CheckpointStore.over(Remote(run.remote.backend.at(uri.removeprefix("s3://")), run.remote.retry))
        return CheckpointStore(uri)

    for place in (lambda: run, elsewhere):
        source = place()
        for base in ranking.locate(source, 0, name, None) if name else source.list():
            if base.usable and origin.weights_of(base.contents) == record.get("weights"):
                return source, base
    raise CheckpointNotFoundError("it is gone")
