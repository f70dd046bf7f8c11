"""`ray-ckpt diff`."""

from typing import Any

from ...core.units import human_size
from ...store.catalog import StoredCheckpoint
from ...store.checkpoints import CheckpointStore
from .. import facts, output
from ..exits import Exit

_KINDS = {"facts": "fact", "model": "model", "arguments": "argument", "versions": "version", "metrics": "metric"}


def diff(first: StoredCheckpoint, second: StoredCheckpoint, *, as_json: bool) -> Exit:
    found = CheckpointStore.diff(first, second)
    if as_json:
        output.data({"first": first.uri, "second": second.uri, "same": not found, **vars(found)})
        return Exit.OK
    output.note(f"First: {first.uri}")
    output.note(f"Second: {second.uri}")
    rows = [
        [kind, name, *_told_apart(*pair)] for key, kind in _KINDS.items() for name, pair in getattr(found, key).items()
    ]
    for path, sizes in found.files.items():
        rows.append(["file", path, *("-" if size is None else human_size(size) for size in sizes)])
    rows += [["file", path, "no hashes to compare", ""] for path in found.unknown]
    if rows:
        output.table(["DIFFERS", "NAME", "FIRST", "SECOND"], rows)
    else:
        output.note("They have the same files, arguments, versions and metrics.")
    return Exit.OK


def _told_apart(first: Any, second: Any) -> list[str]:
    short = [facts.value(first), facts.value(second)]
    return short if short[0] != short[1] else [repr(first), repr(second)]
