"""Immutable values that `weights_only` does not load, stored as text."""

from collections.abc import Callable
from datetime import date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any

import torch

from . import classes

_MICROSECOND = timedelta(microseconds=1)
_CODECS: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    **{kind: (str, kind) for kind in (complex, Decimal, Fraction, type(Path()), torch.device)},
    **{kind: (kind.isoformat, kind.fromisoformat) for kind in (date, datetime)},
    timedelta: (lambda span: span // _MICROSECOND, lambda count: count * _MICROSECOND),
    int: (hex, lambda text: int(text, 16)),
    range: (lambda steps: (steps.start, steps.stop, steps.step), lambda parts: range(*parts)),
}
TYPES = frozenset(_CODECS)


def entry(value: Any) -> dict[str, Any]:
    if type(value) not in TYPES or (type(value) is int and value.bit_length() < 2000):
        return {"value": value}
    return {"value": _CODECS[type(value)][0](value), "class": classes.name_of(type(value))}


def value_of(entry: dict[str, Any], device: Any) -> Any:
    """Any accelerator becomes `device`, as a restart may give this rank another."""
    if "class" not in entry:
        return entry["value"]
    [decode] = [decode for kind, (_, decode) in _CODECS.items() if classes.name_of(kind) == entry["class"]]
    value = decode(entry["value"])
    return torch.device(device) if isinstance(value, torch.device) and value.type not in ("cpu", "meta") else value
