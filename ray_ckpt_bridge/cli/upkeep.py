"""`ray-ckpt gc` and `ray-ckpt repair`: show a plan, and carry out that very plan if asked."""

from ..core.units import human_size
from ..store import upkeep
from ..store.checkpoints import CheckpointStore
from . import bars, output, places
from .exits import Exit

_NOT_APPLIED = "Nothing was changed. Add --yes to carry out this plan."


def gc(store: CheckpointStore, *, yes: bool, as_json: bool) -> Exit:
    run = places.whole_run(store)
    garbage = run.collect_garbage(dry_run=True)
    if garbage and not as_json:
        rows = [["delete folder", human_size(size), path] for path, size in garbage.folders.items()]
        rows += [["abort upload", "-", upload.key] for upload in garbage.uploads]
        output.table(["PLAN", "SIZE", "PATH"], rows, right=(1,))

    if not garbage:
        output.note(f"{run.uri} has no abandoned uploads.")
    elif yes:
        upkeep.collect(run.remote, garbage)
        output.note(
            f"Deleted {output.count(len(garbage.folders), 'folder')} ({human_size(sum(garbage.folders.values()))}) "
            f"and aborted {output.count(len(garbage.uploads), 'upload')}."
        )
    else:
        output.note(_NOT_APPLIED)
    if as_json:
        output.data(
            {
                "uri": run.uri,
                "applied": yes and bool(garbage),
                "folders": [{"path": path, "size": size} for path, size in garbage.folders.items()],
                "uploads": [{"path": upload.key, "upload_id": upload.upload_id} for upload in garbage.uploads],
            }
        )
    return Exit.OK


def repair(store: CheckpointStore, *, yes: bool, quick: bool, as_json: bool) -> Exit:
    run = places.whole_run(store)
    with bars.bar("Verifying", 0 if quick else _bytes_to_verify(run)) as progress:
        plan = run.repair(dry_run=True, quick=quick, progress=progress)
    listed = plan.mended.names if plan.mended else run.listed_by_ray() or []
    if plan and not as_json:
        rows = [["drop", name, reason] for name, reason in plan.dropped.items()]
        if plan.rebuilt:
            rows += [["list", name, f"Ray's list is rebuilt, as {plan.rebuilt}"] for name in listed]
        output.table(["PLAN", "CHECKPOINT", "REASON"], rows)

    if not plan:
        output.note(f"{run.uri} needs no repair.")
    elif yes:
        plan = upkeep.apply_repair(run.remote, plan)
        kept = f" The old list is kept as {plan.backup}." if plan.backup else ""
        output.note(f"Ray's list now has {output.count(len(listed), 'checkpoint')}.{kept}")
    else:
        output.note(f"{_NOT_APPLIED} Stop the job first.")
    if as_json:
        output.data(
            {
                "uri": run.uri,
                "applied": yes and bool(plan),
                "dropped": [{"name": name, "reason": reason} for name, reason in plan.dropped.items()],
                "rebuilt": plan.rebuilt,
                "listed": listed,
                "backup": plan.backup,
            }
        )
    return Exit.OK


def _bytes_to_verify(run: CheckpointStore) -> int:
    listed = run.listed_by_ray()
    return sum(found.contents.size for found in run.list() if found.usable and (listed is None or found.name in listed))
