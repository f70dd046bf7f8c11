"""A path leads from a root to an object: the root's name, and then one attribute or key for each step."""

from typing import Any

Path = tuple[Any, ...]
_TABLES = (("_parameters",), ("_buffers",), ("_modules",))


def is_structure(path: Path) -> bool:
    """Whether it leads from a root to a weight, a buffer or a submodule, through submodules alone."""
    return (
        len(path) > 1
        and isinstance(path[-1], tuple)
        and path[-1][:1] in _TABLES
        and all(map(is_submodule_key, path[1:-1]))
    )


def is_submodule_key(key: Any) -> bool:
    return isinstance(key, tuple) and key[:1] == ("_modules",)


def in_state_dict(path: Path) -> bool:
    return "" in path


def name(path: Path) -> str:
    """Of the attribute or the key; for an item of a list, that of the list."""
    return next((key for key in reversed(path) if isinstance(key, str) and key), "")


def text(path: Path) -> str:
    return ".".join(str(key[-1] if isinstance(key, tuple) and key else key) for key in path if key != "")
