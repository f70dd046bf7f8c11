"""`ray-ckpt pull`, `keep` and `cp`: copy a checkpoint to a local folder, within its run, or to another run."""

from typing import Annotated

import typer

from ...core import layouts
from ...core.errors import DamagedCheckpointError
from ...core.units import human_size, some
from ...store.arguments import local_folder
from ...store.checkpoints import CheckpointStore
from ...store.copies import copying
from ...store.selection.selector import Selector
from .. import facts, output, runs
from ..options import Best, Endpoint, Export, Json, Kept, Profile, QuickCopy, Run, Stage, Step


def pull(
    run: Run,
    folder: Annotated[str, typer.Argument(metavar="DIR", help="The local folder to fill.")],
    step: Step = None,
    best: Best = False,
    export: Export = None,
    kept: Kept = None,
    stage: Stage = None,
    weights_only: Annotated[
        bool, typer.Option("--weights-only", help="Leave out training state, and merge sharded weights.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace files in DIR that are in the way.")] = False,
    as_json: Json = False,
    endpoint_url: Endpoint = None,
    profile: Profile = None,
) -> None:
    """Download a checkpoint into DIR, verified.

    Takes the latest checkpoint unless an option names another. Run it again to continue an interrupted pull.
    """
    from ...state import model_folder  # only here, so that `--help` stays quick

    selector = Selector(step, best, export, kept, stage)
    to = local_folder(folder, "In `ray-ckpt pull RUN DIR`, DIR")
    store, found = runs.choose(CheckpointStore(run, endpoint_url=endpoint_url, profile=profile), selector)
    sizes = {entry.path: entry.size for entry in found.contents.files}
    shards = layouts.weight_shards(sizes) if weights_only else []
    size = sum(sizes[path] for path in ({*layouts.for_inference(sizes), *shards} if weights_only else sizes))
    again = f"Pull {found.label} into the same folder to continue."
    try:
        with output.progress_bar(f"Pulling {found.label}", size, again) as progress:
            model_folder.fill(store, found, to, weights_only=weights_only, overwrite=force, progress=progress)
            base = model_folder.add_base(store, found, to, overwrite=force, progress=progress)
    except DamagedCheckpointError as error:
        raise DamagedCheckpointError(
            f"{found.label[0].upper()}{found.label[1:]} is damaged: {str(error).rstrip('.')}. `ray-ckpt verify` "
            "shows which checkpoints are intact, and --step picks one."
        ) from error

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


def keep(
    run: Run,
    step: Step = None,
    best: Best = False,
    stage: Stage = None,
    name: Annotated[str | None, typer.Option("--as", metavar="NAME", help="Its name; step-N by default.")] = None,
    quick: QuickCopy = False,
    as_json: Json = False,
    endpoint_url: Endpoint = None,
    profile: Profile = None,
) -> None:
    """Copy a checkpoint beyond retention. Safe beside a live job.

    Takes the latest checkpoint unless an option names another. Run it again to continue an interrupted copy.
    """
    selector = Selector(step, best, stage=stage)
    store, found = runs.choose(CheckpointStore(run, endpoint_url=endpoint_url, profile=profile), selector)
    size = found.contents.size
    again = f"Keep {found.label} again to continue."
    with output.progress_bar(f"Keeping {found.label}", size * (1 if quick else 2), again) as progress:
        copy = store.keep(found, name, quick=quick, progress=progress)
    output.note(f"Kept {found.label} as {copy.kept} ({human_size(size)}{'' if quick else ', verified'}).")
    if as_json:
        identity = {"step": copy.step, "stage": copy.stage, "kept": copy.kept, "name": copy.name, "uri": copy.uri}
        output.data(identity | {"size": size, "verified": not quick})
    else:
        output.line(copy.uri)


def cp(
    run: Run,
    destination: Annotated[str, typer.Argument(metavar="DST", help="The new <storage_path>/<run name>.")],
    step: Step = None,
    best: Best = False,
    export: Export = None,
    kept: Kept = None,
    stage: Stage = None,
    quick: QuickCopy = False,
    to_endpoint_url: Annotated[
        str | None, typer.Option("--to-endpoint-url", metavar="URL", help="The S3 endpoint of DST, if it differs.")
    ] = None,
    to_profile: Annotated[
        str | None, typer.Option("--to-profile", metavar="NAME", help="The profile for DST, if it differs.")
    ] = None,
    as_json: Json = False,
    endpoint_url: Endpoint = None,
    profile: Profile = None,
) -> None:
    """Copy a run or one checkpoint, verified. Safe beside a live job.

    DST becomes a run that a job can resume. Run it again to continue, or to bring the copy up to date.
    """
    selector = Selector(step, best, export, kept, stage)
    has_own_endpoint = to_profile is not None or "endpoint_override=" in destination
    to_endpoint_url = to_endpoint_url or (None if has_own_endpoint else endpoint_url)
    to = CheckpointStore(destination, endpoint_url=to_endpoint_url, profile=to_profile or profile)
    store = CheckpointStore(run, endpoint_url=endpoint_url, profile=profile)
    is_whole_run = selector.is_newest and not (store.only or store.owner()[1])
    store, found = (runs.narrowed(store), None) if is_whole_run else runs.choose(store, selector)
    planned = copying.plan(store.owner()[0], found and store.in_run(found))
    total = sum(each.contents.size for each in planned.values() if each.usable)
    again = "Run the same command again to continue."
    with output.progress_bar("Copying", total * (1 if quick else 2), again) as progress:
        result = store.copy(to, found, quick=quick, progress=progress)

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
        lists = {"copied": facts.sizes(result.copied), "present": facts.sizes(result.present)}
        output.data(vars(result) | lists | {"verified": verified})
    else:
        output.line(result.uri)
