"""`ray-ckpt report`."""

from pathlib import Path
from typing import Annotated

import typer

from ...core.errors import ConfigurationError, LocalDiskError
from ...store.checkpoints import CheckpointStore
from .. import facts, output, report_text, runs
from ..options import Endpoint, Json, Profile, Run


def report(
    run: Run,
    html: Annotated[
        str | None, typer.Option("--html", metavar="FILE", help="Also write a page, with a timeline and the loss.")
    ] = None,
    as_json: Json = False,
    endpoint_url: Endpoint = None,
    profile: Profile = None,
) -> None:
    """Show a run's attempts, why each ended, and where the time went."""
    if html is not None:
        if not html.strip() or "://" in html:
            raise ConfigurationError("--html takes the path of a local file, such as report.html.")
        try:
            from .. import report_page
        except ImportError as error:
            raise ConfigurationError(f"--html needs Matplotlib ({error}). Install it: pip install matplotlib") from None
    found = runs.narrowed(CheckpointStore(run, endpoint_url=endpoint_url, profile=profile)).report()
    if html is not None:
        try:
            Path(html).expanduser().write_text(report_page.render(found), "utf-8", "backslashreplace")
        except OSError as error:
            raise LocalDiskError(
                f"Could not write {html}: {error.strerror}. Name a file in a folder that exists."
            ) from None
        output.note(f"Wrote {html}.")
    if as_json:
        output.data(vars(found))
        return

    output.line(found.uri)
    output.line(report_text.headline(found))
    if rows := [report_text.attempt_row(each) for each in found.attempts]:
        output.line()
        cells: list[list[output.Cell]] = [[*row[:5], facts.status(row[5]), *row[6:8], _brief(row[8])] for row in rows]
        output.table(report_text.ATTEMPTS, cells, right=(0, 2, 3, 4, 6, 7))
    if rows := report_text.time_rows(found):
        output.line()
        output.table(["WHERE THE TIME WENT", "TIME", "SHARE"], rows, right=(1, 2))
    if remarks := report_text.remarks(found):
        output.line()
    for remark in remarks:
        output.line(remark)


def _brief(cause: str) -> output.Styled:
    """`--json` and the page have all of it."""
    text = " ".join(cause.split())
    return facts.status(text if len(text) <= 160 else f"{text[:157]}...")
