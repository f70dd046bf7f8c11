"""One `fit()` on one rank: Lightning's loops as calls to the engine. `lightning_api.follow` says who calls what."""

import os
import tempfile
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ..cluster.engine import Engine, Options, Start
from ..cluster.ray import shards
from ..cluster.run import Run, keeping_random_state
from ..core import layouts
from ..core.log import logger
from ..state import rank_state
from ..state.gradient_order import Buckets
from . import hparams, lightning_api
from .place import Place, unpack
from .state import LightningState


class Every(NamedTuple):
    epochs: int
    steps: int | None


class Session:
    def __init__(self, run: Run, trainer: Any, named: Mapping[str, Any], options: Options, every: Every) -> None:
        self._trainer, self._every, self._speaks = trainer, every, run.worker.rank == 0
        self._state = LightningState(run, trainer, named)
        root = tempfile.gettempdir() if "://" in trainer.default_root_dir else trainer.default_root_dir
        self.engine = Engine(run, Path(root, "ray-ckpt", run.worker.run_name).absolute(), self._state, options, keep=1)
        self.place, self.logged = Place(trainer, self.engine.group), lightning_api.Logged(trainer)
        self._following = lightning_api.follow(trainer, self)
        self._start: Start | None = None
        self._saved: dict[str, Any] = {}  # this rank's file, until training has gone on from it
        self._step = 0  # after the latest batch
        self._is_due = self._holds_gradients = self._fits = False

    def end(self, error: BaseException | None = None) -> None:
        self._following.close()
        self.place.close()
        if error:
            self.engine.abandon(error)

    # The resume.

    def resume(self, given: Any = None) -> None:
        """Before the loaders are made, which `configure_optimizers` may ask for."""
        start = self._start = self.engine.resume(given)
        shards.load(self.engine.run, start.folder if start else None)
        self.place.awaits_resume = bool(start)

    def load(self, restore: Callable[..., None], given: Any = None, weights_only: bool | None = None) -> None:
        """`given` is `ckpt_path`. It counts only in a run that has no checkpoint of its own."""
        if not self._start and self.engine.group.decide("read ckpt_path", lambda: _names_a_run(given)):
            self.resume(given)
        if self._start:
            self._load(self._start, restore, weights_only=lightning_api.is_weights_only())
            return
        if self._speaks:
            self._announce_the_start(given)
        restore(given, weights_only)

    def _load(self, start: Start, restore: Callable[..., None], *, weights_only: bool) -> None:
        rank, saved_by = self.engine.group.rank, start.manifest.world_size
        with lightning_api.naming_a_refusal(start.folder) if weights_only else nullcontext():
            self._saved = rank_state.read(start.folder, rank, saved_by, weights_only=weights_only)
            unpack(self._saved["place"], weights_only=weights_only)
            lightning_api.load(self._trainer, restore, start.folder / layouts.LIGHTNING_FILE, weights_only=weights_only)

    def _announce_the_start(self, given: Any) -> None:
        run, store = self.engine.run, self.engine.run.store(None)
        with keeping_random_state():
            has_others = not (given or run.stage) and run.worker.listed(store)
        if has_others:
            logger.warning(
                f"Starting from step 0, though {store.uri} has checkpoints that other code reported. To go on from "
                f"one, pass its {layouts.LIGHTNING_FILE} as ckpt_path."
            )
        else:
            whence = f"{given}, as Lightning alone would" if given else "step 0"
            logger.info(f"Starting from {whence}: {store.uri} has no checkpoint yet.")

    def check_sanity(self, check: Callable[[], None]) -> None:
        if not self._start:
            check()

    def train(self, train: Callable[[], None]) -> None:
        trainer, start, saved, group = self._trainer, self._start, self._saved, self.engine.group
        self._step = trainer.global_step
        self._buckets = Buckets(trainer.strategy.model, saved.get("order"), resumed=bool(start), rank=group.rank)
        if start:
            lightning_api.go_on(trainer, saved["loops"])
            self.logged.resume(saved["logged"], with_sums=self._is_within_an_epoch() and start.notes is not None)
            with group.together():
                self._state.load(start, saved["own"])
        if start and lightning_api.is_finished(trainer):
            if self._speaks:
                how = "was stopped early" if trainer.should_stop else "has reached its end"
                logger.info(f"The run {how} at step {self._step}, so no further step is taken.")
            self._state.put_back_random_state(saved["own"], start.manifest.world_size)
            lightning_api.end_without_a_step(trainer)
        else:
            train()
        self._buckets.stop_watching()
        self.engine.close()

    def _is_within_an_epoch(self) -> bool:
        return bool(self._saved and self._saved["place"]["taken"])

    def begin_epoch(self, begin: Callable[[], None]) -> None:
        if self._start and self._saved:
            lightning_api.keep_reloading_in_step(self._trainer, self._saved["loops"])
            if self._is_within_an_epoch():
                lightning_api.stay_in_the_epoch(self._trainer)
            self._fits = self.engine.group.agree("compare the data", self.place.resume(self._saved["place"]), all)
            self._warn_of_changes(self._start)
            if not self._is_within_an_epoch():
                self.place.before_the_next_epoch(self._saved["place"], fits=self._fits)
                self._go_on(self._start)
        begin()

    def count_from_zero(self, reset: Callable[[], None]) -> None:
        if not self._saved:
            reset()

    def begin_pass(self, begin: Callable[..., None], fetcher: Any) -> None:
        if self._start and self._saved:
            self.place.go_to(self._saved["place"], fits=self._fits)
            self._go_on(self._start)
        self.place.begin_pass(partial(begin, fetcher))

    def _go_on(self, start: Start) -> None:
        """The generators come last, as all else may draw from them."""
        saved, job = start.manifest, self._state.job
        is_same = self._fits and (saved.max_steps, saved.arguments) == (job.max_steps, job.arguments)
        self.engine.check_the_next_steps(start, None if is_same else "the data or the Trainer's settings have changed")
        self._state.put_back_random_state(self._saved["own"], saved.world_size)
        self._saved = {}

    def _warn_of_changes(self, start: Start) -> None:
        before, now = start.manifest.world_size, self._state.job.world_size
        if self._speaks and before != now:
            logger.warning(
                f"The checkpoint was saved by {before} workers and this job has {now}. Each keeps its batch size, so "
                "the rows in a step and the steps in an epoch change, and the result will differ."
            )
        if self._speaks and self._saved["cut_short"]:
            logger.warning("The run had ended within an epoch. The rest of that epoch is left out, as in Lightning.")

    # The save.

    def end_batch(self, end: Callable[..., None], fetcher: Any) -> None:
        end(fetcher)  # with any validation
        trainer, every, before = self._trainer, self._every.steps, self._step
        self._step = trainer.global_step
        self._state.watch_the_score()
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
        self._state.watch_the_score()
        self._is_due |= (epoch + 1) % self._every.epochs == 0
        last = lightning_api.is_finished(self._trainer)
        if last or (self._is_due and not self._holds_gradients):
            self._save(epoch, between_epochs=True, last=last)

    def _save(self, epoch: int, *, between_epochs: bool, last: bool = False) -> None:
        trainer, engine, self._is_due = self._trainer, self.engine, False
        with keeping_random_state(), engine.writing(self._step) as folder:
            self._state.take_metrics(epoch, finished=last)
            rest: dict[str, Any] = {
                "own": self._state.own(),
                "loops": lightning_api.loop_state(trainer),
                "logged": self.logged.record(),
                "place": self.place.record(between_epochs=between_epochs),
                "order": self._buckets.order,
                "cut_short": last and lightning_api.epoch_was_cut_short(trainer),
            }
            rank_state.write(folder, engine.group.rank, rest)
            obstacle = lightning_api.own_way_of_saving(trainer)
            staging = nullcontext() if last else engine.staging(folder, layouts.is_lightnings, obstacle)
            with staging, hparams.without_credentials(trainer.strategy):
                lightning_api.save(trainer, folder / layouts.LIGHTNING_FILE, between_epochs=between_epochs)
            self._state.put_back_random_state(rest["own"], engine.group.size)  # a hook may have drawn
        engine.store(self._step, last=last)


def _names_a_run(given: Any) -> bool:
    """Or one of a run's checkpoints, and not a file or a folder of shards that Lightning reads itself."""
    if not isinstance(given, str | os.PathLike):
        return given is not None
    path = Path(given)
    return path.suffix != ".ckpt" and not any(each.is_file() for each in (path, path / "meta.pt", path / "latest"))
