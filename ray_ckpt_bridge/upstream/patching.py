"""Replace attributes of another library's objects for the length of a block."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_one_thread_at_a_time = threading.RLock()


@contextmanager
def patched(owner: Any, **attributes: Any) -> Iterator[None]:
    """Each attribute must exist, so that a rename upstream is an error. An inherited one is inherited again after."""
    with ExitStack() as undo:
        for name, value in attributes.items():
            original, was_own = vars(owner).get(name, getattr(owner, name)), name in vars(owner)
            setattr(owner, name, value)
            if name in vars(owner) and not was_own:
                undo.callback(delattr, owner, name)
            else:
                undo.callback(setattr, owner, name, original)
        yield


@contextmanager
def subclassed(value: Any, **methods: Any) -> Iterator[None]:
    """For methods that Python looks up on the class, or that must not be among the instance's attributes."""
    kind, set_class = type(value), vars(object)["__class__"].__set__  # Accelerate's loaders hide `__class__`
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__wrapped__": kind, "__slots__": ()}
    set_class(value, type(kind.__name__, (kind,), names | methods))
    try:
        yield
    finally:
        set_class(value, kind)


@contextmanager
def patched_in_this_thread(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """`replacement` gets the original function as its first argument. Other threads call the original."""
    with _one_thread_at_a_time:  # or two threads could undo their patches in the wrong order
        original, thread = getattr(owner, name), threading.get_ident()

        def dispatch(*args: Any, **options: Any) -> Any:
            if threading.get_ident() == thread:
                return replacement(original, *args, **options)
            return original(*args, **options)

        with patched(owner, **{name: dispatch}):
            yield
