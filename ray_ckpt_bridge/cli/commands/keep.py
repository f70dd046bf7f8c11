"""`ray-ckpt keep`."""

from ...core.units import human_size
from ...store.catalog import StoredCheckpoint
from ...store.checkpoints import CheckpointStore
from .. import bars, output
from ..exits import Exit


def keep(store: CheckpointStore, found: StoredCheckpoint, name: str | None, *, quick: bool, as_json: bool) -> Exit:
    size = found.contents.size
    try:
        with bars.bar(f"Keeping {found.label}", size * (1 if quick else 2)) as progress:
            copy = store.keep(found, name, quick=quick, progress=progress)
    except KeyboardInterrupt:
        output.note(f"Interrupted. Keep {found.label} again to continue.")
        raise
    output.note(f"Kept {found.label} as {copy.kept} ({human_size(size)}{'' if quick else ', verified'}).")
    if as_json:
        identity = {"step": copy.step, "stage": copy.stage, "kept": copy.kept, "name": copy.name, "uri": copy.uri}
        output.data(identity | {"size": size, "verified": not quick})
    else:
        output.line(copy.uri)
    return Exit.OK
