"""Refuse a save with a file that the Trainer's `torch.load(weights_only=True)` would refuse on a resume."""

import inspect
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from transformers import Trainer

from ...cluster.group import Group
from ...core import layouts
from ...core.errors import ConfigurationError
from ...engine.parts import Part, Save
from ...state import optimizer_loading
from .. import transformers_api

# By the Trainer's method that reads them. The shards of FSDP and DeepSpeed are read with no such limit.
_FILES = {
    "_load_optimizer_and_scheduler": re.compile("|".join(map(re.escape, layouts.PICKLED_STATE))),
    "_load_scaler": re.compile(r"scaler\.pt"),
    "_load_from_checkpoint": re.compile(r"(pytorch_model(_fsdp|-\d+-of-\d+)?|adapter_model)\.bin"),
}


def owners(trainer: Any) -> list[Any]:
    """A prepared Trainer allows the classes that come with these while it loads them."""
    return [trainer.optimizer, trainer.lr_scheduler]


class Loadable(Part):
    """A staged file is checked once it is written, in the background, which is still before the commit."""

    def __init__(self, group: Group, prepared: Any) -> None:
        """`prepared` is the Trainer, or None under the callback alone."""
        self._group, self._prepared = group, prepared

    def finish(self, save: Save) -> None:
        if self._group.rank:  # their files, if they write any, are replicas
            return
        prepared, staged = self._prepared, save.staging.staged.files
        kind = _calling_trainer() if prepared is None else type(prepared)
        checked = [pattern for method, pattern in _FILES.items() if not transformers_api.overrides(kind, method)]
        with self._group.together():
            for name in sorted({*staged, *(file.name for file in save.folder.glob("*"))}):
                if not any(pattern.fullmatch(name) for pattern in checked):
                    continue
                is_owned = prepared is not None and name in layouts.PICKLED_STATE
                check = partial(_check, save.step, owners(prepared) if is_owned else [])
                if name in staged:
                    staged[name] = partial(_write_and_check, staged[name], check)
                else:
                    check(save.folder / name)


def _calling_trainer() -> type:
    """A callback is not told of its Trainer, whose class may load these files in a way of its own."""
    frame = inspect.currentframe()
    while frame and not (frame.f_code.co_name == "train" and isinstance(frame.f_locals.get("self"), Trainer)):
        frame = frame.f_back
    return type(frame.f_locals["self"]) if frame else Trainer


def _write_and_check(write: Callable[[Path], None], check: Callable[[Path], None], file: Path) -> None:
    write(file)
    check(file)


def _check(step: int, owners: list[Any], file: Path) -> None:
    if problem := optimizer_loading.why_unreadable(file, owners):
        raise ConfigurationError(
            f"Step {step} was not stored, as it could not be resumed: the Trainer reads {file.name} with "
            f"torch.load(weights_only=True), which fails on it ({problem}). Keep only tensors and plain values in that "
            "state, or pass the classes that you trust to torch.serialization.add_safe_globals before train()."
        )
