"""One `fit()` on one rank: Lightning's loops as calls to the engine. `lightning_api.follow` says who calls what."""

import copy
import os
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ..cluster.ray import shards
from ..cluster.run import Run, keeping_random_state
from ..core.log import logger
from ..core.secrets.redaction import redacted
from ..engine.engine import Engine
from ..engine.options import Options
from ..engine.parts import Start
from ..state import rank_state
from ..state.gradient_order import Buckets
from . import lightning_api
from .job import LightningJob
from .position import FitPosition


class Every(NamedTuple):
    epochs: int
    steps: int | None


class Session:
    def __init__(self, run: Run, trainer: Any, named: Mapping[str, Any], options: Options, every: Every) -> None:
        self._run, self._trainer, self._every = run, trainer, every
        self._job = LightningJob(run, trainer, named)
        group = self._group = run.begin_stage(options.timeout)
        root = tempfile.gettempdir() if "://" in trainer.default_root_dir else trainer.default_root_dir
        folder = Path(root, "ray-ckpt", run.host.run_name).absolute()
        self.engine = Engine(run, group, folder, self._job, (), options, keep=1)
        self.position, self.logged = FitPosition(trainer, group), lightning_api.Logged(trainer)
        self._following = lightning_api.follow(trainer, self)
        self._start: Start | None = None
        self._before_validation: dict[str, Any] | None = None  # what this rank would have saved then
        self._step = 0  # after the latest batch
        self._is_due = self._holds_gradients = self._fits = False

    def end(self, error: BaseException | None = None) -> None:
        self._run.host.validation = False
        self._following.close()
        self.position.close()
        if error:
            self.engine.abandon(error)

    # The resume.

    def resume(self, given: Any = None) -> None:
        """Before the loaders are made, which `configure_optimizers` may ask for."""
        start = self._start = self.engine.resume(given)
        shards.load(self._run, start.folder if start else None)
        self.position.awaits_resume = bool(start)

    def load(self, restore: Callable[..., None], given: Any = None, weights_only: bool | None = None) -> None:
        """`given` is `ckpt_path`. It counts only in a run that has no checkpoint of its own."""
        if not self._start and self._group.decide("read ckpt_path", lambda: _names_a_run(given)):
            self.resume(given)
        if self._start:
            self._job.read(self._start, restore)
            return
        if not given:
            self.engine.refuse_starting_over(1)
        if self._group.rank == 0:
            whence = f"{redacted(given)}, as Lightning alone would" if given else "step 0"
            logger.info(f"Starting from {whence}: {self._run.uri} has no checkpoint of ours yet.")
        restore(given, weights_only)

    def check_sanity(self, check: Callable[[], None]) -> None:
        if not self._start:
            check()

    def train(self, train: Callable[[], None]) -> None:
        trainer, start, saved, group = self._trainer, self._start, self._job.saved, self._group
        self._step = trainer.global_step
        self._buckets = Buckets(trainer.strategy.model, saved.get("order"), resumed=bool(start), rank=group.rank)
        if start:
            lightning_api.go_on(trainer, saved["loops"])
            self.logged.resume(saved["logged"], with_sums=self._is_within_an_epoch() and start.notes is not None)
            self.engine.load(start)
        else:
            self.engine.before_training(loaded=self._step > 0)
        if start and lightning_api.is_finished(trainer) and "validation" in saved:
            lightning_api.end_the_last_epoch(trainer)
        elif start and lightning_api.is_finished(trainer):
            if self._group.rank == 0:
                how = "was stopped early" if trainer.should_stop else "has reached its end"
                logger.info(f"The run {how} at step {self._step}, so no further step is taken.")
            self._job.put_back_random_state(saved["own"], start.manifest.world_size)
            lightning_api.end_without_a_step(trainer)
        else:
            train()
        self._buckets.stop_watching()
        self.engine.close()

    def _is_within_an_epoch(self) -> bool:
        return bool(self._job.saved and self._job.saved["place"]["taken"])

    def begin_epoch(self, begin: Callable[[], None]) -> None:
        if self._start and self._job.saved:
            lightning_api.keep_reloading_in_step(self._trainer, self._job.saved["loops"])
            if self._is_within_an_epoch():
                lightning_api.stay_in_the_epoch(self._trainer)
            self._fits = self._group.agree("compare the data", self.position.resume(self._job.saved["place"]), all)
            self._warn_of_changes(self._start)
            if not self._is_within_an_epoch():
                self.position.before_the_next_epoch(self._job.saved["place"], fits=self._fits)
                self._finish_resuming(self._start)
        begin()

    def count_from_zero(self, reset: Callable[[], None]) -> None:
        if not self._job.saved:
            reset()

    def begin_pass(self, begin: Callable[..., None], fetcher: Any) -> None:
        validation = self._job.saved.get("validation")
        if self._start and self._job.saved:
            self.position.go_to(self._job.saved["place"], fits=self._fits)
            self._finish_resuming(self._start)
        self.position.begin_pass(partial(begin, fetcher))
        if validation:
            self._step, self._is_due = self._step - 1, True  # it is saved again, with its score
            lightning_api.end_the_batch(self._trainer, is_last=validation["is_last"] and self._fits)

    def _finish_resuming(self, start: Start) -> None:
        """The generators come last, as all else may draw from them."""
        saved, job = start.manifest, self._job.manifest
        is_same = self._fits and (saved.max_steps, saved.arguments) == (job.max_steps, job.arguments)
        self.engine.check_next_steps(start, None if is_same else "the data or the Trainer's settings have changed")
        self._job.put_back_random_state(self._job.saved["own"], saved.world_size)
        self._job.saved = {}

    def _warn_of_changes(self, start: Start) -> None:
        before, now = start.manifest.world_size, self._job.manifest.world_size
        if self._group.rank == 0 and before != now:
            logger.warning(
                f"The checkpoint was saved by {before} workers and this job has {now}. Each keeps its batch size, so "
                "the rows in a step and the steps in an epoch change, and the result will differ."
            )
        if self._group.rank == 0 and self._job.saved["cut_short"]:
            logger.warning("The run had ended within an epoch. The rest of that epoch is left out, as in Lightning.")

    # The save.

    def end_batch(self, end: Callable[..., None], fetcher: Any) -> None:
        end(fetcher)  # with any validation
        trainer, every, before = self._trainer, self._every.steps, self._step
        self._step = trainer.global_step
        self._job.watch_the_score()
        self._is_due |= bool(every and self._step // every > before // every)
        self._holds_gradients = lightning_api.holds_gradients(trainer, self._step != before)
        if not self._holds_gradients:
            if self._buckets.order:
                self._buckets.stop_watching()
            self._is_due |= self.engine.due()
            if self._is_due and not lightning_api.epoch_is_over(trainer):
                self._save(trainer.current_epoch, between_epochs=False)

    def end_epoch(self, end: Callable[[], None]) -> None:
        epoch = self._trainer.current_epoch
        end()
        self.logged.epoch_ended()
        self._job.watch_the_score()
        self._is_due |= (epoch + 1) % self._every.epochs == 0
        last = lightning_api.is_finished(self._trainer)
        if last or (self._is_due and not self._holds_gradients):
            self._save(epoch, between_epochs=True, last=last)

    def validate(self, validate: Callable[[], Any]) -> Any:
        trainer = self._trainer
        if trainer.validating and self._can_save_in_the_validation():
            with keeping_random_state():
                rest = self._rank_record(between_epochs=False, last=False)
            pending = {"is_last": lightning_api.is_last_batch(trainer)}
            self._before_validation = {**rest, "logged": copy.deepcopy(rest["logged"]), "validation": pending}
            self.engine.evaluation_begins()
        try:
            return validate()
        finally:
            self._before_validation = None

    def _can_save_in_the_validation(self) -> bool:
        """A rank with more batches would ask for a save while the others wait for it elsewhere."""
        trainer = self._trainer
        if lightning_api.holds_gradients(trainer, trainer.global_step != self._step):
            return False
        return self._group.agree("validate", str(trainer.num_val_batches), lambda each: len(set(each)) == 1)

    def end_validation_batch(self) -> None:
        """A preemption notice saves the step as it was before this validation, which a resume then runs first."""
        if self._before_validation and self.engine.is_due_in_the_evaluation():
            now = rank_state.random_state()
            if lightning_api.is_last_batch(self._trainer):  # no batch of a resume would log them again
                self._before_validation["logged"]["latest"] |= self.logged.of_the_epoch()
            self._save(self._trainer.current_epoch, between_epochs=False)
            self._job.put_back_random_state(now, self._group.size)

    def _rank_record(self, *, between_epochs: bool, last: bool) -> dict[str, Any]:
        """What Lightning's own file leaves out."""
        return {
            "own": self._job.own(),
            "loops": lightning_api.loop_state(self._trainer),
            "logged": self.logged.record(),
            "place": self.position.record(between_epochs=between_epochs),
            "order": self._buckets.order,
            "cut_short": last and lightning_api.epoch_was_cut_short(self._trainer),
        }

    def _save(self, epoch: int, *, between_epochs: bool, last: bool = False) -> None:
        self._is_due = False
        with keeping_random_state(), self.engine.writing(self._trainer.global_step, may_stage=not last) as save:
            self._job.take_metrics(epoch, finished=last)
            rest = self._before_validation or self._rank_record(between_epochs=between_epochs, last=last)
            self._job.write(save, rest, between_epochs=between_epochs)
        self.engine.store(save.step, last=last)


def _names_a_run(given: Any) -> bool:
    """Or one of a run's checkpoints, and not a file or a folder of shards that Lightning reads itself."""
    if not isinstance(given, str | os.PathLike):
        return given is not None
    path = Path(given)
    return path.suffix != ".ckpt" and not any(each.is_file() for each in (path, path / "meta.pt", path / "latest"))
