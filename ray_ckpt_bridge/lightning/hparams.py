"""Keep credentials among the hyperparameters out of Lightning's files. A resume does not load hyperparameters."""

from contextlib import AbstractContextManager
from typing import Any

from ..cluster.disks.cleaning import say_once
from ..core.secrets.pickled_secrets import copy_without_secrets
from ..upstream.patching import patched
from .lightning_api import pl

_KEYS = (pl.LightningModule.CHECKPOINT_HYPER_PARAMS_KEY, pl.LightningDataModule.CHECKPOINT_HYPER_PARAMS_KEY)


def without_credentials(strategy: Any) -> AbstractContextManager[Any]:
    """For the saves within it. The strategy gets a checkpoint after every hook, and before any file is written."""
    save = strategy.save_checkpoint

    def save_checkpoint(checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        given = {key: checkpoint[key] for key in _KEYS if key in checkpoint}
        if (clean := copy_without_secrets(given)) is not given and strategy.is_global_zero:
            say_once("the hyperparameters")
        save({**checkpoint, **clean}, *args, **kwargs)

    return patched(strategy, save_checkpoint=save_checkpoint)
