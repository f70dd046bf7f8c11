"""The commands and their options. Each imports its work when it runs, so that `--help` stays quick."""

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Annotated

import typer

from ..core.errors import ConfigurationError
from ..store.selection.selector import Selector
from . import output
from .options import Best, Endpoint, Export, Force, Json, Kept, Profile, Quick, Run, Stage, Step, Unread, Yes

if TYPE_CHECKING:
    from ..store.checkpoints import CheckpointStore

app = typer.Typer(
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog="Exit codes: 0 success, 1 damage, 2 wrong usage, 3 no such run, step or export, 4 the store refused or "
    "is out of reach, 5 local disk, 6 written by a newer release.",
)


def _print_version(asked: bool) -> None:
    if asked:
        from ..store.installed import installed_versions

        output.line(f"ray-ckpt {installed_versions().get('ray-ckpt-bridge', '(not installed)')}")
        raise typer.Exit


@app.callback()
def before_any_command(
    context: typer.Context,
    as_json: Json = False,
    endpoint_url: Endpoint = None,
    profile: Profile = None,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """See, check, fetch and look after the checkpoints of a Ray Train run, with no cluster running."""
    # As with `aws`, these may stand before the command or after it.
    shared = {"as_json": as_json, "endpoint_url": endpoint_url, "profile": profile}
    context.default_map = {str(context.invoked_subcommand): {name: value for name, value in shared.items() if value}}


@app.command()
def ls(
    run: Run,
    stage: Stage = None,
    total: Annotated[bool, typer.Option("--total", help="Add up the run's bytes instead, by what they hold.")] = False,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Print each new commit, until the run ends.")] = False,
    as_json: Json = False,
    endpoint_url: Endpoint = None,
    profile: Profile = None,
) -> int:
    """List a run's checkpoints, or the runs in a storage_path."""
    from .commands import ls

    if total and (follow or stage is not None):
        raise ConfigurationError("--total is of the whole run as it is now. Leave out --follow and --stage.")
    with _opened(run, endpoint_url, profile) as store:
        if total:
            return ls.total(store, as_json=as_json)
        return (ls.follow if follow else ls.ls)(store, stage, as_json=as_json)


@app.command()
def show(
    run: Run,
    step: Step = None,
    best: Best = False,
    export: Export = None,
    kept: Kept = None,
    stage: Stage = None,
    as_json: Json = False,
    endpoint_url: Endpoint = None,
    profile: Profile = None,
) -> int:
    """Show a checkpoint's files, versions and arguments.

    Takes the latest checkpoint unless an option names another.
    """
    from . import places
    from .commands.show import show

    selector = Selector(step, best, export, kept, stage)
    with _opened(run, endpoint_url, profile) as store:
        return show(places.choose(store, selector)[1], as_json=as_json)


@app.command()
def verify(
    run: Run,
    step: Step = None,
    kept: Kept = None,
    stage: Stage = None,
    quick: Quick = False,
    as_json: Json = False,
    endpoint_url: Endpoint = None,
    profile: Profile = None,
) -> int:
    """Check every checkpoint, kept copy and export against its hashes.

    Streams the files, and uses no disk. Exits 1 on damage.
    """
    from .commands.verify import verify

    selector = Selector(step, kept=kept, stage=stage)
    with _opened(run, endpoint_url, profile) as store:
        return verify(store, selector, quick=quick, as_json=as_json)


@app.command()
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
) -> int:
    """Download a checkpoint into DIR, verified.

    Takes the latest checkpoint unless an option names another. Run it again to continue an interrupted pull.
    """
    from ..store.arguments import local_folder
    from . import places
    from .commands.pull import pull

    selector = Selector(step, best, export, kept, stage)
    to = local_folder(folder, "In `ray-ckpt pull RUN DIR`, DIR")
    with _opened(run, endpoint_url, profile) as store:
        source, checkpoint = places.choose(store, selector)
        return pull(source, checkpoint, to, weights_only=weights_only, force=force, as_json=as_json)


@app.command()
def keep(
    run: Run,
    step: Step = None,
    best: Best = False,
    stage: Stage = None,
    name: Annotated[str | None, typer.Option("--as", metavar="NAME", help="Its name; step-N by default.")] = None,
    quick: Unread = False,
    as_json: Json = False,
    endpoint_url: Endpoint = None,
    profile: Profile = None,
) -> int:
    """Copy a checkpoint beyond retention. Safe beside a live job.

    Takes the latest checkpoint unless an option names another. Run it again to continue an interrupted copy.
    """
    from . import places
    from .commands.keep import keep

    selector = Selector(step, best, stage=stage)
    with _opened(run, endpoint_url, profile) as store:
        return keep(*places.choose(store, selector), name, quick=quick, as_json=as_json)


