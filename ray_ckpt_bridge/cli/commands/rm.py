"""`ray-ckpt rm`: show a plan, and carry out that very plan if asked."""

from ...core.units import human_size, some
from ...store import removal
from ...store.checkpoints import CheckpointStore
from .. import bars, output
from ..exits import Exit


def rm(store: CheckpointStore, plan: removal.Removal, *, yes: bool, force: bool, as_json: bool) -> Exit:
    run = store.owner()[0]
    if not as_json:
        rows = [["delete folder", human_size(size), path] for path, size in plan.folders.items()]
        output.table(["PLAN", "SIZE", "PATH"], rows + [["delete file", "-", path] for path in plan.files], right=(1,))
    for warning in plan.warnings:
        output.warn(warning)
    if plan.left:
        output.note(f"These stay, as they are not this run's checkpoints or records: {some(plan.left)}.")

    if yes:
        try:
            with bars.bar("Removing", plan.size) as progress:
                removal.carry_out(run.remote, plan, force, progress)
        except KeyboardInterrupt:
            output.note("Interrupted. Run the same command again to finish.")
            raise
        output.note(f"Deleted {output.count(len(plan.folders), 'folder')} ({human_size(plan.size)}).")
    else:
        output.note(output.NOT_APPLIED)
    if as_json:
        folders = [{"path": path, "size": size} for path, size in plan.folders.items()]
        output.data({"uri": run.uri, "applied": yes, **vars(plan), "folders": folders})
    return Exit.OK
