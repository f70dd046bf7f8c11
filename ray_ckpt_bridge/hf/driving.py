"""One `train()` call of a prepared Trainer: the last callback in its list, which drives the session."""

import errno
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from ..cluster.disk import files_below
from ..core.log import logger
from ..state import load_checks
from ..state.data_position import ShardReader
from ..state.gradient_order import Buckets
from ..store.transfer.local_disk import disk_full, free_bytes
from . import callback_state, exactness, order, transformers_api
from .resuming import Start
from .schedule import is_between_epochs
from .session import MARKER, Session


class NothingToTrain(Exception):
    """Leaves the Trainer's loop before its first step. The loop has no other way out that takes none."""


class Driver(TrainerCallback):
    def __init__(self, trainer: Any, session: Session, start: Start) -> None:
        self.trainer, self.session, self.start = trainer, session, start
        self.reader: ShardReader | None = None
        self._saved = start.manifest.state if start.manifest else {}
        self._replaced: dict[str, Any] = {}  # the user's values of the arguments that are overridden for now
        self._buckets: Buckets | None = None
        self._watch: exactness.DrawWatch | None = None
        self._passes = 0
        self._loader: Any = None
        self._epoch_start: str | None = None  # the generators, as this epoch found them
        session.shared_state = self._shared_state
        session.rank_state = lambda: {"data": self.reader.position()} if self.reader else {}

    def _shared_state(self) -> dict[str, Any]:
        return {
            "passes": self._passes,
            "patience": callback_state.patience_counters(self.trainer.callback_handler.callbacks),
            "gradient_order": self._buckets.order if self._buckets else [],
        }

    def _saved_by_this_rank(self) -> dict[str, Any] | None:
        ranks, group = self._saved.get("ranks", []), self.session.group
        return ranks[group.rank] if len(ranks) == group.size else None

    def _override(self, name: str, value: Any) -> None:
        self._replaced.setdefault(name, getattr(self.trainer.args, name))
        setattr(self.trainer.args, name, value)

    def give_back_arguments(self, *names: str) -> None:
        for name in self._replaced.keys() & (names or self._replaced.keys()):
            setattr(self.trainer.args, name, self._replaced.pop(name))

    @contextmanager
    def users_arguments(self) -> Iterator[None]:
        """For as long as the Trainer writes its arguments to a file."""
        ours = {name: getattr(self.trainer.args, name) for name in self._replaced}
        self.give_back_arguments()
        try:
            yield
        finally:
            for name, value in ours.items():
                self._override(name, value)

    def read_shard(self, shard: Any) -> Any:
        self.reader = ShardReader(shard)
        args, ranks = self.trainer.args, self._saved.get("ranks") or [{}]
        position = (self._saved_by_this_rank() or ranks[0]).get("data")
        if position and not self._replaced.get("ignore_data_skip", args.ignore_data_skip):
            self._override("ignore_data_skip", True)
            self.reader.resume_at(
                position,
                lambda: self.trainer._load_rng_state(self.start.folder),
                evaluates_epochs=transformers_api.eval_strategy(args) == "epoch",
            )
        return self.reader.loader()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        session, saved, resumed = self.session, self.start.manifest, state.global_step > 0
        session.check_settings(args, state)
        self._override("save_total_limit", None)  # the Trainer would prune one disk only, and at the wrong time
        self._point_to_best(state)
        if resumed:
            callback_state.restore_patience(self.trainer.callback_handler.callbacks, self._saved.get("patience", []))
            if state.global_step >= state.max_steps or (
                saved and saved.finished and state.max_steps <= saved.max_steps
            ):
                raise NothingToTrain
            load_checks.check_optimizer(
                session.group.agree, kwargs["optimizer"], self._saved_by_this_rank(), str(self.start.folder)
            )
            if saved and getattr(args, "eval_on_start", False):
                self._override("eval_on_start", False)  # an extra evaluation would cost early stopping its patience
            if session.group.rank == 0 and "ignore_data_skip" not in self._replaced:
                exactness.warn_of_data_order(args, kwargs["train_dataloader"], self._saved.get("passes", 0))
                self._watch = exactness.DrawWatch(self.trainer, within_epoch=not is_between_epochs(state))
            self._passes = max(0, self._saved.get("passes", 2) - 1)
        gradients = self._saved.get("gradient_order")
        self._buckets = Buckets(self.trainer.model_wrapped, gradients, resumed=resumed, rank=session.group.rank)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.give_back_arguments("eval_on_start")
        self._passes += 1
        if self._watch:
            self._watch.epoch_began()
        if not self.reader and self.session.group.size == args.world_size:
            self._loader = kwargs["train_dataloader"]
            if state.global_step and self._epoch_start is None:
                self._restore_order(args, state)
            self._epoch_start = order.capture(self._loader)

    def _restore_order(self, args: Any, state: Any) -> None:
        group = self.session.group
        folder = get_last_checkpoint(args.output_dir) if self.start.folder is True else str(self.start.folder)
        captured = order.read(Path(folder, transformers_api.random_state_name(args)))
        # On all ranks or on none: each takes its share of what must be the same order.
        if group.agree("restore the order of the data", captured is not None, all) and captured:
            order.put_back(self._loader, captured)
            return
        if group.rank == 0:
            exactness.warn_of_a_lost_shuffle(self._loader, state)
        if is_between_epochs(state):
            self.trainer._load_rng_state(folder)  # the Trainer is about to, and this epoch starts from there

    def _save_order(self, folder: Path) -> None:
        file = folder / transformers_api.random_state_name(self.trainer.args)
        if self._epoch_start and not is_between_epochs(self.trainer.state):
            order.write(file, self._epoch_start)
        elif self._epoch_start and transformers_api.READS_AHEAD:
            order.write(file, order.capture(self._loader))

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._watch:
            self._watch.step_began()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._buckets:
            self._buckets.stop_watching()
        self.session.step_ended(args, state, control)
        if self._watch:
            self._watch.step_ended(control)

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Early stopping may just have ended the run. If an epoch's evaluation is still to come, its save marks that.
        if control.should_training_stop and state.global_step < state.max_steps:
            self.session.schedule.mark_the_end(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.session.epoch_ended(args, state, control)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.session.schedule.saved(state, control)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Around the Trainer's own save."""
        session, state = self.session, self.trainer.state
        disk, step = session.disk, state.global_step
        session.saver.make_way()
        session.working_until = time.monotonic()
        with session.group.together(), self._explaining_a_full_disk(step):
            if disk.leads:
                disk.clear(step)
                disk.adopt(step)
                disk.folder(step).mkdir()
                if transformers_api.STAGES_SAVES:
                    (disk.folder(step) / MARKER).touch()
            session.group.agree(f"write step {step}")
            with transformers_api.expecting_a_marked_folder():
                yield
            self._save_order(disk.folder(step))
        session.written(state)
        self._point_to_best(state)

    def _point_to_best(self, state: Any) -> None:
        """The Trainer forgets the best checkpoint on any node that lacks its folder."""
        if best := self.session.best:
            state.best_model_checkpoint = best.folder or f"{self.trainer.args.output_dir}/checkpoint-{best.step}"

    @contextmanager
    def _explaining_a_full_disk(self, step: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # torch reports a full disk as a failed assertion
            output = self.session.disk.output
            free = free_bytes(output)
            no_space = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error)
            if not no_space and free > 1 << 20:
                raise
            written = sum(mark.size for mark in files_below(self.session.disk.folder(step)).values())
            needed = max(load_checks.checkpoint_bytes(self.trainer.model, self.trainer.optimizer), written + free + 1)
            raise disk_full(output, needed, free + written, f"save step {step}") from error

    def say_nothing_is_left(self) -> None:
        if self.session.group.rank == 0:
            logger.info(
                f"Training had ended at step {self.trainer.state.global_step}, so no step is taken. To train on, raise "
                "max_steps or num_train_epochs; to start over, use a new run name."
            )
