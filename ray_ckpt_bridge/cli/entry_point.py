"""Run a command, and turn whatever stops it into one message and an exit code."""

import logging
import os
import sys
from collections.abc import Iterator, Sequence
from typing import NoReturn

from ..core.errors import BridgeError
from ..core.log import logger
from ..core.secrets.redaction import redacted
from . import output
from .app import app
from .exits import Exit, code_for

PROGRAM = "ray-ckpt"
DEBUG = "RAY_CKPT_DEBUG"


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")  # a name that the locale cannot spell is no crash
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
            raise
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
    """The store's own warnings quote stored names too."""
    record.msg, record.args = output.for_stderr(record.getMessage()), None
    return True
