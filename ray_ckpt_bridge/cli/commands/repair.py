"""`ray-ckpt repair`: show a plan, and carry out that very plan if asked."""

from ...store.checkpoints import CheckpointStore
from ...store.records import heartbeat
from ...store.repair import apply_repair
from .. import bars, output, places
from ..exits import Exit


def repair(store: CheckpointStore, *, yes: bool, quick: bool, force: bool, as_json: bool) -> Exit:
    run = places.whole_run(store)
    if yes and not force:
        heartbeat.refuse_if_live(run.remote)
    with bars.bar("Verifying", 0 if quick else _bytes_to_verify(run)) as progress:
        plan = run.repair(dry_run=True, quick=quick, progress=progress)
    listed = plan.new_list.names if plan.new_list else run.listed_by_ray() or []
    if plan and not as_json:
        rows = [["drop", name, reason] for name, reason in plan.dropped.items()]
        if plan.rebuilt:
            rows += [["list", name, f"Ray's list is rebuilt, as {plan.rebuilt}"] for name in listed]
        output.table(["PLAN", "CHECKPOINT", "REASON"], rows)

    if not plan:
        output.note(f"{run.uri} needs no repair.")
    elif yes:
        plan = apply_repair(run.remote, plan)
        kept = f" The old list is kept as {plan.backup}." if plan.backup else ""
        output.note(f"Ray's list now has {output.count(len(listed), 'checkpoint')}.{kept}")
    else:
        output.note(f"{output.NOT_APPLIED} Stop the job first.")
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
