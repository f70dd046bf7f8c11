"""`ray-ckpt ls`."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Annotated, Any

import typer

from ...core import names
from ...core.errors import ConfigurationError, DamagedCheckpointError, UnsupportedFormatError
from ...core.manifest import Manifest
from ...core.units import human_size, some
from ...store.checkpoints import CheckpointStore
from ...store.reports import report
from ...store.run_folder import is_run
from ...store.selection import choice, history, ranking
from .. import facts, output, runs
from ..options import Endpoint, Json, Profile, Run, Stage
from ..output import Cell, Styled

_COLUMNS = ["STAGE", "STEP", "AGE", "SIZE", "LAYOUT", "MARKS", "METRICS"]
_METRICS_SHOWN = 4
# Logged keys that describe the run's progress, not the model's quality.
_BOOKKEEPING = re.compile(r"step|epoch|learning_rate|grad_norm|total_flos|.*_(runtime|per_second|seen|time)")


def ls(
    run: Run,
    stage: Stage = None,
    total: Annotated[bool, typer.Option("--total", help="Add up the run's bytes instead, by what they hold.")] = False,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Print each new commit, until the run ends.")] = False,
    as_json: Json = False,
    endpoint_url: Endpoint = None,
    profile: Profile = None,
) -> None:
    """List a run's checkpoints, or the runs in a storage_path."""
    if total and (follow or stage is not None):
        raise ConfigurationError("--total is of the whole run as it is now. Leave out --follow and --stage.")
    store = CheckpointStore(run, endpoint_url=endpoint_url, profile=profile)
    if total:
        _total(store, as_json)
    elif follow:
        _follow(store, stage, as_json)
    else:
        _list(store, stage, as_json)


def _list(store: CheckpointStore, stage: int | None, as_json: bool) -> None:
    live, kept = store.list(), store.kept()
    checkpoints = history.every(live, kept)
    if not checkpoints:
        children = [] if store.only else store.remote.children()
        below = runs.trials_of(store, children) if is_run(children) else runs.runs_in(store, children)
        if (below and not is_run(children)) or len(below) > 1:
            return _list_runs(below, as_json)
        if below:
            return _list(next(iter(below.values())), stage, as_json)
        if not is_run(children):
            raise store.not_found()
        output.note(f"{store.uri} has no checkpoint yet.")

    # "Latest" and "best" refer to the whole run, even if only one of its checkpoints is shown.
    whole = history.current(store.run.list() if store.only else live, kept)
    has_stages = any(found.stage for found in checkpoints)
    if stage is not None:
        checkpoints = choice.in_stage(store, checkpoints, stage)
        whole = history.of_stage(history.merged(live, kept), stage)
    latest, best = choice.latest_of(whole), None
    with suppress(DamagedCheckpointError):  # then no row is marked best, and the damaged row says why
        best = ranking.best_of(whole)
    marks = {"latest": latest and latest.name, "best": best and best.name}
    rows = [facts.summary(found) | {mark: found.name == name for mark, name in marks.items()} for found in checkpoints]
    if as_json:
        output.data(rows)
        return
    if rows:
        cells = [_cells(row, found.manifest) for row, found in zip(rows, checkpoints, strict=True)]
        first = 0 if has_stages else 1
        output.table(_COLUMNS[first:], [row[first:] for row in cells], right=range(4 - first))
    for found in checkpoints:
        if found.status == "damaged":
            output.warn(str(found.problem))
    if aside := store.set_aside():
        steps = some(ours.step if (ours := names.parse(name)) else name for name in aside)
        output.note(f"Set aside by a rollback: {steps}. `ray-ckpt rollback RUN --to STEP` brings one back.")
    if exports := store.exports():
        output.note(f"Exports: {some(exports)}. Fetch one with `ray-ckpt pull RUN DIR --export NAME`.")


