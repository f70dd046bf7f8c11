"""Progress bars, on a terminal only."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ..store.transfer.remote import Progress, no_progress


@contextmanager
def bar(label: str, total: int) -> Iterator[Progress]:
    """Yields a callback that takes the bytes moved, from any thread."""
    # Asked here, because Rich takes FORCE_COLOR to mean a terminal, and CI logs would fill with bars.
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
