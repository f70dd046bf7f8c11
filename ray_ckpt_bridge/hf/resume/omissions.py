"""State that the Trainer leaves out of a checkpoint, or brings back to the wrong place.

It saves the random state of all visible GPUs and restores it by index, though a restart may give a rank another
index. Transformers 4.30 to 4.48 do not save fp16's loss scale at all.
"""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from ...core.log import logger
from ...state import devices
from ...state.random_state import RandomState, seed_new_rank
from ...upstream.patching import patched
from .. import transformers_api

SCALER = "scaler.pt"
KEY = "ray_ckpt_bridge_device"  # in each rank's random-state file, where the Trainer ignores it


def save(trainer: Any, folder: Path) -> None:
    """Add to what the Trainer has just written."""
    file = folder / transformers_api.random_state_name(trainer.args)
    if not file.is_file():  # weights only
        return
    if own := RandomState.capture().accelerators:
        transformers_api.add_to_random_state(file, {KEY: own})
    if (scaler := transformers_api.unsaved_scaler(trainer)) and trainer.args.should_save:
        torch.save(scaler.state_dict(), folder / SCALER)


def load_scaler(trainer: Any, folder: Path) -> None:
    if scaler := transformers_api.unsaved_scaler(trainer):
        if (folder / SCALER).is_file():
            scaler.load_state_dict(torch.load(folder / SCALER))
        elif trainer.args.process_index == 0:
            logger.warning(
                f"{folder} has no {SCALER}, so fp16's loss scale starts over, and other steps may be skipped than in "
                "an uninterrupted run."
            )


def load_random_state(trainer: Any, folder: Path, load: Callable[[str], None]) -> None:
    """`load` is the Trainer's, which knows only the name that this number of workers gives a file."""
    rank, name = trainer.args.process_index, transformers_api.random_state_name(trainer.args)
    if file := transformers_api.saved_random_state(folder, rank):
        with loading_random_state(file), tempfile.TemporaryDirectory() as renamed:
            Path(renamed, name).symlink_to(file.absolute())
            load(str(folder) if file.name == name else renamed)
    elif rank and transformers_api.saved_random_state(folder, 0):
        seed_new_rank(rank, trainer.state.global_step)
    else:
        logger.warning(f"{folder} has no {name}, so dropout will differ from an uninterrupted run's.")
        load(str(folder))


@contextmanager
def loading_random_state(file: Path) -> Iterator[None]:
    """Around the Trainer's own loading of this rank's file. One without our record is left to the Trainer."""
    own = transformers_api.read_random_state(file).get(KEY, {}) if file.is_file() else {}
    with transformers_api.reading_random_state(), ExitStack() as patches:
        for kind, module in devices.available():
            if kind in own and hasattr(module.random, "set_rng_state_all"):
                patches.enter_context(patched(module.random, set_rng_state_all=_for_present_devices(module)))
        yield
    RandomState({}, own).restore()


def _for_present_devices(module: Any) -> Callable[[list[Any]], None]:
    """With fewer devices than at the save, the Trainer would fail, or log that the resume is inexact."""
    set_all = module.random.set_rng_state_all
    return lambda states: set_all(states[: module.device_count()])
