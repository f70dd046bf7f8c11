"""Plain data: values that `weights_only` does not load, stored as text, and long containers of built-in values.

Such a container, as of rows of data, is called a table. It is read as one value, in C loops.
"""

import gc
import io
import pickle
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Set
from datetime import date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from itertools import chain, compress, islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import xxhash

from ...core.secrets import credentials
from .. import classes

LONG = 64  # items, above which a container may be one value
_HINT = re.compile("auth|cookie|cred|key|pass|pwd|secret|token")  # every credential's name has one
_MAX_TESTED = 200  # values that are tested for being credentials
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_CONTAINERS = frozenset({dict, list, tuple, set, frozenset})
_MUTABLE = frozenset({dict, list, set})
_MICROSECOND = timedelta(microseconds=1)
_CODECS: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    **{kind: (str, kind) for kind in (complex, Decimal, Fraction, type(Path()), torch.device)},
    **{kind: (kind.isoformat, kind.fromisoformat) for kind in (date, datetime)},
    timedelta: (lambda span: span // _MICROSECOND, lambda count: count * _MICROSECOND),
    int: (hex, lambda text: int(text, 16)),
    range: (lambda steps: (steps.start, steps.stop, steps.step), lambda parts: range(*parts)),
}
TEXT_TYPES = frozenset(_CODECS)


def entry(value: Any) -> dict[str, Any]:
    if type(value) not in TEXT_TYPES or (type(value) is int and value.bit_length() < 2000):
        return {"value": value}
    return {"value": _CODECS[type(value)][0](value), "class": classes.name_of(type(value))}


def value_of(entry: dict[str, Any], place: Callable[[str], str]) -> Any:
    """`place` says what has become of a device, as a restart may give this rank another."""
    if "class" not in entry:
        return entry["value"]
    [decode] = [decode for kind, (_, decode) in _CODECS.items() if classes.name_of(kind) == entry["class"]]
    value = decode(entry["value"])
    return torch.device(place(str(value))) if isinstance(value, torch.device) else value


class Table(NamedTuple):
    digest: str
    size: int  # the number of values
    inner_ids: frozenset[int]  # the ids of the mutable containers within it


def items(container: Any) -> list[Any]:
    return list(container.items() if isinstance(container, dict) else container)


def _levels(container: Any) -> Iterator[tuple[list[Any], set[type]]]:
    """The container's values, then all of their values, and so on; each level with its types."""
    level = list(container.values() if isinstance(container, dict) else container)
    while level:
        yield level, (kinds := set(map(type, level)))
        level = gc.get_referents(*level) if kinds & _CONTAINERS else []


def as_table(name: str, container: Any) -> Table | None:
    """None unless the container is long, holds only built-in values, and holds no credential."""
    if not isinstance(container, dict | list | tuple | deque | set | frozenset) or len(container) <= LONG:
        return None
    size, inner_ids, found, dicts = 0, set[int](), "", list[Any]()
    for level, kinds in _levels(container):
        # The digest comes before the second level, as it also finds a container that holds itself.
        if not kinds <= _SCALARS | _CONTAINERS or not (found := found or digest(container)):
            return None
        size += len(level)
        if kinds & _MUTABLE:
            inner_ids.update(map(id, _of_types(level, kinds, _MUTABLE)))
            dicts += _of_types(level, kinds, {dict})
    return None if _holds_a_credential(name, container, dicts) else Table(found, size, frozenset(inner_ids))


def _of_types(level: list[Any], kinds: Set[type], wanted: Set[type]) -> Iterable[Any]:
    return level if kinds <= wanted else compress(level, map(wanted.__contains__, map(type, level)))


def _holds_a_credential(name: str, container: Any, rows: list[Any]) -> bool:
    """Of a list, and of each column, only the first value is tested."""
    is_a_dict = isinstance(container, dict)
    columns = (
        (key, next(row[key] for row in rows if key in row)) for key in _like_credentials(set(chain.from_iterable(rows)))
    )
    own = (
        ((key, container[key]) for key in _like_credentials(container))
        if is_a_dict
        else [(name, next(iter(container)))]
    )
    named = chain(islice(columns, _MAX_TESTED), (pair for pair in own if isinstance(pair[1], str | bytes)))
    return any(
        credentials.found_in({key: each}) for key, each in islice(named, 2 * _MAX_TESTED) if type(each) in _SCALARS
    )


def _like_credentials(keys: Iterable[Any]) -> Iterator[str]:
    return (key for key in keys if type(key) is str and _HINT.search(key.lower()))


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        raise pickle.PicklingError  # it is called for all but the built-in types


def digest(container: Any) -> str:
    """Empty if the container holds anything but built-in values."""
    hashed = xxhash.xxh3_128()
    pickler = _PlainPickler(SimpleNamespace(write=hashed.update), protocol=4)
    pickler.fast = True  # so that equal values give equal bytes, whichever of them are the same object
    try:
        if isinstance(container, dict):
            pickler.dump([list(container), list(container.values())])
        else:
            pickler.dump(container if type(container) in (list, tuple) else list(container))
    except (pickle.PicklingError, RecursionError, ValueError):
        return ""
    return hashed.hexdigest()


def packed(contents: list[Any]) -> bytearray:
    """One pickle for all tables, so that shared rows stay shared."""
    return bytearray(pickle.dumps(contents, protocol=4))


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"Plain data names {module}.{name}.")


def unpacked(data: bytes) -> list[Any]:
    return _PlainUnpickler(io.BytesIO(data)).load()
