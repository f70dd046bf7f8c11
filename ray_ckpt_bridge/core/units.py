"""Durations as people type them, and sizes and lists as people read them."""

import math
import re
from collections.abc import Iterable
from datetime import timedelta

from .errors import ConfigurationError

Duration = str | float | timedelta

_SECONDS = {
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86400),
}
_TERM = rf"(\d+(?:\.\d*)?|\.\d+)\s*({'|'.join(sorted(_SECONDS, key=len, reverse=True))})\s*"


def seconds(value: Duration, option: str, *, bare_number: bool = True) -> float:
    """Read "15min", "1h 30m" or a timedelta. A bare number is seconds, where the caller allows one."""
    total = math.nan
    if isinstance(value, timedelta):
        total = value.total_seconds()
    elif isinstance(value, str) and len(value) < 100:
        text = value.strip().lower()
        if re.fullmatch(f"(?:{_TERM})+", text):
            total = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_TERM, text))
        elif bare_number and re.fullmatch(r"\d+(\.\d*)?", text):
            total = float(text)
    elif bare_number and isinstance(value, int | float) and not isinstance(value, bool):
        total = value
    if not 0 < total < 1e12:
        raise ConfigurationError(
            f"{option}={value!r:.100} is not a positive duration with a unit. "
            'Write it as "90s", "15min" or "1h 30m", or pass a timedelta.'
        )
    return total


def human_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if round(size, 1) < 1000:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


def some(items: Iterable[object], limit: int = 8) -> str:
    """The first few items, and how many more there are."""
    shown = [str(item) for item in items]
    rest = f" and {len(shown) - limit} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + rest
