"""One `fit()` on one rank: Lightning's loops as calls to the engine. `lightning_api.follow` says who calls what."""

import copy
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ..cluster.ray import shards
from ..cluster.run import Run, keeping_random_state
from ..core import layouts
from ..core.batching import Split
from ..core.log import logger
from ..core.secrets.redaction import redacted
from ..engine import overridden
from ..engine.engine import Engine
from ..engine.objects import Objects
from ..engine.options import Options
from ..engine.parts import Save, Start
from ..state import rank_state
from ..state.gradient_order import Buckets
from ..upstream import dcp_api
from ..upstream.patching import patched
from . import lightning_api
from .checkpoint_files import CheckpointFiles
from .job import LightningJob
from .position import FitPosition
from .resize import Resize
from .trackers import Boards

_EPOCH, _LOADERS = "epoch", "loaders"
_PATIENCE = 8  # batches that a save waits for another optimizer's step, before it stores that one's gradients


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
        self._objects = Objects(
            group, self._job, is_elastic=run.host.is_elastic, pickles=True, weights_only=self._job.weights_only
        )
        self._files, self.resize = CheckpointFiles(trainer), Resize(trainer)
        self.engine = Engine(run, group, folder, self._job, [self._objects, self._files], options, keep=1)
        self._job.load_zero = self.engine.load_zero
        self.position, self.logged = FitPosition(trainer, run, group, self.resize), lightning_api.Logged(trainer)
        self._following, self._patches = (
            lightning_api.follow(trainer, self),
            self._files.following(self.engine.wait_for_commit),
        )
        self._patches.enter_context(lightning_api.follow_loaders(trainer, self))
        self._boards = Boards(run, trainer, self._patches)
        for finder, method in lightning_api.finders(trainer):
            self._patches.enter_context(patched(finder, **{method: partial(self._find, getattr(finder, method))}))
        self._optimizer_steps: Counter[str] = Counter()  # before the latest batch
        self._waited = 0
        self._start: Start | None = None
        self._before_validation: dict[str, Any] | None = None  # what this rank would have saved then
        self._step = 0  # after the latest batch
        self._is_due = self._holds_gradients = self._fits = self._is_built = False

    def end(self, error: BaseException | None = None) -> None:
        self._run.host.validation = False
        for each in (self._following, self._patches, self.position, self.resize, self._objects):
            each.close()
        if error:
            self.engine.abandon(error)

    # The resume.

    def resume(self) -> None:
        """Before the loaders are made. `ckpt_path` counts only in a run that has no checkpoint of its own."""
        given = lightning_api.argument_of_fit("ckpt_path")
        is_a_run = self._group.decide("read ckpt_path", lambda: _names_a_run(given))
        start = self._start = self.engine.resume(given if is_a_run else None)
        shards.load(self._run, start.folder if start else None)
        self.position.awaits_resume = bool(start)
        if start:
            overridden.announce(self._run, start, given, "ckpt_path")
            self._job.saved = self._job.read_record(start, self._group.rank)
            self.resize.meant = Split(*self._job.saved["place"]["meant"])
            self._objects.open(start.folder, start)

    def _find(self, find: Callable[..., None], *args: Any) -> None:
        """A finder's trial steps are no training. What it finds is in the checkpoint."""
        if not self._start:
            self._following.close()
            find(*args)
            self._following = lightning_api.follow(self._trainer, self)

    def _note_the_objects(self) -> None:
        """As they are built: before the load, which under a sharding strategy comes after the wrapping."""
        if not self._is_built:
            self._is_built = True
            self._objects.built()

    def wrap(self, wrap: Callable[..., None], trainer: Any) -> None:
        start = self._start
        if (
            start
            and start.manifest.layout in layouts.LIGHTNING_ZERO
            and self.resize.meant
            and self.resize.meant.replicas != self._group.size
        ):
            trainer.fit_loop.setup_data()  # the engine is about to fix its accumulation, which depends on the loader
        wrap(trainer)
        self._note_the_objects()
        self._objects.begin()
        self.engine.before_loading()

    def load_optimizers(self, load: Callable[[], None]) -> None:
        with self._objects.loading_optimizers():
            load()

    def load(self, restore: Callable[..., None], given: Any = None, weights_only: bool | None = None) -> None:
        is_wrapped = self._is_built
        self._note_the_objects()
        if self._start:
            with (
                self._objects.loading_optimizers() if is_wrapped else nullcontext(),
                self._objects.loading_weights(),
                self._files.loading(),
            ):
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
        self._step, is_same_size = trainer.global_step, bool(start and start.manifest.world_size == group.size)
        self._buckets = Buckets(trainer.strategy.model, saved.get("order"), resumed=is_same_size, rank=group.rank)
        if start:
            lightning_api.go_on(trainer, saved["loops"])
            self.logged.resume(saved["logged"], with_sums=self._is_within_an_epoch() and start.notes is not None)
            self.engine.load(start, [self._job, self._objects, self._files])
            self.engine.go_on_from(start)
        else:
            self.engine.before_training(loaded=self._step > 0)
        self._boards.training_begins()
        self.engine.expect_saves()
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

    def set_up(self, set_up: Callable[[], None]) -> None:
        """`on_train_start` may create what is restored into."""
        set_up()
        self._objects.set_up(may_hold_gradients=not self._trainer.lightning_module.automatic_optimization)
        if self._start:
            with self._job.naming_a_refusal(self._start):
                self._objects.restore()
            self.engine.check_loaded(self._start, self._objects)

    def make_loaders(self, make: Callable[[], None]) -> None:
        is_by_a_hook, is_repeated = lightning_api.makes_loaders_by_a_hook(self._trainer), self.position.awaits_resume
        with self._objects.repeats.around(_LOADERS, is_repeated=is_repeated) if is_by_a_hook else nullcontext():
            self.position.make_loaders(make)

    def _is_within_an_epoch(self) -> bool:
        return bool(self._job.saved and self._job.saved["place"]["taken"])

    def begin_epoch(self, begin: Callable[[], None]) -> None:
        trainer, start, saved, is_within = self._trainer, self._start, self._job.saved, self._is_within_an_epoch()
        if start and saved:
            lightning_api.keep_reloading_in_step(trainer, saved["loops"])
            if is_within:
                lightning_api.stay_in_the_epoch(trainer)
            else:
                self._find_the_data(start)
                self.position.before_the_next_epoch(saved["place"], fits=self._fits)
                self._finish_resuming(start)
        trainer.fit_loop.setup_data()
        with (
            self._objects.repeats.around(_EPOCH, is_repeated=is_within)
            if lightning_api.preparing_epochs(trainer)
            else nullcontext()
        ):
            begin()
            if is_within:
                lightning_api.prepare_the_epoch(trainer)
        if start and is_within:
            self._find_the_data(start)

    def _find_the_data(self, start: Start) -> None:
        self._fits = self._group.agree("compare the data", self.position.resume(self._job.saved["place"]), all)
        if self._group.rank == 0 and self._job.saved["cut_short"]:
            logger.warning("The run had ended within an epoch. The rest of that epoch is left out, as in Lightning.")

    def count_from_zero(self, reset: Callable[[], None]) -> None:
        if not self._job.saved:
            reset()

    def begin_pass(self, begin: Callable[..., None], fetcher: Any) -> None:
        validation = self._job.saved.get("validation")
        if (start := self._start) and self._job.saved:
            self.position.go_to(self._job.saved["place"], partial(self._saved_cursors, start), fits=self._fits)
            self._finish_resuming(start)
        self.position.begin_pass(partial(begin, fetcher))
        if validation:
            self._step, self._is_due = self._step - 1, True  # it is saved again, with its score
            lightning_api.end_the_batch(self._trainer, is_last=validation["is_last"] and self._fits)

    def _saved_cursors(self, start: Start) -> list[Any]:
        """Only after a resize does each disk hold every rank's record."""
        if start.manifest.world_size == self._group.size:
            return dcp_api.gather(self._job.saved["place"]["cursor"])
        return [self._job.read_record(start, rank)["place"]["cursor"] for rank in range(start.manifest.world_size)]

    def _finish_resuming(self, start: Start) -> None:
        """The generators come last, as all else may draw from them."""
        saved, job = start.manifest, self._job.manifest
        is_same = self._fits and (saved.max_steps, saved.arguments) == (job.max_steps, job.arguments)
        self.engine.check_next_steps(start, None if is_same else "the data or the Trainer's settings have changed")
        self._job.put_back_random_state(self._job.saved["own"], saved.world_size)
        self._job.saved = {}
        self._objects.resumed()

    # The save.

    def see_loss(self, loss: Any) -> None:
        if probe := self.engine.probe():
            probe.see_loss(loss)
        trainer, history = self._trainer, self._run.events.history
        history.step_ended(trainer.global_step)
        if loss is not None and trainer.global_step != self._step:  # Lightning has divided it for the accumulation
            history.see_loss(trainer.global_step, loss, times=trainer.accumulate_grad_batches)

    def begin_batch(self, batch: Any) -> None:
        self._run.events.history.step_begins(self._trainer.global_step)
        if probe := self.engine.probe():
            probe.see_batch(batch)
        self._optimizer_steps = self._objects.gradients.steps.copy()

    def end_batch(self, end: Callable[..., None], fetcher: Any) -> None:
        end(fetcher)  # with any validation
        trainer, every, before = self._trainer, self._every.steps, self._step
        self._step = trainer.global_step
        self._job.watch_the_score()
        self._objects.sample()
        self._is_due |= bool(every and self._step // every > before // every)
        self._holds_gradients = lightning_api.holds_gradients(trainer, self._step != before)
        if not self._holds_gradients:
            if self._buckets.order:
                self._buckets.stop_watching()
            is_scheduled, is_urgent = self._is_due, self.engine.due()
            if not (is_scheduled or lightning_api.epoch_is_over(trainer)):
                self._snapshot(trainer.current_epoch, between_epochs=False)
            self._is_due |= is_urgent
            self._holds_gradients = self._is_due and self._awaits_another_optimizer()
            if self._is_due and not (self._holds_gradients or lightning_api.epoch_is_over(trainer)):
                self._save(trainer.current_epoch, between_epochs=False)

    def _awaits_another_optimizer(self) -> bool:
        """Under manual optimization: whether one that did not step in the latest batch has gradients."""
        if self._trainer.lightning_module.automatic_optimization or self._waited >= _PATIENCE:
            return False
        gradients, self._waited = self._objects.gradients, self._waited + 1
        idle = [name for name in gradients.pending() if gradients.steps[name] == self._optimizer_steps[name]]
        return self._group.agree("look for pending gradients", bool(idle), any)

    def end_epoch(self, end: Callable[[], None]) -> None:
        epoch = self._trainer.current_epoch
        end()
        self.logged.epoch_ended()
        self._objects.repeats.forget(_EPOCH)
        self._job.watch_the_score()
        self._is_due |= (epoch + 1) % self._every.epochs == 0
        self._holds_gradients = self._holds_gradients or (self._is_due and self._awaits_another_optimizer())
        last = lightning_api.is_finished(self._trainer)
        if last or (self._is_due and not self._holds_gradients):
            self._save(epoch, between_epochs=True, last=last)
        elif not (self._is_due or self._holds_gradients):
            self._snapshot(epoch, between_epochs=True)

    def validate(self, validate: Callable[[], Any]) -> Any:
        trainer = self._trainer
        if trainer.validating and self._can_save_in_the_validation():
            with keeping_random_state():
                rest = self._rank_record(between_epochs=False, last=False)
            pending = {"is_last": lightning_api.is_last_batch(trainer)}
            self._before_validation = {**rest, "logged": copy.deepcopy(rest["logged"]), "validation": pending}
            self._objects.hold(True)
            self.engine.evaluation_begins()
        try:
            return validate()
        finally:
            self._before_validation = None
            self._objects.hold(False)

    def _can_save_in_the_validation(self) -> bool:
        """A rank with more batches would ask for a save while the others wait for it elsewhere."""
        trainer = self._trainer
        if lightning_api.holds_gradients(trainer, trainer.global_step != self._step):
            return False
        return self._group.agree("validate", str(trainer.num_val_batches), lambda each: len(set(each)) == 1)

    def end_validation_batch(self) -> None:
        """A preemption notice saves the step as it was before this validation, which a resume then runs first."""
        if self._before_validation and self.engine.is_due_in_the_evaluation():
            if lightning_api.is_last_batch(self._trainer):  # no batch of a resume would log them again
                self._before_validation["logged"]["latest"] |= self.logged.of_the_epoch()
            self._save(self._trainer.current_epoch, between_epochs=False)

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

    def _write(self, save: Save, *, epoch: int, between_epochs: bool, last: bool = False) -> None:
        with keeping_random_state():
            self._job.take_metrics(epoch, finished=last)
            rest = self._before_validation or self._rank_record(between_epochs=between_epochs, last=last)
            self._job.write(save, rest, between_epochs=between_epochs)

    def _snapshot(self, epoch: int, *, between_epochs: bool) -> None:
        write = partial(self._write, epoch=epoch, between_epochs=between_epochs)
        self.engine.snapshot(self._trainer.global_step, write, self._job.snapshot_obstacle)

    def _save(self, epoch: int, *, between_epochs: bool, last: bool = False) -> None:
        self._boards.saving()
        self._is_due, self._waited, random = False, 0, rank_state.random_state()
        with keeping_random_state(), self.engine.writing(self._trainer.global_step, may_stage=not last) as save:
            self._write(save, epoch=epoch, between_epochs=between_epochs, last=last)
        self.engine.store(save.step, last=last)
        self._job.put_back_random_state(random, self._group.size)  # a hook may have drawn


def _names_a_run(given: Any) -> bool:
    """Or one of a run's checkpoints, and not a file or a folder of shards that Lightning reads itself."""
    if not isinstance(given, str | os.PathLike):
        return given is not None
    path = Path(given)
    return path.suffix != ".ckpt" and not any(each.is_file() for each in (path, path / "meta.pt", path / "latest"))
