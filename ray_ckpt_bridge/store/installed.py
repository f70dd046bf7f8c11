"""The versions of the libraries that shape a checkpoint, read without importing any of them."""

from contextlib import suppress
from functools import cache
from importlib import metadata

from ..core.versions import LIBRARIES


@cache
def installed_versions() -> dict[str, str]:
    found = {}
    for name in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found
