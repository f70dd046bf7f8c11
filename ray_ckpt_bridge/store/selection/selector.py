"""`Selector`: which checkpoint of a run a caller asks for."""

from dataclasses import dataclass
from typing import Any

from ...core import names
from ...core.errors import ConfigurationError
from .. import arguments


@dataclass(frozen=True)
class Selector:
    """With no field set, the newest checkpoint. Values are checked and normalised, so "500" equals 500.

    `stage` is the number of a `train()` call, from 0. It goes alone, or with `step` or `best`.
    """

    step: int | None = None
    best: bool = False
    export: str | None = None
    kept: str | None = None
    stage: int | None = None

    def __post_init__(self) -> None:
        vars(self).update(
            step=_whole_number(self.step, "step", "Pass a whole number, such as 500."),
            best=arguments.switch(self.best, "best"),
            export=None if self.export is None else names.export_name(self.export),
            kept=None if self.kept is None else names.kept_name(self.kept),
            stage=_whole_number(self.stage, "stage", "Pass its number: the first train() call is 0."),
        )
        if (self.step is not None) + self.best + (self.export is not None) + (self.kept is not None) > 1:
            raise ConfigurationError(
                "Choose a checkpoint in one way: give only one of --step, --best, --export and --kept (in Python "
                "step=, best=, export= and kept=)."
            )
        if self.stage is not None and (self.export is not None or self.kept is not None):
            raise ConfigurationError(
                "An export or a kept checkpoint is chosen by its name alone. Leave out --stage, or stage=."
            )

    @property
    def is_newest(self) -> bool:
        """Whether nothing was specified. Only then may an older checkpoint replace a damaged one."""
        return self == Selector()

    @property
    def is_by_name(self) -> bool:
        """Whether the caller named a step, an export or a kept copy, as opposed to "the newest" or "the best"."""
        return (self.step, self.export, self.kept) != (None, None, None)


def _whole_number(value: Any, name: str, remedy: str) -> int | None:
    if value is not None and not str(value).strip().isdecimal():
        raise ConfigurationError(f"{name}={value!r:.100} is not a {name}. {remedy}")
    return None if value is None else int(value)
