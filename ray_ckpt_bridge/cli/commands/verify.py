"""`ray-ckpt verify`."""

from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

from ...core.errors import DamagedCheckpointError
from ...core.units import human_size
from ...store.catalog import StoredCheckpoint
from ...store.checkpoints import CheckpointStore
from ...store.records import ray_list
from ...store.selection import choice, history
from ...store.selection.selector import Selector
from ...store.transfer.remote import Progress
from .. import facts, output, runs
from ..exits import Exit
from ..options import Endpoint, Json, Kept, Profile, Quick, Run, Stage, Step


class _Target(NamedTuple):
    store: CheckpointStore
    found: StoredCheckpoint
    export: str | None = None


def verify(
    run: Run,
    step: Step = None,
    kept: Kept = None,
    stage: Stage = None,
    quick: Quick = False,
    as_json: Json = False,
    endpoint_url: Endpoint = None,
    profile: Profile = None,
) -> Exit:
    """Check every checkpoint, kept copy and export against its hashes.

    Streams the files, and uses no disk. Exits 1 on damage.
    """
    selector = Selector(step, kept=kept, stage=stage)
    store = runs.narrowed(CheckpointStore(run, endpoint_url=endpoint_url, profile=profile))
    is_whole_run = selector.is_newest and not store.only
    listed = store.listed_by_ray() or ()
    checkpoints = choice.kept_as(store, selector.kept) if selector.kept else history.every(store.list(), store.kept())
    if stage is not None:
        checkpoints = choice.in_stage(store, checkpoints, stage)
    targets = [_Target(store, found) for found in checkpoints if step in (None, found.step)]
    if is_whole_run:
        for name in store.exports():
            versions = store.export(name)
            targets += [_Target(versions, found, name) for found in versions.list()]
    if all(target.found.status == "incomplete" for target in targets):  # exit code 0 would mislead
        raise (targets[-1].found if targets else store.get(step, stage=stage)).never_committed()

    total = 0 if quick else sum(target.found.contents.size for target in targets if target.found.usable)
    with output.progress_bar("Verifying", total) as progress:
        results = [_check(target, listed, quick, progress) for target in targets]
    if is_whole_run:
        results += _check_ray_list(store)

    if as_json:
        output.data(results)
    else:
        _print(results)
    return _conclude(results, quick)


def _check(target: _Target, listed: Collection[str], quick: bool, progress: Progress) -> dict[str, Any]:
    store, found, export = target
    problems = store.verify(found, quick=quick, progress=progress)
    if not problems:
        result = "ok" if found.status == "committed" else "unverified"
    elif found.status == "incomplete":
        result = "incomplete"
    elif _was_deleted(store, found, listed):
        result, problems = "deleted", []
    else:
        result = "damaged"
    identity = {"step": found.step, "name": found.name, "uri": found.uri, "export": export, "size": found.size}
    identity |= {"stage": None if export else found.stage, "kept": found.kept}
    return identity | {"status": result, "problems": problems}


def _was_deleted(store: CheckpointStore, found: StoredCheckpoint, listed: Collection[str]) -> bool:
    """Whether a running job's retention deleted it meanwhile. Ray unlists a folder first, and then deletes it."""
    now = store.listed_by_ray()
    if found.name in (now or ()):
        return False
    return (found.name in listed and now is not None) or not store.remote.children(found.name)


def _check_ray_list(store: CheckpointStore) -> list[dict[str, Any]]:
    """Ray cannot start with an unreadable list, and without the list a lost checkpoint goes unnoticed."""
    try:
        ray_list.read(store.remote)
    except DamagedCheckpointError as error:
        uri = store.remote.uri(ray_list.FILE)
        identity = {"step": None, "name": ray_list.FILE, "uri": uri, "export": None, "size": None}
        identity |= {"stage": None, "kept": None}
        return [identity | {"status": "damaged", "problems": [str(error)]}]
    return []


def _print(results: list[dict[str, Any]]) -> None:
    rows = [
        [
            facts.value(result["step"]),
            "-" if result["size"] is None else human_size(result["size"]),
            facts.status(result["status"]),
            f"export {result['export']}: {result['name']}" if result["export"] else result["name"] or result["uri"],
        ]
        for result in results
    ]
    output.table(["STEP", "SIZE", "RESULT", "CHECKPOINT"], rows, right=(0, 1))


def _conclude(results: list[dict[str, Any]], quick: bool) -> Exit:
    for result in results:
        for problem in result["problems"] if result["status"] == "damaged" else ():
            output.error(problem if result["step"] is None else f"Step {result['step']} is damaged: {problem}")
    counts = Counter(result["status"] for result in results)
    words = [", ".join(f"{number} {status}" for status, number in counts.items()) + "."]
    if quick:
        words.append("Only sizes were checked.")
    if counts["unverified"]:
        words.append("Ray itself records no hashes or sizes to check against.")
    if counts["damaged"]:
        words.append("`ray-ckpt repair` takes damaged checkpoints off Ray's list.")
    output.note(" ".join(words))
    return Exit.DAMAGED if counts["damaged"] else Exit.OK
