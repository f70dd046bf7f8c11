"""Long containers of nothing but built-in values, such as rows of data. Each is read as one value, in C loops."""

import gc
import io
import pickle
import re
from collections import deque
from collections.abc import Iterable, Iterator, Set
from itertools import chain, compress, islice
from types import SimpleNamespace
from typing import Any, NamedTuple

import xxhash

from ...core.secrets import credentials

LONG = 64  # items, above which a container may be one value
_HINT = re.compile("auth|cookie|cred|key|pass|pwd|secret|token")  # every credential's name has one
_LOOKS = 200  # values that are tested for being credentials
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_CONTAINERS = frozenset({dict, list, tuple, set, frozenset})
_MUTABLE = frozenset({dict, list, set})


class Table(NamedTuple):
    digest: str
    size: int  # of values
    parts: frozenset[int]  # the ids of the mutable containers within it


def items(container: Any) -> list[Any]:
    return list(container.items() if isinstance(container, dict) else container)


def _levels(container: Any) -> Iterator[tuple[list[Any], set[type]]]:
    """Its values, then all of theirs, and so on; each with their types."""
    level = list(container.values() if isinstance(container, dict) else container)
    while level:
        yield level, (kinds := set(map(type, level)))
        level = gc.get_referents(*level) if kinds & _CONTAINERS else []


def read(name: str, container: Any) -> Table | None:
    """None unless it is long and plain, and holds no credential."""
    if not isinstance(container, dict | list | tuple | deque | set | frozenset) or len(container) <= LONG:
        return None
    size, parts, digest, dicts = 0, set[int](), "", list[Any]()
    for level, kinds in _levels(container):
        # The digest comes before the second level, as it also finds a container that holds itself.
        if not kinds <= _SCALARS | _CONTAINERS or not (digest := digest or _digest(container)):
            return None
        size += len(level)
        if kinds & _MUTABLE:
            parts.update(map(id, _of_types(level, kinds, _MUTABLE)))
            dicts += _of_types(level, kinds, {dict})
    return None if _holds_a_credential(name, container, dicts) else Table(digest, size, frozenset(parts))


def _of_types(level: list[Any], kinds: Set[type], wanted: Set[type]) -> Iterable[Any]:
    return level if kinds <= wanted else compress(level, map(wanted.__contains__, map(type, level)))


def _holds_a_credential(name: str, container: Any, rows: list[Any]) -> bool:
    """Of a list, and of each column, only the first value is looked at."""
    is_a_dict = isinstance(container, dict)
    columns = ((key, next(row[key] for row in rows if key in row)) for key in _hinting(set(chain.from_iterable(rows))))
    own = ((key, container[key]) for key in _hinting(container)) if is_a_dict else [(name, next(iter(container)))]
    named = chain(islice(columns, _LOOKS), (pair for pair in own if isinstance(pair[1], str | bytes)))
    return any(credentials.found_in({key: each}) for key, each in islice(named, 2 * _LOOKS) if type(each) in _SCALARS)


def _hinting(keys: Iterable[Any]) -> Iterator[str]:
    return (key for key in keys if type(key) is str and _HINT.search(key.lower()))


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        raise pickle.PicklingError  # it is called for all but the built-in types


def _digest(container: Any) -> str:
    """Empty if anything in it is not plain."""
    digest = xxhash.xxh3_128()
    pickler = _PlainPickler(SimpleNamespace(write=digest.update), protocol=4)
    pickler.fast = True  # so that equal values give equal bytes, whichever of them are the same object
    try:
        if isinstance(container, dict):
            pickler.dump([list(container), list(container.values())])
        else:
            pickler.dump(container if type(container) in (list, tuple) else list(container))
    except (pickle.PicklingError, RecursionError, ValueError):
        return ""
    return digest.hexdigest()


def packed(contents: list[Any]) -> bytearray:
    """One pickle for all, so that what they share stays shared."""
    return bytearray(pickle.dumps(contents, protocol=4))


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"Plain data names {module}.{name}.")


def unpacked(data: bytes) -> list[Any]:
    return _PlainUnpickler(io.BytesIO(data)).load()
