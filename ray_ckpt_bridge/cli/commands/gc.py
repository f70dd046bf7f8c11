"""`ray-ckpt gc`: show a plan, and carry out that very plan if asked."""

from ...core.units import human_size
from ...store.checkpoints import CheckpointStore
from ...store.garbage import collect
from .. import output, places
from ..exits import Exit


def gc(store: CheckpointStore, *, yes: bool, as_json: bool) -> Exit:
    run = places.whole_run(store)
    garbage = run.collect_garbage(dry_run=True)
    if garbage and not as_json:
        rows = [["delete folder", human_size(size), path] for path, size in garbage.folders.items()]
        rows += [["delete file", human_size(size), path] for path, size in garbage.files]
        rows += [["abort upload", "-", upload.key] for upload in garbage.uploads]
        output.table(["PLAN", "SIZE", "PATH"], rows, right=(1,))

    if not garbage:
        output.note(f"{run.uri} has nothing to collect.")
    elif yes:
        collect(run.remote, garbage)
        total = human_size(sum((garbage.folders | dict(garbage.files)).values()))
        files = f" and {output.count(len(garbage.files), 'file')}" * bool(garbage.files)
        output.note(
            f"Deleted {output.count(len(garbage.folders), 'folder')}{files} ({total}) "
            f"and aborted {output.count(len(garbage.uploads), 'upload')}."
        )
    else:
        output.note(output.NOT_APPLIED)
    if as_json:
        output.data(
            {
                "uri": run.uri,
                "applied": yes and bool(garbage),
                "folders": [{"path": path, "size": size} for path, size in garbage.folders.items()],
                "files": [{"path": path, "size": size} for path, size in garbage.files],
                "uploads": [{"path": upload.key, "upload_id": upload.upload_id} for upload in garbage.uploads],
            }
        )
    return Exit.OK