@app.command()
def cp(
    run: Run,
    destination: Annotated[str, typer.Argument(metavar="DST", help="The new <storage_path>/<run name>.")],
    step: Step = None,
    best: Best = False,
    export: Export = None,
    kept: Kept = None,
    stage: Stage = None,
    quick: Unread = False,
    to_endpoint_url: Annotated[
        str | None, typer.Option("--to-endpoint-url", metavar="URL", help="The S3 endpoint of DST, if it differs.")
    ] = None,
    to_profile: Annotated[
        str | None, typer.Option("--to-profile", metavar="NAME", help="The profile for DST, if it differs.")
    ] = None,
    as_json: Json = False,
    endpoint_url: Endpoint = None,
    profile: Profile = None,
) -> int:
    """Copy a run or one checkpoint, verified. Safe beside a live job.

    DST becomes a run that a job can resume. Run it again to continue, or to bring the copy up to date.
    """
    from ..store.checkpoints import CheckpointStore
    from . import places
    from .commands.cp import cp

    selector = Selector(step, best, export, kept, stage)
    has_its_own = to_profile is not None or "endpoint_override=" in destination
    to_endpoint_url = to_endpoint_url or (None if has_its_own else endpoint_url)
    to = CheckpointStore(destination, endpoint_url=to_endpoint_url, profile=to_profile or profile)
    with _opened(run, endpoint_url, profile) as store:
        if not selector.is_newest or store.only or store.owner()[1]:
            return cp(*places.choose(store, selector), to, quick=quick, as_json=as_json)
        return cp(places.narrowed(store), None, to, quick=quick, as_json=as_json)


@app.command()
def diff(
    run: Run,
    other: Annotated[str | None, typer.Argument(metavar="[OTHER]", help="The second run or checkpoint.")] = None,
    steps: Annotated[
        list[int] | None, typer.Option("--step", metavar="N", help="Twice: the first's step, then the second's.")
    ] = None,
    stages: Annotated[
        list[int] | None, typer.Option("--stage", metavar="N", min=0, help="Once for both, or twice.")
    ] = None,
    as_json: Json = False,
    endpoint_url: Endpoint = None,
    profile: Profile = None,
) -> int:
    """Compare two checkpoints by their manifests.

    A run stands for its latest checkpoint. One --step means that step in both runs, or within one run, that step
    against the latest.
    """
    from . import places
    from .commands.diff import diff

    steps, stages = steps or [], stages or []
    if max(len(steps), len(stages)) > 2 or not (other or steps or len(stages) == 2):
        raise ConfigurationError("Name two checkpoints, as in `diff RUN OTHER` or `diff RUN --step 500 --step 1000`.")
    each_step = [*steps, *(steps if other else ()), None, None]
    each_stage = [*stages, *stages, None, None]
    found = []
    for uri, step, stage in zip([run, other or run], each_step, each_stage, strict=False):
        with _opened(uri, endpoint_url, profile) as store:
            found.append(places.choose(store, Selector(step, stage=stage))[1])
    return diff(*found, as_json=as_json)


@app.command()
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
) -> int:
    """Delete a checkpoint, a kept one, an export or a whole run.

    Leaves Ray's list right. Shows its plan, and changes nothing without --yes. Stop the job first.
    """
    from . import places
    from .commands.rm import rm

    with _opened(run, endpoint_url, profile) as store:
        store = places.narrowed(store)
        plan = store.remove(step, stage=stage, kept=kept, export=export, everything=everything, dry_run=True)
        return rm(store, plan, yes=yes, force=force, as_json=as_json)


@app.command()
def gc(
    run: Run, yes: Yes = False, as_json: Json = False, endpoint_url: Endpoint = None, profile: Profile = None
) -> int:
    """Remove abandoned uploads and copies. Safe beside a live job.

    Shows its plan, and changes nothing without --yes.
    """
    from .commands.gc import gc

    with _opened(run, endpoint_url, profile) as store:
        return gc(store, yes=yes, as_json=as_json)


@app.command()
def repair(
    run: Run,
    yes: Yes = False,
    quick: Quick = False,
    force: Force = False,
    as_json: Json = False,
    endpoint_url: Endpoint = None,
    profile: Profile = None,
) -> int:
    """Mend Ray's list of checkpoints. Stop the job first.

    Takes lost and damaged checkpoints off the list, or rebuilds it. Shows its plan, and changes nothing
    without --yes.
    """
    from .commands.repair import repair

    with _opened(run, endpoint_url, profile) as store:
        return repair(store, yes=yes, quick=quick, force=force, as_json=as_json)


@app.command()
def doctor(
    uri: Annotated[str, typer.Argument(metavar="URI", help="The storage_path, as an s3:// URI or a path.")],
    as_json: Json = False,
    endpoint_url: Endpoint = None,
    profile: Profile = None,
) -> int:
    """Try the storage and check the installed versions.

    Tries each operation that a run needs under URI, and cleans up. Exits 1 on an error, and 0 on warnings alone.
    """
    from .commands.doctor import doctor

    with _opened(uri, endpoint_url, profile) as store:
        return doctor(store, as_json=as_json)


def _opened(uri: str, endpoint_url: str | None, profile: str | None) -> "AbstractContextManager[CheckpointStore]":
    from .places import opened

    return opened(uri, endpoint_url, profile)
