"""Everything that is printed: data on stdout, messages and progress on stderr. Control characters are escaped."""

import json
import os
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TextIO

from ..core.manifest import plain
from ..core.secrets.redaction import redacted
from ..store.transfer.remote import Progress, no_progress

_closed: list[TextIO] = []


class Styled(NamedTuple):
    text: str
    style: str


Cell = str | Styled


def as_text(text: str) -> str:
    """Escape whatever a terminal would act on: escape codes, line breaks, changes of text direction."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def for_stderr(text: str) -> str:
    """Messages may quote what was typed, and a URI can hold a login."""
    return as_text(redacted(text))


def line(text: str = "") -> None:
    _write(sys.stdout, [[Styled(as_text(text), "")]])


def note(text: str) -> None:
    _write(sys.stderr, [[Styled(for_stderr(text), "")]])


def warn(text: str) -> None:
    _write(sys.stderr, [[Styled("warning: ", "yellow"), Styled(for_stderr(text), "")]])


def error(text: str) -> None:
    _write(sys.stderr, [[Styled("error: ", "bold red"), Styled(for_stderr(text), "")]])


def data(value: Any, indent: int | None = 2) -> None:
    """Strict JSON in ASCII."""
    with _unless_closed(sys.stdout):
        sys.stdout.write(json.dumps(plain(value), indent=indent, allow_nan=False) + "\n")


def table(header: Sequence[str] | None, rows: Sequence[Sequence[Cell]], right: Collection[int] = ()) -> None:
    """One line a row, so that nothing is cut off and `grep` works. `right` lists right-aligned columns."""
    from rich.cells import cell_len

    titles = [[Styled(title, "bold") for title in header]] if header else []
    cells = [[_safe(cell) for cell in row] for row in [*titles, *rows]]
    widths = [max(cell_len(cell.text) for cell in column) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        while row and not row[-1].text:
            row.pop()
        pieces = []
        for index, (text, style) in enumerate(row):
            padding, is_last = " " * (widths[index] - cell_len(text)), index == len(row) - 1
            text = padding + text if index in right else text if is_last else text + padding
            pieces.append(Styled(text if is_last else text + "  ", style))
        lines.append(pieces)
    _write(sys.stdout, lines)


@contextmanager
def progress_bar(label: str, total: int, on_interrupt: str = "") -> Iterator[Progress]:
    """Yields a callback for the bytes moved. `on_interrupt` tells the user how to continue after Ctrl-C."""
    try:
        with _bar(label, total) as advance:
            yield advance
    except KeyboardInterrupt:
        if on_interrupt:
            note(f"Interrupted. {on_interrupt}")
        raise


@contextmanager
def _bar(label: str, total: int) -> Iterator[Progress]:
    # Not left to Rich, which takes FORCE_COLOR to mean a terminal, and CI logs would fill with bars.
    if not total or not sys.stderr.isatty():
        yield no_progress
        return
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(file=sys.stderr, markup=False, emoji=False, highlight=False),
        redirect_stdout=False,
        transient=True,
    ) as display:
        task = display.add_task(label, total=total)
        yield lambda size: display.advance(task, size) if size else None


def reader_has_left() -> bool:
    """Whether stdout was a pipe that has been closed."""
    return sys.stdout in _closed


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _safe(cell: Cell) -> Styled:
    return Styled(as_text(cell), "") if isinstance(cell, str) else Styled(as_text(cell.text), cell.style)


def _write(stream: TextIO, lines: Sequence[Sequence[Styled]]) -> None:
    with _unless_closed(stream):
        if not stream.isatty():
            stream.write("".join("".join(piece.text for piece in pieces) + "\n" for pieces in lines))
            return
        from rich.console import Console
        from rich.segment import Segment, Segments
        from rich.style import Style

        segments = []
        for pieces in lines:
            segments += [Segment(text, Style.parse(style) if style else None) for text, style in pieces]
            segments.append(Segment.line())
        Console(file=stream).print(Segments(segments), crop=False)


@contextmanager
def _unless_closed(stream: TextIO) -> Iterator[None]:
    """When a reader such as `head` leaves, the command still finishes and its exit code stays true."""
    try:
        yield
        stream.flush()
    except BrokenPipeError:
        _closed.append(stream)
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
