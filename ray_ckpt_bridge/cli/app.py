"""The program: register the commands, run one, and turn whatever stops it into one message and an exit code."""

import logging
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from typing import Annotated, NoReturn

import typer

from ..core.errors import BridgeError
from ..core.log import logger
from ..core.secrets.redaction import redacted
from ..store.installed import installed_versions
from . import output
from .commands import cleanup, copies, doctor, ls, report, rollback, show, verify
from .exits import Exit, code_for
from .options import Endpoint, Json, Profile

PROGRAM = "ray-ckpt"
DEBUG = "RAY_CKPT_DEBUG"

app = typer.Typer(
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog="Exit codes: 0 success, 1 damage, 2 wrong usage, 3 no such run, step or export, 4 the store refused or "
    "is out of reach, 5 local disk, 6 written by a newer release.",
)


def _print_version(asked: bool) -> None:
    if asked:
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


for command in (
    ls.ls, show.show, verify.verify, copies.pull, copies.keep, copies.cp, show.diff, cleanup.rm, cleanup.gc,
    cleanup.repair, report.report, rollback.rollback, doctor.doctor,
):  # fmt: skip
    app.command()(command)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")  # a name that the locale cannot encode must not crash
    logger.addFilter(_as_text)
    try:
        sys.exit(_run(list(sys.argv[1:] if arguments is None else arguments) or ["--help"]))
    finally:
        logger.removeFilter(_as_text)


def _run(arguments: list[str]) -> int:
    try:
        return int(app(arguments, prog_name=PROGRAM, standalone_mode=False) or Exit.OK)
    except KeyboardInterrupt:
        return Exit.INTERRUPTED
    except Exception as error:
        # A usage error. Some Typer releases bring their own Click, so there is no one class to catch.
        if hasattr(error, "format_message"):
            command = getattr(getattr(error, "ctx", None), "command_path", PROGRAM)
            message, code = f"{error.format_message().rstrip('.')}. See `{command} --help`.", Exit.USAGE
        elif os.environ.get(DEBUG):
            for line in redacted(traceback.format_exc(), *_values(arguments)).splitlines():
                output.note(line)
            return code_for(error) if isinstance(error, BridgeError) else Exit.UNEXPECTED
        elif isinstance(error, BridgeError):
            message, code = str(error), code_for(error)
        else:
            message = f"Unexpected {type(error).__name__}: {error}. Set {DEBUG}=1 to see where it came from."
            code = Exit.UNEXPECTED
        output.error(redacted(message, *_values(arguments)))
        return code


def _values(arguments: list[str]) -> Iterator[str]:
    """Each piece of a command line that a message may quote."""
    for argument in arguments:
        yield from argument.split("=", 1) if argument.startswith("-") else [argument]


def _as_text(record: logging.LogRecord) -> bool:
    """Escape and redact the store's log messages, which quote stored names too."""
    record.msg, record.args = output.for_stderr(record.getMessage()), None
    return True
