"""`ray-ckpt cp`."""

from ...core.units import human_size, some
from ...store.catalog import StoredCheckpoint
from ...store.checkpoints import CheckpointStore
from ...store.copies import copying
from .. import bars, output
from ..exits import Exit


def cp(
    store: CheckpointStore, found: StoredCheckpoint | None, to: CheckpointStore, *, quick: bool, as_json: bool
) -> Exit:
    planned = copying.plan(store.owner()[0], found and store.in_run(found))
    total = sum(each.contents.size for each in planned.values() if each.usable)
    try:
        with bars.bar("Copying", total * (1 if quick else 2)) as progress:
            result = store.copy(to, found, quick=quick, progress=progress)
    except KeyboardInterrupt:
        output.note("Interrupted. Run the same command again to continue.")
        raise

    verified = not quick and all(each.status == "committed" for each in planned.values())
    if not quick and not verified:
        output.warn("Ray itself stored some of these, so they have no hashes, and only their sizes were checked.")
    if result.deleted:
        output.note(f"The job's retention deleted {some(result.deleted)} meanwhile.")
    if result.left:
        output.note(f"Not copied, as they are not this run's checkpoints or records: {some(result.left)}.")
    size, there = human_size(sum(result.copied.values())), len(result.present)
    already = f" {output.count(there, 'folder')} had been copied before." if there else ""
    output.note(f"Copied {output.count(len(result.copied), 'folder')} ({size}{', verified' * verified}).{already}")
    if as_json:
        lists = {
            key: [{"path": path, "size": size} for path, size in getattr(result, key).items()]
            for key in ("copied", "present")
        }
        output.data(vars(result) | lists | {"verified": verified})
    else:
        output.line(result.uri)
    return Exit.OK
