"""All that this package knows of the internals of `datasets`: which of its streams can seek."""

import sys
from typing import Any

# Stages whose `state_dict` is whole. A shuffle's leaves out its buffer.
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


def can_seek(dataset: Any) -> bool:
    datasets = sys.modules.get("datasets")
    is_stream = isinstance(dataset, getattr(datasets, "IterableDataset", ())) and hasattr(dataset, "state_dict")
    return is_stream and _seeks(getattr(dataset, "_ex_iterable", None))


def _seeks(stage: Any) -> bool:
    sources = [stage.ex_iterable] if hasattr(stage, "ex_iterable") else getattr(stage, "ex_iterables", [])
    return type(stage).__name__ in _SEEKING and all(map(_seeks, sources))


def forget_seek(dataset: Any) -> None:
    """Or every later pass under the same epoch would start from there."""
    dataset.load_state_dict(None)
