"""`ray-ckpt rm`, `gc` and `repair`. Each prints a plan, and with --yes carries out exactly that plan."""

from typing import Annotated

import typer

from ...core.units import human_size, some
from ...store import garbage, removal
from ...store.checkpoints import CheckpointStore
from ...store.records import heartbeat
from ...store.repair import apply_repair
from .. import facts, output, runs
from ..options import Endpoint, Force, Json, Kept, Profile, Quick, Run, Stage, Step, Yes

_NOT_APPLIED = "Nothing was changed. Add --yes to carry out this plan."


def rm(
    run: Run,
    step: Step = None,
    stage: Stage = None,
    kept: Kept = None,
    export: Annotated[str | None, typer.Option("--export", metavar="NAME", help="All versions of this export.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="The whole run.")] = False,
    yes: Yes = False,
    force: Force = False,
    as_json: Json = False,
    endpoint_url: Endpoint = None,
    profile: Profile = None,
) -> None:
    """Delete a checkpoint, a kept one, an export or a whole run.

    Leaves Ray's list right. Shows its plan, and changes nothing without --yes. Stop the job first.
    """
    store = runs.narrowed(CheckpointStore(run, endpoint_url=endpoint_url, profile=profile))
    plan = store.remove(step, stage=stage, kept=kept, export=export, everything=everything, dry_run=True)
    store = store.owner()[0]
    if not as_json:
        rows = [["delete folder", human_size(size), path] for path, size in plan.folders.items()]
        output.table(["PLAN", "SIZE", "PATH"], rows + [["delete file", "-", path] for path in plan.files], right=(1,))
    for warning in plan.warnings:
        output.warn(warning)
    if plan.left:
        output.note(f"These stay, as they are not this run's checkpoints or records: {some(plan.left)}.")

    if yes:
        with output.progress_bar("Removing", plan.size, "Run the same command again to finish.") as progress:
            removal.carry_out(store.remote, plan, force, progress)
        output.note(f"Deleted {output.count(len(plan.folders), 'folder')} ({human_size(plan.size)}).")
    else:
        output.note(_NOT_APPLIED)
    if as_json:
        output.data({"uri": store.uri, "applied": yes, **vars(plan), "folders": facts.sizes(plan.folders)})


def gc(
    run: Run, yes: Yes = False, as_json: Json = False, endpoint_url: Endpoint = None, profile: Profile = None
) -> None:
    """Remove abandoned uploads and copies. Safe beside a live job.

    Shows its plan, and changes nothing without --yes.
    """
    store = runs.whole_run(CheckpointStore(run, endpoint_url=endpoint_url, profile=profile))
    plan = store.collect_garbage(dry_run=True)
    if plan and not as_json:
        rows = [["delete folder", human_size(size), path] for path, size in plan.folders.items()]
        rows += [["delete file", human_size(size), path] for path, size in plan.files]
        rows += [["abort upload", "-", upload.key] for upload in plan.uploads]
        output.table(["PLAN", "SIZE", "PATH"], rows, right=(1,))

    if not plan:
        output.note(f"{store.uri} has nothing to collect.")
    elif yes:
        garbage.collect(store.remote, plan)
        total = human_size(sum((plan.folders | dict(plan.files)).values()))
        files = f" and {output.count(len(plan.files), 'file')}" * bool(plan.files)
        output.note(
            f"Deleted {output.count(len(plan.folders), 'folder')}{files} ({total}) "
            f"and aborted {output.count(len(plan.uploads), 'upload')}."
        )
    else:
        output.note(_NOT_APPLIED)
    if as_json:
        output.data(
            {
                "uri": store.uri,
                "applied": yes and bool(plan),
                "folders": facts.sizes(plan.folders),
                "files": facts.sizes(dict(plan.files)),
                "uploads": [{"path": upload.key, "upload_id": upload.upload_id} for upload in plan.uploads],
            }
        )


def repair(
    run: Run,
    yes: Yes = False,
    quick: Quick = False,
    force: Force = False,
    as_json: Json = False,
    endpoint_url: Endpoint = None,
    profile: Profile = None,
) -> None:
    """Repair Ray's list of checkpoints. Stop the job first.

    Takes lost and damaged checkpoints off the list, or rebuilds it. Shows its plan, and changes nothing
    without --yes.
    """
    store = runs.whole_run(CheckpointStore(run, endpoint_url=endpoint_url, profile=profile))
    if yes and not force:
        heartbeat.refuse_if_live(store.remote)
    known = store.listed_by_ray()
    read = [] if quick else [found for found in store.list() if found.usable and (known is None or found.name in known)]
    with output.progress_bar("Verifying", sum(found.contents.size for found in read)) as progress:
        plan = store.repair(dry_run=True, quick=quick, progress=progress)
    listed = plan.new_list.names if plan.new_list else store.listed_by_ray() or []
    if plan and not as_json:
        rows = [["drop", name, reason] for name, reason in plan.dropped.items()]
        if plan.rebuilt:
            rows += [["list", name, f"Ray's list is rebuilt, as {plan.rebuilt}"] for name in listed]
        output.table(["PLAN", "CHECKPOINT", "REASON"], rows)

    if not plan:
        output.note(f"{store.uri} needs no repair.")
    elif yes:
        plan = apply_repair(store.remote, plan)
        kept = f" The old list is kept as {plan.backup}." if plan.backup else ""
        output.note(f"Ray's list now has {output.count(len(listed), 'checkpoint')}.{kept}")
    else:
        output.note(f"{_NOT_APPLIED} Stop the job first.")
    if as_json:
        output.data(
            {
                "uri": store.uri,
                "applied": yes and bool(plan),
                "dropped": [{"name": name, "reason": reason} for name, reason in plan.dropped.items()],
                "rebuilt": plan.rebuilt,
                "listed": listed,
                "backup": plan.backup,
            }
        )
