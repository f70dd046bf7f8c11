"""The internals of `datasets`: which of its streams can seek."""

import sys
from typing import Any

# The iterables whose `state_dict` is complete. A shuffle's leaves out its buffer.
_SEEKING = {
    "ArrowExamplesIterable",
    "CyclingMultiSourcesExamplesIterable",
    "ExamplesIterable",
    "FilteredExamplesIterable",
    "FormattedExamplesIterable",
    "MappedExamplesIterable",
    "RandomlyCyclingMultiSourcesExamplesIterable",
    "RebatchedArrowExamplesIterable",
    "SelectColumnsIterable",
    "SkipExamplesIterable",
    "StepExamplesIterable",
    "TakeExamplesIterable",
    "VerticallyConcatenatedMultiSourcesExamplesIterable",
}


def is_a_stream(dataset: Any) -> bool:
    return isinstance(dataset, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def can_seek(dataset: Any) -> bool:
    return is_a_stream(dataset) and hasattr(dataset, "state_dict") and _seeks(getattr(dataset, "_ex_iterable", None))


def _seeks(iterable: Any) -> bool:
    sources = [iterable.ex_iterable] if hasattr(iterable, "ex_iterable") else getattr(iterable, "ex_iterables", [])
    return type(iterable).__name__ in _SEEKING and all(map(_seeks, sources))


def forget_seek(dataset: Any) -> None:
    """Without this, every later pass of the same epoch would start from the loaded position."""
    dataset.load_state_dict(None)
