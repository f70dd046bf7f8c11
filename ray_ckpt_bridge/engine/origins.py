"""Where a run's base model and its start came from, as far as this process has seen."""

import os
from typing import Any

from ..core.log import logger
from ..core.manifest import Manifest
from ..store import origin
from ..store.catalog import StoredCheckpoint

_restored: dict[str, StoredCheckpoint] = {}  # what each folder that restore() returned holds
_newest: dict[str, Any] = {}  # of the stage that began last


def remember(folder: str | os.PathLike[str], found: StoredCheckpoint) -> None:
    _restored[os.path.realpath(folder)] = found


def restored(step: int, folder: str | None) -> StoredCheckpoint | None:
    """What is in that folder; with none, the only checkpoint of this step."""
    if folder:
        return _restored.get(os.path.realpath(folder))
    same = {found.uri: found for found in _restored.values() if found.step == step}
    return same.popitem()[1] if len(same) == 1 else None


def noted(start: StoredCheckpoint | None, earlier: Manifest | None, model_path: str) -> dict[str, Any]:
    """A manifest's `origin`. `start` is another run's checkpoint that training starts from, `earlier` the run's own
    that it resumes, and `model_path` the folder or name that the model was loaded from.
    """
    record = dict(earlier.origin) if earlier else {}
    if start:
        record["start"] = origin.reference(start)
    before = origin.recorded(earlier, "base") if earlier else None
    if base := _base_in(model_path):
        if before and before.get("weights") != base["weights"]:
            logger.warning(
                f"The model was loaded from {base['uri']}, but this run began on {before['uri']}, which has other "
                "weights. Whatever its checkpoints do not hold, such as an adapter's base, has changed."
            )
        record["base"] = base
    _newest.clear()
    _newest.update(record)
    return record


def of_an_export(adapters_base: str | None) -> dict[str, Any]:
    """That of the training before it. An adapter names its own base."""
    record = dict(_newest)
    if adapters_base is not None:
        earlier = record.pop("base", None)
        if base := _base_in(adapters_base) or (earlier if earlier and earlier.get("path") == adapters_base else None):
            record["base"] = base
    return record


def _base_in(path: str) -> dict[str, Any] | None:
    known = _restored.get(os.path.realpath(path)) if path and "\0" not in path else None
    return {**origin.reference(known), "path": path} if known else None