def _follow(store: CheckpointStore, stage: int | None, as_json: bool) -> None:
    """A line for each commit, as it comes."""

    def print_row(cells: Sequence[Cell]) -> None:
        stage, step, _, size, layout, marks, metrics = (cell if isinstance(cell, str) else cell.text for cell in cells)
        output.line(f"{stage:>5}  {step:>8}  {size:>8}  {layout:<12}  {' '.join(filter(None, [marks, metrics]))}")

    commits = runs.narrowed(store).follow()
    if not as_json:
        print_row([*_COLUMNS[:5], "", _COLUMNS[6]])
    for found in (found for found in commits if stage in (None, found.stage)):
        if as_json:
            output.data(facts.summary(found), indent=None)
        else:
            print_row(_cells(facts.summary(found), found.manifest))
        if output.reader_has_left():
            break


def _total(store: CheckpointStore, as_json: bool) -> None:
    run = runs.whole_run(store.owner()[0])
    usage = run.usage()
    sizes = vars(usage) | {"total": usage.total}
    if as_json:
        output.data({"uri": run.uri, **sizes})
    else:
        output.table(["SIZE", "OF"], [[human_size(size), kind] for kind, size in sizes.items()], right=(0,))
    if usage.garbage:
        output.note("`ray-ckpt gc` removes the garbage.")


def _cells(row: dict[str, Any], manifest: Manifest | None) -> list[Cell]:
    marks = [mark for mark in ("latest", "best") if row.get(mark)]
    if row["kept"]:
        marks.append(f"kept:{row['kept']}")
    if row["status"] != "committed":
        marks.append(row["status"])
    return [
        facts.value(row["stage"]),
        facts.value(row["step"]),
        facts.age(row["time"]),
        "-" if row["size"] is None else human_size(row["size"]),
        row["layout"] or "-",
        Styled(",".join(marks), facts.status(row["status"]).style),
        _headline(manifest) if manifest else "",
    ]


def _headline(manifest: Manifest) -> str:
    """The few metrics that tell checkpoints apart. Evaluations of earlier steps are left out."""
    keys = [
        key
        for key in manifest.metrics
        if not _BOOKKEEPING.fullmatch(key)
        and not (key.startswith("eval_") and manifest.metric_steps.get(key, manifest.step) != manifest.step)
    ]
    keys.sort(key=lambda key: (key != manifest.ranking.get("key"), key not in ("loss", "eval_loss")))
    shown = [f"{key:.60}={facts.value(manifest.metrics[key], 4):.40}" for key in keys[:_METRICS_SHOWN]]
    return " ".join(shown) + (f" (+{len(keys) - len(shown)})" if len(keys) > len(shown) else "")


def _list_runs(stores: dict[str, CheckpointStore], as_json: bool) -> None:
    with ThreadPoolExecutor(runs.READERS) as pool:
        rows = list(pool.map(_run_summary, stores, stores.values()))
    if as_json:
        output.data(rows)
        return
    cells: list[list[Cell]] = [
        [
            row["name"],
            str(row["checkpoints"]),
            facts.value(row["step"]),
            facts.age(row["time"]),
            facts.status(row["status"]),
        ]
        for row in rows
    ]
    output.table(["RUN", "CHECKPOINTS", "LATEST STEP", "AGE", "STATUS"], cells, right=(1, 2, 3))
    for row in rows:
        if row["problem"]:
            output.warn(row["problem"])


def _run_summary(name: str, run: CheckpointStore) -> dict[str, Any]:
    children = run.remote.children()
    if len(trials := runs.trials_of(run, children)) == 1:
        return _run_summary(name, *trials.values()) | {"uri": run.uri}
    latest, status, cause = None, "unknown", None
    problems: list[str] = []
    try:
        status, cause = report.status(run)
        latest = choice.latest(run, problems.append)
    except (DamagedCheckpointError, UnsupportedFormatError) as error:  # one bad run must not hide the others
        problems.append(str(error))
    return {
        "name": name,
        "uri": run.uri,
        "checkpoints": sum(map(names.is_checkpoint, children)),
        "step": latest.step if latest else None,
        "time": latest.contents.time if latest else None,
        "problem": problems[0] if problems else None,
        "status": status,
        "cause": cause,
    }
