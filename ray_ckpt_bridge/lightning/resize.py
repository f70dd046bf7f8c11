"""Keep the global batch on another number of workers, and train the same rows at the same steps."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ..core.batching import Split
from ..core.log import logger
from ..state.data.same_steps import SameSteps, can_be_split_anew
from ..upstream import ray_data_api
from . import lightning_api
from .lightning_api import pl


class Resize:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._given = trainer, trainer.accumulate_grad_batches
        self.meant: Split | None = None  # the user's settings, and the workers that they were first used on
        self.sampler: SameSteps | None = None
        self._is_scaled = False
        self._undo = ExitStack()

    def close(self) -> None:
        self._undo.close()
        self.sampler = None

    def plan(self) -> None:
        """Whenever the loaders are made, and before Lightning counts their batches."""
        trainer, loaders = self._trainer, lightning_api.loaders(self._trainer)
        self.close()
        rows = getattr(loaders[0], "batch_size", None) or ray_data_api.batch_size_of(loaders[0]) or 1
        given, first = Split(rows, self._given, trainer.world_size), self.meant
        is_the_same = first and (given[:2] == first[:2] or self._is_scaled)  # or else the user has chosen another batch
        self.meant = meant = given._replace(replicas=first.replicas) if first and is_the_same else given
        if meant.replicas == given.replicas:
            return
        can_keep = len(loaders) == 1 and can_be_split_anew(loaders[0])
        schedules = [each for each in trainer.callbacks if isinstance(each, pl.callbacks.GradientAccumulationScheduler)]
        if not trainer.lightning_module.automatic_optimization or (schedules and meant.replicas % given.replicas):
            self._say(
                f"Lightning cannot accumulate here, so the global batch changes with the {given.replicas} workers.",
                is_exact=False,
            )
            return
        share = meant.accumulation * meant.replicas / given.replicas
        accumulation = math.ceil(share) if can_keep else max(1, round(share))
        if not self._is_scaled:
            self._scale(accumulation, schedules)
            batch = rows * accumulation * given.replicas
            how = f"with {given.replicas} worker(s) and accumulate_grad_batches={accumulation}"
            if can_keep or batch == meant.batch:
                self._say(f"The global batch stays {meant.batch} rows, now {how}.", is_exact=True)
            else:
                self._say(f"The global batch goes from {meant.batch} to {batch} rows, {how}.", is_exact=False)
        self._is_scaled = True
        if can_keep:
            self.sampler = SameSteps(loaders[0], meant, accumulation, trainer.global_rank, given.replicas)
            self._undo.enter_context(self.sampler.in_use())
            lightning_api.recount_batches(trainer)

    def _scale(self, accumulation: int, schedules: list[Any]) -> None:
        """All that counts a worker's batches."""
        trainer = self._trainer

        def scaled(batches: int) -> int:
            return -(-batches * accumulation // self._given)

        for name in ("limit_train_batches", "val_check_interval"):
            if type(count := getattr(trainer, name)) is int:
                setattr(trainer, name, scaled(count))
        for each in schedules:
            each.scheduling = {epoch: scaled(count) for epoch, count in each.scheduling.items()}
        lightning_api.set_accumulation(trainer, accumulation)

    def _say(self, message: str, *, is_exact: bool) -> None:
        if self._trainer.global_rank == 0:
            (logger.info if is_exact else logger.warning)(message)

    def backward(self, backward: Callable[..., Any], loss: Any, *args: Any, **kwargs: Any) -> Any:
        weight = self.sampler.weight(self._trainer.fit_loop.epoch_loop.batch_idx) if self.sampler else 1
        if self._is_scaled and lightning_api.divides_twice(self._trainer):
            weight *= self._trainer.accumulate_grad_batches / self._given
        return backward(loss if weight == 1 else loss * weight, *args, **kwargs)
