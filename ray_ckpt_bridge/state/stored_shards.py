"""Checkpoints whose tensors lie in shards: which bytes some ranks need, and merging the shards into plain weights."""

import os
import pickle
import posixpath
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from ..core import layouts
from ..core.errors import ConfigurationError, LocalDiskError
from ..core.mesh import Mesh
from ..core.units import some
from ..store.catalog import StoredCheckpoint
from ..store.checkpoints import CheckpointStore
from ..store.transfer.fill import Spans
from ..store.transfer.local_disk import disk_errors, require_room
from ..store.transfer.remote import Progress, no_progress
from ..upstream import dcp_api, deepspeed_api, serialization_api
from .models import without_shared_memory

_SHARDS = ".ray-ckpt-shards"


def spans(folder: Path, indexes: Iterable[str], saved: Mesh, ranks: Collection[int], now: Mesh) -> Spans:
    """The bytes of `torch.distributed.checkpoint` folders that `ranks` read.

    The rank numbers in the file names cannot tell: a replicated tensor is stored once, in any rank's file. A file that
    the result does not name is read whole. So are all files whose tensors were sharded in another way, or whose index
    holds more than torch's own records.
    """
    found: Spans = {}
    places = {now.place(rank) for rank in ranks}
    for index in indexes:
        try:
            pieces = dcp_api.stored_pieces(folder / index)
        except pickle.UnpicklingError:
            continue
        if now.parts == 1:
            read = _by_rows(pieces, saved.shards, {shard for shard, _ in places}, now.shards)
        else:
            read = _by_writers(pieces, now, places) if saved == now else None
        for piece in pieces if read is not None else ():
            wanted = found.setdefault(posixpath.join(posixpath.dirname(index), piece.file), [])
            if piece.is_whole or piece in (read or ()):
                wanted.append(range(piece.offset, piece.offset + piece.length))
    return found


def _by_rows(pieces: list[dcp_api.Piece], before: int, mine: set[int], shards: int) -> set[dcp_api.Piece] | None:
    """If each tensor was in `before` even shares of its rows, and is now in `shards`."""
    read = set()
    for piece in (piece for piece in pieces if not piece.is_whole):
        was, share = -(-piece.of // before), -(-piece.of // shards)
        if not piece.rows or piece.rows[0] % was or len(piece.rows) != min(was, piece.of - piece.rows[0]):
            return None
        if not mine.isdisjoint(range(piece.rows[0] // share, piece.rows[-1] // share + 1)):
            read.add(piece)
    return read


def _by_writers(pieces: list[dcp_api.Piece], mesh: Mesh, mine: set[tuple[int, int]]) -> set[dcp_api.Piece] | None:
    """On the mesh that saved them, a piece is read where its writer stood, and along each axis that may not split it.

    An axis is known to split a tensor if two of its pieces were written at places that differ on that axis alone.
    """
    tensors: dict[str, dict[tuple[int, int], dcp_api.Piece]] = defaultdict(dict)
    for piece in (piece for piece in pieces if not piece.is_whole):
        writer = layouts.owner(f"shards/{piece.file}")
        if writer is None or tensors[piece.name].setdefault(mesh.place(writer), piece) is not piece:
            return None
    read = set()
    for written in tensors.values():
        axes = [axis for axis in (0, 1) if len({place[1 - axis] for place in written}) < len(written)]
        own = {tuple(place[axis] for axis in axes) for place in mine}
        read |= {piece for place, piece in written.items() if tuple(place[axis] for axis in axes) in own}
    return read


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
