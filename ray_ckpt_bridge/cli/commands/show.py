"""`ray-ckpt show`."""

from typing import Any

from ...core.units import human_size
from ...store import origin
from ...store.catalog import StoredCheckpoint
from .. import facts, output
from ..exits import Exit

_ORIGINS = {"base": "Base model", "start": "Started from"}


def show(found: StoredCheckpoint, *, as_json: bool) -> Exit:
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
    return Exit.OK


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
