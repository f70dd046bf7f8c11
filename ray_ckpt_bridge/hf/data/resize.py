"""Continue the same training on another number of workers, or with another batch. docs/data.md has the rules."""

import math
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import torch
from transformers import TrainerCallback
from transformers.trainer_utils import has_length

from ...cluster.run import Run
from ...core.batching import Batching, ElasticBatchSampler, Split
from ...core.log import logger
from ...core.manifest import Manifest
from ...engine.parts import Part, Start, with_state
from ...upstream import accelerate_api
from .. import transformers_api
from ..resume import progress


class Resize(TrainerCallback, Part):
    """The first of the Trainer's callbacks, so that the others see the right steps and epochs."""

    def __init__(self, trainer: Any, run: Run, job: Manifest) -> None:
        self._trainer, self._run, self._job = trainer, run, job
        self._given = progress.split_of(job.arguments, job.world_size)
        self.batching: Batching | None = None  # None for a run that has always had one split
        self.is_new = False  # whether the checkpoint was saved with another split
        self.keeps_the_place = True  # whether the rows go on from where they were
        self.counts_rows = False  # whether this class counts steps and epochs, instead of the Trainer
        self.can_keep_rows = False
        self.restore_own_random_state: Callable[[], None] | None = None  # to call once the epoch's order is drawn
        self._before: Batching | None = None
        self._saved: Manifest | None = None
        self._batch_sampler: ElasticBatchSampler | None = None
        self._length: int | None = None
        self._scheduler: Any = None

    def resume_from(self, start: Start | None) -> None:
        job, self._saved = self._job, start.manifest if start else None
        self._before = progress.batching_of(self._saved, job) if self._saved else None
        self._step = self._saved.step if self._saved else 0
        if not start and self._run.meant_for:  # a later stage, whose arguments were written for the same workers
            self._before = Batching.of(self._given._replace(replicas=self._run.meant_for))
        if (before := self._before) and (
            not self._saved
            or progress.BATCHING in self._saved.state
            or (before.now, self._saved.world_size) != (self._given, job.world_size)
        ):
            self.batching, self._run.meant_for = Batching.of(self._given), before.intent(self._given).replicas
            self.keeps_the_place = False

    @property
    def first_split(self) -> Split | None:
        return self._before.first if self.batching and self._before else None

    def plan(self, loader: Any, *, is_a_shard: bool, borrow: Callable[[str, Any], None]) -> None:
        """Call it once the loader is built, and before anything counts steps."""
        args, before, saved = self._trainer.args, self._before, self._saved
        sampler = accelerate_api.row_sampler(loader, self._given.rows)
        has_rows = sampler is not None or accelerate_api.dispatches_a_stream(loader, self._given.rows)
        is_plain = is_a_shard or (has_rows and not args.ignore_data_skip and not args.auto_find_batch_size)
        self.can_keep_rows = is_plain and transformers_api.RUNS_EPOCHS_APART
        if not (before and self.batching):
            return
        if self.can_keep_rows and has_length(loader):
            rows = len(loader.dataset if sampler is None else sampler)
            self._length = before.first.epoch_rows(rows, drop_last=args.dataloader_drop_last)
        is_recounted = bool(saved and saved.arguments.get("max_steps") != args.max_steps)
        batching = before.for_job(self._given, self._step, self._length, new_max_steps=is_recounted)
        self.is_new = bool(saved) and (batching.now != before.now)
        if not self.can_keep_rows:
            if batching.now.batch != before.now.batch or not accelerate_api.allows_any_accumulation(loader, args):
                return
            batching = replace(Batching.of(batching.now), meant=batching.meant)
        self.batching, self.keeps_the_place, self.counts_rows = batching, True, self.can_keep_rows
        borrow("gradient_accumulation_steps", batching.now.accumulation)
        transformers_api.update_deepspeed_batch(self._trainer, batching.now.batch)
        if self.counts_rows:
            self._goal = batching.goal(args.max_steps, args.num_train_epochs, self._length)
            self._last_step = max(self._step, batching.step_at(self._goal, self._length))
        if self._length and sampler is not None:
            self._batch_sampler = ElasticBatchSampler(
                sampler, self._length, self._given.rows, *accelerate_api.rank_and_size(loader)
            )
            self._batch_sampler.start = batching.begins_at(batching.position(self._step, self._length).epoch)
            accelerate_api.use_batch_sampler(loader, self._batch_sampler)
        if self._run.host.rank == 0 and (batching.now != before.now or (before.since and not self.counts_rows)):
            self._log_change(before, batching, is_a_shard=is_a_shard)

    def _log_change(self, before: Batching, after: Batching, *, is_a_shard: bool) -> None:
        old, new = before.now, after.now
        how = f"{new.replicas} worker(s) and gradient_accumulation_steps={new.accumulation}"
        if not self.counts_rows:
            logger.warning(
                f"The global batch stays {new.batch} rows, with {how}. With this loader or this Transformers the "
                "Trainer finds its own place in the data, so some rows may be repeated or skipped."
            )
        elif old.batch == new.batch:
            rows = "" if is_a_shard else " Each step trains the same rows."  # Ray Data has an order of its own
            logger.info(f"The global batch stays {new.batch} rows, now with {how}.{rows}")
        elif self._last_step > self._step:
            logger.warning(
                f"The global batch goes from {old.batch} to {new.batch} rows, with {how}. Progress is counted in "
                f"rows: the data and the schedule go on from where they were, and the run ends at step "
                f"{self._last_step}."
            )

    def describe(self, draft: Manifest, name: str) -> Manifest:
        return with_state(draft, {progress.BATCHING: asdict(self.batching)}) if self.batching else draft

    # What the Trainer would compute from steps, if `counts_rows`.

    def totals(self) -> tuple[int, int]:
        """The number of epochs, counting a partial last one, and the steps of the schedule."""
        assert self.batching
        steps = math.ceil(self.batching.in_first_steps(self._goal, self._length))
        return self._goal.epoch + bool(self._goal.rows), steps

    def start(self) -> tuple[int, int]:
        """The epoch, and the batches of it that were trained under the current split."""
        assert self.batching
        now, (epoch, rows) = self.batching.now, self.batching.position(self._step, self._length)
        if not self._length:
            return 0, 0 if self._trainer.args.ignore_data_skip else self._step * now.accumulation
        return epoch, (rows - self.batching.begins_at(epoch)) // (now.rows * now.replicas)

    def extent(self, epoch: int) -> tuple[int, int]:
        """The numbers of batches and of steps in an epoch."""
        assert self.batching
        now = self.batching.now
        if not self._length:
            return self._last_step * now.accumulation, self._last_step
        start = self.batching.begins_at(epoch)
        if self._batch_sampler is not None:
            self._batch_sampler.start = start
        rows = self._length - start
        return math.ceil(rows / (now.rows * now.replicas)), math.ceil(rows / now.batch)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.batching and self.counts_rows:
            state.max_steps = self._last_step
            first = self.batching.first.batch
            if self.batching.now.batch != first or self.batching.at.rows % first:
                self._step_schedule_by_rows(self.batching)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.restore_own_random_state:
            self.restore_own_random_state()
            self.restore_own_random_state = None

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.batching and self.counts_rows and self._length:
            epoch, rows = self.batching.position(state.global_step, self._length)
            state.epoch = epoch + rows / self._length

    def _step_schedule_by_rows(self, batching: Batching) -> None:
        """Step the scheduler whenever as many rows are trained as the first global batch had. That suits any kind."""
        scheduler = getattr(self._trainer.lr_scheduler, "scheduler", self._trainer.lr_scheduler)
        if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau) or type(scheduler).__name__ == "GreedyLR":
            return  # these step with evaluations
        kind = type(scheduler)

        def reached(step: int) -> int:
            return int(batching.in_first_steps(batching.position(step, self._length), self._length))

        def step(scheduler: Any, *args: Any, **kwargs: Any) -> None:
            done = self._trainer.state.global_step
            for _ in range(reached(done + 1) - reached(done)):
                kind.step(scheduler, *args, **kwargs)

        # On the class, as a scheduler saves all of its own attributes.
        self._scheduler, scheduler.__class__ = scheduler, type(kind.__name__, (kind,), {"step": step})

    def close(self) -> None:
        if self._scheduler is not None:
            self._scheduler.__class__ = type(self._scheduler).__base__
