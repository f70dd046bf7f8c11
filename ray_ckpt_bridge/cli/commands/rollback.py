"""`ray-ckpt rollback`."""

from typing import Annotated

import typer

from ...core import names
from ...store.checkpoints import CheckpointStore
from ...store.records import heartbeat
from .. import facts, output, runs
from ..options import Endpoint, Json, Profile, Run, Stage, Yes


def rollback(
    run: Run,
    to: Annotated[int | None, typer.Option("--to", metavar="STEP", help="The step to go on from.")] = None,
    stage: Stage = None,
    undo: Annotated[
        bool, typer.Option("--undo", help="Go back to where the run was before its last rollback.")
    ] = False,
    yes: Yes = False,
    force: Annotated[bool, typer.Option("--force", help="End a job that seems to be running, and go ahead.")] = False,
    as_json: Json = False,
    endpoint_url: Endpoint = None,
    profile: Profile = None,
) -> None:
    """Make the next resume start at an earlier step.

    Later checkpoints are set aside, and nothing is deleted. Shows its plan, and changes nothing without --yes. Stop
    the job first.
    """
    store = runs.narrowed(CheckpointStore(run, endpoint_url=endpoint_url, profile=profile))
    plan = store.rollback(to, stage=stage, undo=undo, dry_run=True)
    if yes:
        size = plan.checkpoint.contents.size if plan.checkpoint.kept else 0
        with output.progress_bar("Copying", size, "Run the same command again to finish.") as progress:
            plan = store.rollback(to, stage=stage, undo=undo, force=force, progress=progress)
    target = plan.checkpoint
    if as_json:
        where = {"uri": store.uri, "applied": yes, "step": target.step, "stage": target.stage, "name": target.folder}
        output.data(where | {"set_aside": plan.set_aside, "brought_back": plan.brought_back, "warnings": plan.warnings})
    else:
        rows = [["resume from", facts.value(target.step), target.name]]
        for action, folders in (("bring back", plan.brought_back), ("set aside", plan.set_aside)):
            rows += [[action, facts.value((ours := names.parse(name)) and ours.step), name] for name in folders]
        output.table(["PLAN", "STEP", "CHECKPOINT"], rows, right=(1,))
    for warning in plan.warnings:
        output.warn(warning)

    if not plan.record:
        output.note(f"{target.label.capitalize()} is the newest checkpoint already, so the next resume starts there.")
    elif yes:
        undoing = "" if undo else " `ray-ckpt rollback RUN --undo` takes this back."
        output.note(f"The next resume starts from {target.label}. Submit the job again.{undoing}")
    else:
        is_live = (beat := heartbeat.read(store.remote)) and beat.is_fresh
        output.note(f"Nothing was changed. Add --yes to carry out this plan.{' Stop the job first.' * bool(is_live)}")
