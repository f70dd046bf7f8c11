"""The Trainer's methods that a prepared Trainer wraps. All that we rely on of its private ones is here."""

import os
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from transformers import PreTrainedModel

from ..cluster.ray import ray_api
from ..core.log import logger
from ..state import load_checks, models, torch_api
from . import callback_state, transformers_api
from .driving import Driver

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object


class Overrides(_Base):
    _driver: Driver | None = None  # set during train()

    def get_train_dataloader(self) -> Any:
        if self._driver and ray_api.is_data_shard(self.train_dataset):
            return self._driver.read_shard(self.train_dataset)
        return super().get_train_dataloader()

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with self._driver.writing() if self._driver else nullcontext():
            super()._save_checkpoint(*args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        with self._driver.users_arguments() if self._driver else nullcontext():
            super().save_model(*args, **kwargs)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        model = models.unwrapped(self.model)
        if self.args.should_save and not isinstance(model, PreTrainedModel) and not models.is_adapted(model):
            whole = self.model.state_dict() if state_dict is None else state_dict
            state_dict = models.without_shared_memory(whole) or state_dict
        super()._save(output_dir, **({} if state_dict is None else {"state_dict": state_dict}))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        model = models.unwrapped(self.model)
        if self.args.deepspeed:  # older releases call this, and leave the loading to DeepSpeed
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)
            return
        with load_checks.every_weight_restored(self.model, resume_from_checkpoint):
            if self._loads_plainly("_load_from_checkpoint") and transformers_api.converts_on_save(model):
                transformers_api.load_converted(model, resume_from_checkpoint)
            else:
                super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _loads_plainly(self, method: str) -> bool:
        is_sharded = transformers_api.expected_layout(self.args) != "ddp"
        return not is_sharded and not transformers_api.overrides(type(self), method)

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        if hasattr(self.model, "_keys_to_ignore_on_save"):  # the Trainer reads it, and a plain module has none
            super()._issue_warnings_after_load(load_result)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint and torch_api.is_fsdp1(self.model) and os.path.isdir(os.path.join(checkpoint, "optimizer_0")):
            load_checks.allocate_optimizer_state(self.optimizer)
        super()._load_optimizer_and_scheduler(checkpoint)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        name = transformers_api.random_state_name(self.args)
        if checkpoint and not os.path.isfile(os.path.join(checkpoint, name)):
            logger.warning(f"{checkpoint} has no {name}, so dropout will differ from an uninterrupted run's.")
        with transformers_api.reading_random_state():
            super()._load_rng_state(checkpoint)

    def _load_callback_state(self) -> None:
        if not self._driver:
            super()._load_callback_state()
            return
        callbacks, saved = self.callback_handler.callbacks, self.state.stateful_callbacks
        callback_state.restore_in_place(callbacks, saved)
        callback_state.admit_newcomers([*callbacks, self.control], saved)

    def _load_best_model(self) -> None:
        if driver := self._driver:
            driver.session.saver.make_way()
            if folder := driver.session.fetch_best(driver.start.source):
                self.state.best_model_checkpoint = str(folder)
        if self._loads_plainly("_load_best_model"):
            self._load_from_checkpoint(self.state.best_model_checkpoint)  # this one is checked, and knows all adapters
        else:
            super()._load_best_model()

    def _end_without_a_step(self) -> None:
        """What the Trainer's loop does after its last step."""
        if self.args.load_best_model_at_end and self.state.best_model_checkpoint:
            self._load_best_model()
        self._memory_tracker.stop_and_update_metrics({})
        self.callback_handler.on_train_end(self.args, self.state, self.control)
        if noise := getattr(self, "neftune_hook_handle", None):
            noise.remove()
        self.is_in_train = False
