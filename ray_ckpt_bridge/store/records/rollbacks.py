"""The objects below `rollbacks/`. Each is written once, and the last says which checkpoints are set aside."""

import json
import re
from collections.abc import Collection
from dataclasses import asdict, dataclass
from typing import Any, get_origin

from ...core import names
from ...core.errors import DamagedCheckpointError
from ..backends.backend import join
from ..transfer.remote import Remote

_NAME = re.compile(r"\d{6}\.json", re.ASCII)
_MAX_BYTES = 256 << 20


@dataclass(frozen=True)
class Record:
    time: str
    attempt: int  # the newest at that time
    step: int
    stage: int
    checkpoint: str  # the folder that it made the newest
    before: str  # the folder that was the newest
    undo: bool
    set_aside: dict[str, Any]  # all folders that now are, each with the metrics under which Ray listed it, or null


def keys(run: Remote) -> list[str]:
    return [join(names.ROLLBACKS, name) for name in sorted(run.children(names.ROLLBACKS)) if _NAME.fullmatch(name)]


def read_all(run: Remote) -> list[Record]:
    return [record for key in keys(run) if (record := run.load(key, _MAX_BYTES, _parse))]


def set_aside(run: Remote, children: Collection[str] | None = None) -> dict[str, Any]:
    """`children` is the run's listing, if the caller has it: most runs then need no request."""
    if children is not None and names.ROLLBACKS not in children:
        return {}
    last = [run.load(key, _MAX_BYTES, _parse) for key in keys(run)[-1:]]
    return last[0].set_aside if last and last[0] else {}


def add(run: Remote, record: Record) -> None:
    number = max((int(key[-11:-5]) for key in keys(run)), default=0) + 1
    run.write(join(names.ROLLBACKS, f"{number:06d}.json"), json.dumps(asdict(record)).encode())


def _parse(data: bytes, where: str) -> Record:
    """Without its record a resume would take the very checkpoints that were given up, so damage is an error."""
    try:
        body = json.loads(data)
        kinds: dict[str, Any] = Record.__annotations__
        values = {name: body[name] for name in kinds}
        if all(isinstance(values[name], get_origin(kind) or kind) for name, kind in kinds.items()):
            return Record(**values)
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise DamagedCheckpointError(
        f"{where} is unreadable, so it is not known which checkpoints a rollback has set aside. Delete that object, "
        "and run `ray-ckpt rollback` again."
    )
