"""The options that both callbacks and `Checkpointer` take."""

from dataclasses import dataclass
from typing import Literal

from ..cluster import ending
from ..core.errors import ConfigurationError
from ..core.units import Duration, seconds
from ..store.transfer.retry import DEFAULT_TIMEOUT

Staged = bool | Literal["always"]
ASK_FOR_SNAPSHOTS = 'If that is nothing that a resume needs, pass a duration such as snapshot_every="1min"'


@dataclass(frozen=True)
class Options:
    background: bool = True
    save_every: float | None = None  # seconds
    timeout: float = DEFAULT_TIMEOUT
    on_divergence: str | None = "warn"  # None where the steps cannot be observed
    staged: Staged = True
    keep_every: int | None = None
    snapshot_every: float | Literal["auto"] | None = "auto"

    @classmethod
    def parse(
        cls,
        background: bool,
        save_every: Duration | None,
        timeout: Duration,
        on_divergence: str,
        staged: Staged,
        keep_every: int | None,
        snapshot_every: Duration | None,
    ) -> "Options":
        ending.watch()  # this may be the worker's first call, and its error is not worth a retry
        if not isinstance(background, bool):
            raise ConfigurationError(f"background={background!r:.100} is not understood. Pass True or False.")
        if not isinstance(staged, bool) and not (isinstance(staged, str) and staged == "always"):
            raise ConfigurationError(f'staged={staged!r:.100} is not understood. Pass True or False, or "always".')
        if keep_every is not None and not (str(keep_every).strip().isdecimal() and (keep_every := int(keep_every))):
            raise ConfigurationError(
                f"keep_every={keep_every!r:.100} is not a number of steps. Pass one, such as 5000."
            )
        if (reaction := str(on_divergence).strip().lower()) not in ("warn", "raise"):
            raise ConfigurationError(f'on_divergence={on_divergence!r:.100} is not understood. Pass "warn" or "raise".')
        # A bare number could be meant as steps, seconds or minutes.
        every = None if save_every is None else seconds(save_every, "save_every", bare_number=False)
        timeout = seconds(timeout, "timeout")
        return cls(background, every, timeout, reaction, staged, keep_every, _snapshot_every(snapshot_every))


def _snapshot_every(value: Duration | None) -> float | Literal["auto"] | None:
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    try:
        return None if value is None else seconds(value, "snapshot_every", bare_number=False)
    except ConfigurationError as error:
        raise ConfigurationError(f'{error} "auto" tunes it, and None takes no snapshots.') from None
