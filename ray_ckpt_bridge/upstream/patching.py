"""Replace attributes of another library's objects for the length of a block."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


@contextmanager
def patched(owner: Any, **attributes: Any) -> Iterator[None]:
    """Each attribute must exist, so that a rename upstream is an error. An inherited one is inherited again after."""
    with ExitStack() as undo:
        for name, value in attributes.items():
            original, was_own = getattr(owner, name), name in vars(owner)
            original = vars(owner)[name] if was_own else original
            setattr(owner, name, value)
            if was_own:
                undo.callback(setattr, owner, name, original)
            else:
                undo.callback(delattr, owner, name)
        yield
