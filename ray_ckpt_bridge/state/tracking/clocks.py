"""Tell a timestamp, which means nothing in another process, from an ordinary number."""

import re
import time
from datetime import datetime, timedelta
from typing import Any, NamedTuple

_STARTED = {"wall": time.time() - 3600, "monotonic": time.monotonic()}  # no timestamp of this job is older
_AHEAD = 30 * 86400  # seconds, up to which a value may be a deadline
_TIME = re.compile(r"time|clock|stamp|start|beg[ai]n|since|(^|_)(t\d?|ts|tic|at|now|last|prev)$", re.IGNORECASE)
_DEADLINE = re.compile(r"deadline|expir|until$|(stop|end|next|due)\w*_(at|time)$", re.IGNORECASE)


class Timestamp(NamedTuple):
    clock: str  # "wall", "nanoseconds" (of the wall clock) or "monotonic"
    ahead: float  # seconds; negative if it is past


def detect(name: str, value: Any, since: float | None = None) -> Timestamp | None:
    """`since` is a monotonic time after which the value was assigned.

    A monotonic clock counts from the node's boot, so its timestamps look like ordinary numbers. They are recognized by
    `since`, or else by the attribute's name. A whole number also needs such a name, as clocks give fractions.
    """
    if type(value) is datetime:
        return _if_in_range("wall", value.timestamp()) if value.year > 1970 else None
    if type(value) not in (int, float):
        return None
    is_named = bool(value > 1 and (_TIME.search(name) or _DEADLINE.search(name)))
    if type(value) is int or value.is_integer():
        is_possible = is_named and value < 1 << 63
        return _if_in_range("wall", value) or _if_in_range("nanoseconds", value / 1e9) if is_possible else None
    if (found := _if_in_range("wall", value)) or not (found := _if_in_range("monotonic", value)):
        return found
    if found.ahead > 0:
        return found if _DEADLINE.search(name) else None
    return found if (is_named if since is None else value >= since) else None


def _if_in_range(clock: str, seconds: float) -> Timestamp | None:
    first, now = (_STARTED[clock], time.monotonic()) if clock == "monotonic" else (_STARTED["wall"], time.time())
    return Timestamp(clock, seconds - now) if first <= seconds <= now + _AHEAD else None


def entry(timestamp: Timestamp, value: Any) -> dict[str, Any]:
    """All that `restore` needs, and nothing of the time of day."""
    is_aware = type(value) is datetime and value.tzinfo is not None
    return {"clock": timestamp.clock, "ahead": timestamp.ahead, "type": "aware" if is_aware else type(value).__name__}


def restore(entry: dict[str, Any], now: Any) -> Any:
    """`now` if this process has already put a timestamp of that clock there. Otherwise a new timestamp."""
    if (found := detect("deadline", now, since=0)) and found.clock == entry["clock"]:
        return now
    if entry["type"] in ("datetime", "aware"):
        moment = datetime.now() + timedelta(seconds=entry["ahead"])
        return moment.astimezone() if entry["type"] == "aware" else moment
    seconds = (time.monotonic() if entry["clock"] == "monotonic" else time.time()) + entry["ahead"]
    return (int if entry["type"] == "int" else float)(seconds * 1e9 if entry["clock"] == "nanoseconds" else seconds)
