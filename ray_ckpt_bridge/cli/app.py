"""The commands and their options. Each imports its work when it runs, so that `--help` stays quick."""

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Annotated

import typer

from ..core.errors import ConfigurationError
from . import output

if TYPE_CHECKING:
    from ..store.checkpoints import CheckpointStore

app = typer.Typer(
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog="Exit codes: 0 success, 1 damage, 2 wrong usage, 3 no such run, step or export, 4 the store refused or "
    "is out of reach, 5 local disk, 6 written by a newer release.",
)

Run = Annotated[
    str,
    typer.Argument(
        metavar="RUN", help="<storage_path>/<run name> as an s3:// URI or a path, or one checkpoint's folder."
    ),
]
Step = Annotated[int | None, typer.Option("--step", metavar="N", help="The checkpoint of this step.")]
Best = Annotated[bool, typer.Option("--best", help="The checkpoint that `ls` marks as best.")]
Export = Annotated[str | None, typer.Option("--export", metavar="NAME", help="The newest export of this name.")]
Quick = Annotated[bool, typer.Option("--quick", help="Check sizes only, and read no file.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Carry out the plan.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Endpoint = Annotated[str | None, typer.Option("--endpoint-url", metavar="URL", help="The S3 endpoint, if not AWS.")]
Profile = Annotated[str | None, typer.Option("--profile", metavar="NAME", help="A profile in the AWS config files.")]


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
    """See, check and fetch the checkpoints of a Ray Train run, with no cluster running."""
    # As with `aws`, these may stand before the command or after it.
    shared = {"as_json": as_json, "endpoint_url": endpoint_url, "profile": profile}
    context.default_map = {str(context.invoked_subcommand): {name: value for name, value in shared.items() if value}}


@app.command()
def ls(run: Run, as_json: Json = False, endpoint_url: Endpoint = None, profile: Profile = None) -> int:
    """List a run's checkpoints, or the runs in a storage_path."""
    from .commands.ls import ls

    with _opened(run, endpoint_url, profile) as store:
        return ls(store, as_json=as_json)


@app.command()
def show(
    run: Run,
    step: Step = None,
    best: Best = False,
    export: Export = None,
    as_json: Json = False,
    endpoint_url: Endpoint = None,
    profile: Profile = None,
) -> int:
    """Show a checkpoint's files, versions and arguments.

    Takes the latest checkpoint unless an option names another.
    """
    from . import places
    from .commands.show import show

    _at_most_one(step, best, export)
    with _opened(run, endpoint_url, profile) as store:
        return show(places.choose(store, step, best, export)[1], as_json=as_json)


@app.command()
def verify(
    run: Run,
    step: Step = None,
    quick: Quick = False,
    as_json: Json = False,
    endpoint_url: Endpoint = None,
    profile: Profile = None,
) -> int:
    """Check every checkpoint and export against its hashes.

    Streams the files, and uses no disk. Exits 1 on damage.
    """
    from .commands.verify import verify

    with _opened(run, endpoint_url, profile) as store:
        return verify(store, step, quick=quick, as_json=as_json)


@app.command()
def pull(
    run: Run,
    folder: Annotated[str, typer.Argument(metavar="DIR", help="The local folder to fill.")],
    step: Step = None,
    best: Best = False,
    export: Export = None,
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

    _at_most_one(step, best, export)
    to = local_folder(folder, "In `ray-ckpt pull RUN DIR`, DIR")
    with _opened(run, endpoint_url, profile) as store:
        source, checkpoint = places.choose(store, step, best, export)
        return pull(source, checkpoint, to, weights_only=weights_only, force=force, as_json=as_json)


@app.command()
def gc(
    run: Run, yes: Yes = False, as_json: Json = False, endpoint_url: Endpoint = None, profile: Profile = None
) -> int:
    """Remove abandoned uploads. Safe beside a live job.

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
        return repair(store, yes=yes, quick=quick, as_json=as_json)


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


def _at_most_one(step: int | None, best: bool, export: str | None) -> None:
    if (step is not None) + best + (export is not None) > 1:
        raise ConfigurationError("Give only one of --step, --best and --export.")
