"""`Checkpointer`: the engine, for a training loop of the user's own."""

import operator
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, Generic, TypeVar

from ..cluster.hosts.local import LocalHost
from ..cluster.ray import shards
from ..cluster.run import Run, current_run
from ..core import layouts
from ..core.errors import ConfigurationError, ResumeError
from ..core.log import logger
from ..core.units import Duration
from ..engine import overridden
from ..engine.engine import Engine
from ..engine.options import ASK_FOR_SNAPSHOTS, Options, Staged
from ..engine.parts import Save, Start
from ..state import rank_state
from ..store import arguments
from ..store.transfer.retry import DEFAULT_TIMEOUT
from .job import LoopJob

T = TypeVar("T")
_OWN_FILES = f"they would lack the files that writing() may add. {ASK_FOR_SNAPSHOTS}"


class Checkpointer:
    """Saves and resumes any PyTorch training loop. All ranks make the same calls, from the training thread.

    `folder` is on each node's own disk, and checkpoints go where Ray's `RunConfig` says. Outside Ray Train they stay
    in `folder`. `state` names what to save: modules, optimizers, loaders, an `Accelerator`, a DeepSpeed engine,
    tensors, generators, containers, and anything with `state_dict` and `load_state_dict`. The options are those of
    `RayTrainReportCallback`.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        state: Mapping[str, Any] | None = None,
        *,
        background: bool = True,
        save_every: Duration | None = None,
        timeout: Duration = DEFAULT_TIMEOUT,
        on_divergence: str = "warn",
        staged: Staged = True,
        keep_every: int | None = None,
        snapshot_every: Duration | None = "auto",
    ) -> None:
        options = Options.parse(background, save_every, timeout, on_divergence, staged, keep_every, snapshot_every)
        output = arguments.local_folder(folder)
        run = self._run = current_run() or Run(LocalHost(output))
        group = self._group = run.begin_stage(options.timeout)
        self._job = LoopJob(run, group, {} if state is None else state)
        self._engine: Engine | None = Engine(run, group, output, self._job, [self._job.objects], options, keep=1)
        self._job.load_zero, self._job.passes.on_batch = self._engine.load_zero, self._batch_ended
        self._step: int | None = None  # of the resume, or of the latest save
        self._dues, self._is_due = 0, False
        self._restored: Start | None = None
        self._is_restored_in_use = self._may_lack_files = False
        self._is_unasked = options.snapshot_every == "auto"
        with self._using() as engine:
            run.is_in_use = True
            self._job.check()
            engine.before_loading()
            engine.before_training(loaded=False)
            engine.expect_saves()
            run.events.history.step_begins(0)

    @property
    def restored(self) -> str | None:
        """The verified folder of the checkpoint that `resume` loaded. Your own files stay there until `close`."""
        self._is_restored_in_use = self._job.counters.has_own_files = True
        self._uses_own_files()
        return str(self._restored.folder) if self._restored else None

    def _uses_own_files(self) -> None:
        if self._engine:
            self._engine.stop_snapshots(_OWN_FILES)
        if self._may_lack_files:
            raise ResumeError(
                "This loop has resumed from a snapshot, which lacks any files of its own. Ray's next attempt starts "
                "from the newest checkpoint. To take no snapshots, pass snapshot_every=None."
            )

    def resume(self, start: Any = None) -> int:
        """Load the newest intact checkpoint into `state` and the global generators, and return its step.

        A fresh run gives 0, or starts from `start`: a run or a checkpoint, as a URI, a path or a Ray `Checkpoint`.
        """
        with self._using() as engine:
            if self._step is not None:
                raise ConfigurationError("resume() comes once, before the first save.")
            self._group.agree(f"resume {self._job.names}")
            if found := engine.resume(start):
                overridden.announce(self._run, found, start, "resume(start)")
                engine.load(found, [self._job])
                engine.check_loaded(found, self._job.objects)
                engine.go_on_from(found)
                self._job.epochs.loaded()
                engine.check_next_steps(found)
                engine.keep_local(found.manifest.step)
                self._restored, self._may_lack_files = found, found.is_a_snapshot and self._is_unasked
            elif self._group.rank == 0:
                logger.info(f"Starting from step 0: {self._run.uri} has no checkpoint yet.")
            shards.load(self._run, found.folder if found else None)
            self._step = found.manifest.step if found else 0
            self._run.events.history.step_begins(self._step, anew=True)
            return self._step

    def epochs(self, count: int) -> Iterator[int]:
        """The epochs that are left of `count`. One that was saved within its loop over batches comes again.
        After a loop that was left by `break`, a resume gives none, unless `count` has changed."""
        if isinstance(count, bool) or not hasattr(count, "__index__") or count < 0:
            raise ConfigurationError(f"count={count!r:.100} is not a number of epochs. Pass one, such as 10.")
        return self._job.epochs.epochs(operator.index(count))

    def batches(self, loader: Iterable[T]) -> "Batches[T]":
        """The batches of the loader that is trained on, as it would give them, from the saved place on."""
        if not (hasattr(loader, "__iter__") or hasattr(loader, "__getitem__")):
            raise ConfigurationError(f"loader={loader!r:.100} cannot be iterated. Pass a DataLoader or any iterable.")
        return Batches(loader, self._begin_pass)

    def _begin_pass(self, loader: Any) -> Iterator[Any]:
        with self._using():
            return self._job.passes.batches(loader)

    def _batch_ended(self) -> None:
        if self._engine and not self._job.marks_steps and self._job.hooks.has_stepped():
            self._end_step()

    def _end_step(self) -> None:
        if self._engine:
            self._job.step_ended()
            self._engine.step_ended()
            self._job.hooks.follow(self._engine.probe())

    def due(self, step: int | None = None) -> bool:
        """Call it once in each step. It reports a finished save, and is true on all ranks alike when a preemption
        notice, a resize or `save_every` asks for one. Passing the step says that `state` holds all that the loop
        needs here, so a snapshot may be taken."""
        if not self._dues and self._engine and {"writing", "restored"} & {*sys._getframe(1).f_code.co_names}:
            self._engine.stop_snapshots(_OWN_FILES)
        with self._using() as engine:
            self._dues, self._job.marks_steps = self._dues + 1, True
            if step is not None:
                step = self._checked(step)
            self._run.events.history.step_ended(step)
            self._job.hooks.has_stepped()
            self._job.step_ended()
            self._is_due |= engine.due()
            if step is not None and self._job.can_be_saved_unseen():
                engine.snapshot(step, self._before_a_snapshot, lambda is_asked, is_forced: None)
            if is_due := self._is_due and not (self._job.hidden_gradients() or self._job.epochs.is_repeating):
                self._is_due = False
            return is_due

    def _before_a_snapshot(self, save: Save) -> None:
        self._job.take_metrics({})

    def save(self, step: int, metrics: Mapping[str, Any] | None = None) -> None:
        """Save `state` and each rank's generators. Ray gets rank 0's `metrics`."""
        with self._writing(step, metrics):
            pass

    def writing(self, step: int, metrics: Mapping[str, Any] | None = None) -> AbstractContextManager[Path]:
        """As `save`, with an empty folder for files that any rank writes. `state` is saved as the block ends."""
        if self._engine:
            self._engine.stop_snapshots(_OWN_FILES)
        return self._writing(step, metrics)

    @contextmanager
    def _writing(self, step: int, metrics: Mapping[str, Any] | None) -> Iterator[Path]:
        with self._using() as engine:
            step = self._checked(step)
            self._job.take_metrics({} if metrics is None else metrics)
            if self._job.epochs.is_repeating and step == self._step:
                if self._group.rank == 0:
                    logger.info(f"Step {step} is not saved again: its epoch is only on the way back to its next batch.")
                with tempfile.TemporaryDirectory() as unused:
                    yield Path(unused)
                return
            self._run.events.history.see_metrics(step, metrics or {})
            self._batch_ended()
            engine.compare_steps()
            engine.wait_for_commit()
            self._group.agree(f"save step {step} of {self._job.names}, having called due() {self._dues} times")
            self._free_what_was_loaded(engine)
            with engine.writing(step) as save:
                yield save.folder
                random = rank_state.random_state()
            engine.store(step)
            # Pickling may have drawn from the generators.
            rank_state.put_back_random_state(random, self._group.rank, self._group.size, step)
            self._step = step

    def _free_what_was_loaded(self, engine: Engine) -> None:
        """Unless the user has asked for that folder, only the user's own files stay in it, once there is a newer."""
        if self._restored and self._restored.manifest.step != self._step and not self._is_restored_in_use:
            engine.delete_local(self._restored.manifest.step, layouts.LOOP_STATE)

    def wait(self) -> None:
        """Until the save in flight is committed and reported."""
        with self._using() as engine:
            engine.wait_for_previous_save()

    def close(self) -> None:
        """Wait for the save in flight, and end. Leaving the `with` block does this."""
        if self._engine:
            with self._using() as engine:
                engine.wait_for_commit()
                self._group.agree("close the Checkpointer")
                self._batch_ended()
                engine.close()
            self._engine = None
            self._job.close()

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None:
            self.close()
        else:
            self._abandon(error)

    @contextmanager
    def _using(self) -> Iterator[Engine]:
        """One rank's error is every rank's, and is the end of this Checkpointer."""
        if self._engine is None:
            raise ConfigurationError("This Checkpointer was closed, or has failed. Make a new one.")
        try:
            yield self._engine
        except BaseException as error:
            self._abandon(error)
            raise
        self._job.hooks.end_step = None if self._job.marks_steps else self._end_step
        self._job.hooks.follow(self._engine.probe())

    def _abandon(self, error: BaseException) -> None:
        engine, self._engine = self._engine, None
        self._job.close()
        if engine:
            engine.abandon(error)

    def _checked(self, step: Any) -> int:
        if isinstance(step, bool) or not hasattr(step, "__index__") or not 0 <= operator.index(step) < 10**18:
            raise ConfigurationError(f"step={step!r:.100} is not a step. Pass a whole number, such as 500.")
        if step < (self._step or 0):
            raise ConfigurationError(
                f"Step {step} would become the newest checkpoint, though the run is at step {self._step}. Count on "
                "from what resume() returns, and across epochs."
            )
        return operator.index(step)


class Batches(Generic[T]):
    """Each iteration is a pass. It has the loader's length, for a progress bar."""

    def __init__(self, loader: Any, begin: Callable[[Any], Iterator[T]]) -> None:
        self._loader, self._begin = loader, begin
        self._pass: Iterator[T] | None = None

    def __iter__(self) -> Iterator[T]:
        return self._pass or self._begin(self._loader)

    def __next__(self) -> T:
        self._pass = iter(self)
        return next(self._pass)

    def __len__(self) -> int:
        return len(self._loader)
