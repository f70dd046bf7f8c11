"""Keep storage libraries from drawing on Python's global generator, which belongs to training.

They draw the jitter of retries and of credential refreshes from it, in our background threads. Restoring its state
afterwards would undo training's own draws, so these libraries get a private copy of the `random` module.
"""

import importlib.util
import random
import sys
from functools import lru_cache
from typing import Any

from botocore.retries.standard import ExponentialBackoff

_LIBRARIES = ("botocore", "aiobotocore", "s3fs", "gcsfs", "adlfs", "fsspec", "aiohttp", "urllib3", "google", "azure")

_spec: Any = random.__spec__
private_random: Any = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(private_random)


@lru_cache(maxsize=1)
def _their_modules(imported: int) -> list[str]:
    """A job has thousands of modules, so they are searched again only when their number has changed."""
    return [name for name in list(sys.modules) if name.partition(".")[0] in _LIBRARIES]


def isolate_libraries() -> None:
    """Call it once a filesystem or client exists, as only modules that have been imported are changed."""
    for module in map(sys.modules.get, _their_modules(len(sys.modules))):
        if getattr(module, "__dict__", {}).get("random") is random:
            vars(module)["random"] = private_random
    init = ExponentialBackoff.__init__  # took `random.random` as a default argument when it was imported
    init.__defaults__ = tuple(private_random.random if each is random.random else each for each in init.__defaults__)
