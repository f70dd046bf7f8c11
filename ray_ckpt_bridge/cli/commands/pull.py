"""`ray-ckpt pull`."""

from pathlib import Path

from ...core import layouts
from ...core.errors import DamagedCheckpointError
from ...core.units import human_size
from ...state import model_folder
from ...store.catalog import StoredCheckpoint
from ...store.checkpoints import CheckpointStore
from .. import bars, output
from ..exits import Exit


def pull(
    store: CheckpointStore, found: StoredCheckpoint, to: Path, *, weights_only: bool, force: bool, as_json: bool
) -> Exit:
    sizes = {entry.path: entry.size for entry in found.contents.files}
    shards = layouts.weight_shards(sizes) if weights_only else []
    size = sum(sizes[path] for path in ({*layouts.for_inference(sizes), *shards} if weights_only else sizes))
    try:
        with bars.bar(f"Pulling {found.label}", size) as progress:
            model_folder.fill(store, found, to, weights_only=weights_only, overwrite=force, progress=progress)
            base = model_folder.add_base(store, found, to, overwrite=force, progress=progress)
    except DamagedCheckpointError as error:
        raise DamagedCheckpointError(
            f"{found.label[0].upper()}{found.label[1:]} is damaged: {str(error).rstrip('.')}. `ray-ckpt verify` "
            "shows which checkpoints are intact, and --step picks one."
        ) from error
    except KeyboardInterrupt:
        output.note(f"Interrupted. Pull {found.label} into the same folder to continue.")
        raise

    verified = found.status == "committed"
    if not verified:
        output.warn("Ray itself stored this checkpoint, so there are no hashes to check its files against.")
    output.note(f"Pulled {found.label} ({human_size(size)}{', verified' if verified else ''}).")
    if base:
        output.note(f"Its base model, {base.uri}, is in {to / model_folder.BASE}, where the adapter now looks for it.")
    if as_json:
        identity = {"step": found.step, "name": found.name, "uri": found.uri, "base": base and base.uri}
        output.data(identity | {"path": str(to), "size": size, "verified": verified, "merged": bool(shards)})
    else:
        output.line(str(to))
    return Exit.OK
