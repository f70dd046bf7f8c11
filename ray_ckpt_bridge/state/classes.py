"""Which package defines a class. That decides whether its instances are walked, and whether a record may name it."""

import dis
import inspect
import sys
import sysconfig
from collections import Counter, deque
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

# Objects of these packages hold no training state, or the framework saves it. Their `nn.Module`s are still walked.
LIGHTNING = {"lightning", "lightning_fabric", "pytorch_lightning"}
_FRAMEWORKS = {"accelerate", "datasets", "deepspeed", "ray", "ray_ckpt_bridge", "torch", "transformers", *LIGHTNING}
# The default factories that a resume can give a `defaultdict`.
FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, str, deque, Counter)}


def name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


@cache
def _is_installed(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    is_standard = name.partition(".")[0] in sys.stdlib_module_names or file.startswith(sysconfig.get_path("stdlib"))
    return name != "__main__" and (is_standard or not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts))


def is_framework(kind: type) -> bool:
    return package(kind) in _FRAMEWORKS


def is_walked(kind: type, packages: frozenset[str]) -> bool:
    """Whether the class is the job's own, or from one of `packages`. Clients, progress bars and files are neither."""
    return not is_framework(kind) and (package(kind) in packages or not _is_installed(str(kind.__module__)))


def packages_of(kind: type) -> frozenset[str]:
    """The packages that define the class and its bases."""
    return frozenset(map(package, kind.__mro__)) - sys.stdlib_module_names


@cache
def assigned_by(kind: type) -> frozenset[str]:
    """The attributes that the methods and properties of this one class assign."""
    members = (each.fset if isinstance(each, property) else each for each in vars(kind).values())
    steps = (
        step for each in members if inspect.isfunction(each) for step in dis.get_instructions(inspect.unwrap(each))
    )
    return frozenset(step.argval for step in steps if step.opname == "STORE_ATTR")


def by_name(values: Iterable[Any]) -> dict[str, Any]:
    """By names that stay the same when objects of other classes come or go."""
    found, count = {}, Counter[str]()
    for value in values:
        count[name := type(value).__name__] += 1
        found[name if count[name] == 1 else f"{name}#{count[name]}"] = value
    return found


def find_loaded(name: str) -> type | None:
    """The newest class of this name. Nothing is imported, and a class that the driver sent by value is found."""
    found, seen, waiting = None, set(), [object]
    while waiting:
        for kind in type.__subclasses__(waiting.pop()):
            if id(kind) not in seen:
                seen.add(id(kind))
                waiting.append(kind)
                found = kind if name_of(kind) == name else found
    return found
