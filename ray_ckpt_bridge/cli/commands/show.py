"""`ray-ckpt show` and `diff`: print one manifest, or the differences between two."""

from typing import Annotated, Any

import typer

from ...core.errors import ConfigurationError
from ...core.units import human_size
from ...store import origin
from ...store.checkpoints import CheckpointStore
from ...store.selection.selector import Selector
from .. import facts, output, runs
from ..options import Best, Endpoint, Export, Json, Kept, Profile, Run, Stage, Step

_ORIGINS = {"base": "Base model", "start": "Started from"}
_KINDS = {"facts": "fact", "model": "model", "arguments": "argument", "versions": "version", "metrics": "metric"}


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
) -> None:
    """Show a checkpoint's files, versions and arguments.

    Takes the latest checkpoint unless an option names another.
    """
    selector = Selector(step, best, export, kept, stage)
    _, found = runs.choose(CheckpointStore(run, endpoint_url=endpoint_url, profile=profile), selector)
    manifest, is_ours = found.contents, found.status == "committed"
    details = facts.summary(found) | {
        "attempt": manifest.attempt if is_ours else None,
        "world_size": manifest.world_size,
        "max_steps": manifest.max_steps or None,
        "finished": manifest.finished,
        "best_step": manifest.best_step,
        "base": origin.recorded(manifest, "base"),
        "start": origin.recorded(manifest, "start"),
        "model": manifest.model,
        "versions": manifest.versions,
        "arguments": manifest.arguments,
        "files": [
            {"path": entry.path, "size": entry.size, "rank": entry.rank if is_ours else None}
            for entry in sorted(manifest.files, key=lambda entry: entry.path)
        ],
    }
    if as_json:
        output.data(details)
    else:
        _print(details)


def _print(details: dict[str, Any]) -> None:
    value = facts.value
    output.table(
        None,
        [
            ["Checkpoint", details["uri"]],
            ["Step", value(details["step"]) + (f" of {details['max_steps']}" if details["max_steps"] else "")],
            ["Stage", value(details["stage"])],
            ["Status", facts.status(details["status"])],
            ["Saved", f"{details['time']} ({facts.age(details['time'])} ago)"],
            ["Size", f"{human_size(details['size'])} in {output.count(len(details['files']), 'file')}"],
            ["Layout", f"{details['layout']}, {output.count(details['world_size'], 'rank')}"],
            ["Attempt", value(details["attempt"])],
            ["Resumable", "yes" if details["resumable"] else "no"],
            ["Finished", "yes" if details["finished"] else "no"],
            ["Best step", value(details["best_step"])],
            *([title, _source(details[key])] for key, title in _ORIGINS.items() if details[key]),
        ],
    )
    files = [[file["path"], human_size(file["size"]), value(file["rank"])] for file in details["files"]]
    metrics = [[key, value(item), value(details["metric_steps"].get(key))] for key, item in details["metrics"].items()]
    _section(["FILE", "SIZE", "RANK"], files, right=(1, 2))
    _section(["METRIC", "VALUE", "AT STEP"], metrics, right=(2,))
    for key, title in (("model", "MODEL"), ("versions", "LIBRARY"), ("arguments", "ARGUMENT")):
        rows = [[name, str(item)] for name, item in sorted(details[key].items())]
        _section([title, "VERSION" if key == "versions" else "VALUE"], rows)


def _source(record: dict[str, Any]) -> str:
    what = f"export {record['export']}" if record.get("export") else f"step {facts.value(record.get('step'))}"
    return f"{what} of {record['run']}"


def _section(header: list[str], rows: list[list[str]], right: tuple[int, ...] = ()) -> None:
    if rows:
        output.line()
        output.table(header, rows, right)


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
) -> None:
    """Compare two checkpoints by their manifests.

    A run stands for its latest checkpoint. One --step means that step in both runs, or within one run, that step
    against the latest.
    """
    steps, stages = steps or [], stages or []
    if max(len(steps), len(stages)) > 2 or not (other or steps or len(stages) == 2):
        raise ConfigurationError("Name two checkpoints, as in `diff RUN OTHER` or `diff RUN --step 500 --step 1000`.")
    each_step = [*steps, *(steps if other else ()), None, None]
    each_stage = [*stages, *stages, None, None]
    first, second = (
        runs.choose(CheckpointStore(uri, endpoint_url=endpoint_url, profile=profile), Selector(step, stage=stage))[1]
        for uri, step, stage in zip([run, other or run], each_step, each_stage, strict=False)
    )
    found = CheckpointStore.diff(first, second)
    if as_json:
        output.data({"first": first.uri, "second": second.uri, "same": not found, **vars(found)})
        return
    output.note(f"First: {first.uri}")
    output.note(f"Second: {second.uri}")
    rows = [
        [kind, name, *_distinguishable(*pair)]
        for key, kind in _KINDS.items()
        for name, pair in getattr(found, key).items()
    ]
    for path, sizes in found.files.items():
        rows.append(["file", path, *("-" if size is None else human_size(size) for size in sizes)])
    rows += [["file", path, "no hashes to compare", ""] for path in found.unknown]
    if rows:
        output.table(["DIFFERS", "NAME", "FIRST", "SECOND"], rows)
    else:
        output.note("They have the same files, arguments, versions and metrics.")


def _distinguishable(first: Any, second: Any) -> list[str]:
    short = [facts.value(first), facts.value(second)]
    return short if short[0] != short[1] else [repr(first), repr(second)]
