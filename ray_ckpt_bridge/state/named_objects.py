"""The objects that the user names in `state`, of which each rank saves its own."""

import copy
from argparse import Namespace
from collections.abc import Collection, Iterator, Mapping
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

from ..core.secrets import credentials
from . import objects

Path = tuple[Any, ...]


class NamedObjects:
    """Credentials that they hold before training, as a dict of arguments may, are not saved: each job brings its own.

    What training has changed is saved, whatever its name, as no resumed job could bring it.
    """

    def __init__(self, named: Mapping[str, Any]) -> None:
        self._named = named
        texts = dict(_texts(dict(named), (), set()))
        found = credentials.found_in(_nested(texts))
        self._credentials = [(path, text, found[text]) for path, text in texts.items() if text in found]

    def state(self) -> dict[str, Any]:
        states = {name: objects.state_of(each) for name, each in self._named.items()}
        for path, text, rest in self._credentials:
            states = _swapped(states, path, text, rest)
        return states

    def load(self, states: dict[str, Any], skip: Collection[str] = ()) -> None:
        for path, text, rest in self._credentials:
            states = _swapped(states, path, rest, text)
        for name, each in self._named.items():
            if name not in skip:
                objects.load_into(each, states[name])


def _members(value: Any) -> Any:
    """Its own dict or list; None for what is not looked into."""
    if objects.has_state_dict(value) or isinstance(value, type):
        return None
    if isinstance(value, Namespace | SimpleNamespace) or is_dataclass(value):
        return getattr(value, "__dict__", None)
    return value if isinstance(value, dict | list) else None


def _texts(value: Any, path: Path, above: set[int]) -> Iterator[tuple[Path, credentials.Text]]:
    if isinstance(value, credentials.Text):
        yield path, value
    elif id(value) not in above and (members := _members(value)):
        for key, item in members.items() if isinstance(members, dict) else enumerate(members):
            yield from _texts(item, (*path, key), above | {id(value)})


def _nested(texts: Mapping[Path, credentials.Text]) -> dict[Any, Any]:
    tree: dict[Any, Any] = {}
    for (*keys, last), text in texts.items():
        branch = tree
        for key in keys:
            branch = branch.setdefault(key, {})
        branch[last] = text
    return tree


def _swapped(value: Any, path: Path, old: Any, new: Any) -> Any:
    """A copy along `path`, with `new` at its end if `old` is there."""
    if not path:
        return new if type(value) is type(old) and value == old else value
    members = _members(value) or ()
    if path[0] not in (members if isinstance(members, dict) else range(len(members))):
        return value
    _members(value := copy.copy(value))[path[0]] = _swapped(members[path[0]], path[1:], old, new)
    return value
