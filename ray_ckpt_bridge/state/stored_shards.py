"""Checkpoints whose tensors lie in shards: which bytes some ranks need, and merging the shards into plain weights."""

import os
import pickle
import posixpath
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from ..core import layouts
from ..core.errors import ConfigurationError, LocalDiskError
from ..core.units import some
from ..store.catalog import StoredCheckpoint
from ..store.checkpoints import CheckpointStore
from ..store.transfer.fill import Spans
from ..store.transfer.local_disk import disk_errors, require_room
from ..store.transfer.remote import Progress, no_progress
from ..upstream import dcp_api, deepspeed_api, serialization_api
from .models import without_shared_memory

_SHARDS = ".ray-ckpt-shards"


def spans(folder: Path, indexes: Iterable[str], saved_size: int, ranks: Collection[int], size: int) -> Spans:
    """The bytes of `torch.distributed.checkpoint` folders that `ranks` read, if each holds an even share of all rows.

    The rank numbers in the file names cannot tell: a replicated tensor is stored once, in any rank's file. A file that
    the result does not name is read whole. So are all files whose tensors were sharded in another way, or whose index
    holds more than torch's own records.
    """
    found: Spans = {}
    for index in indexes:
        try:
            pieces = dcp_api.stored_pieces(folder / index)
        except pickle.UnpicklingError:
            continue
        if not all(
            piece.is_whole or (piece.rows and len(piece.rows) <= -(-piece.of // saved_size)) for piece in pieces
        ):
            continue
        for piece in pieces:
            wanted = found.setdefault(posixpath.join(posixpath.dirname(index), piece.file), [])
            share = -(-piece.of // size)
            readers = range(piece.rows[0] // share, piece.rows[-1] // share + 1) if piece.rows else ()
            if piece.is_whole or any(rank in readers for rank in ranks):
                wanted.append(range(piece.offset, piece.offset + piece.length))
    return found


def download_weights(
    store: CheckpointStore,
    checkpoint: StoredCheckpoint,
    to: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    progress: Progress = no_progress,
) -> Path:
    """Merge in this one process, which needs the memory for one copy of the weights."""
    folder, manifest = Path(to).expanduser().absolute(), checkpoint.contents
    paths = [entry.path for entry in manifest.files]
    configs = {name: text for name, text in manifest.configs.items() if name not in paths}
    targets = layouts.merged_files(paths, configs)
    other = [name for name, text in configs.items() if (folder / name).exists() and (folder / name).read_text() != text]
    other += [name for name in targets if (folder / name).exists()]
    if not overwrite and other:
        raise LocalDiskError(
            f"{folder} already holds {other[0]}. Choose an empty folder, or allow replacing it "
            "(--force, or overwrite=True)."
        )

    def fetch_the_rest() -> None:
        rest = layouts.for_inference(paths)
        store.fetch(checkpoint, rest, folder, overwrite=overwrite, keep=[*configs, *targets], progress=progress)

    if not overwrite:  # what is in the way is refused at once, and replaced only once the merge has worked
        fetch_the_rest()
    store.fetch(checkpoint, layouts.weight_shards(paths), folder / _SHARDS, overwrite=True, progress=progress)
    with disk_errors(folder, manifest.size, "merge the shards"):
        (usual := folder / _SHARDS / ".mode").touch()
        for target, shards in targets.items():
            weights = _plain_weights(folder / _SHARDS, shards, checkpoint.uri)
            weights = without_shared_memory(weights) or weights
            require_room(folder, sum(each.numel() * each.element_size() for each in weights.values()), "merge shards")
            save_file(weights, folder / _SHARDS / target, metadata={"format": "pt"})
            shutil.copymode(usual, folder / _SHARDS / target)  # safetensors writes for its owner alone
        for name, text in configs.items():
            (folder / _SHARDS / name).write_text(text)
        if overwrite:
            fetch_the_rest()
        for name in [*configs, *targets]:
            os.replace(folder / _SHARDS / name, folder / name)
        shutil.rmtree(folder / _SHARDS)
    return folder


def _plain_weights(shards: Path, inside: str, uri: str) -> dict[str, Any]:
    remedy = "If you trust it, restore the whole checkpoint, and load it with the library that saved it."
    try:
        weights = _merge(shards, inside)
    except pickle.UnpicklingError as error:
        why = serialization_api.why_refused(error)
        raise ConfigurationError(f"{uri} cannot be merged without running code from it: {why}. {remedy}") from None
    if others := [name for name, each in weights.items() if not isinstance(each, torch.Tensor)]:
        raise ConfigurationError(f"{uri} holds {some(others)} among its weights, which is no tensor. {remedy}")
    return weights


def _merge(shards: Path, inside: str) -> dict[str, Any]:
    if inside and (shards / inside / "latest").exists():
        shards, inside = shards / inside, ""
    if inside and not (shards / inside / ".metadata").exists():
        raise ConfigurationError(
            f"Each rank held other weights in {inside}, so they cannot be merged. Restore the whole checkpoint, which "
            "has one file there for each rank."
        )
    if inside:
        prefix = "model." if inside in (layouts.FSDP_WEIGHTS, layouts.LIGHTNING_FILE) else ""
        return dcp_api.read_sharded(shards / inside, prefix)
    return deepspeed_api.merge(shards)
