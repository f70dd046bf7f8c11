"""`Checkpointer`: the engine, for a training loop of the user's own."""

import operator
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..cluster.hosts.local import LocalHost
from ..cluster.ray import shards
from ..cluster.run import Run, current_run
from ..core import layouts
from ..core.errors import ConfigurationError
from ..core.log import logger
from ..core.units import Duration
from ..engine.engine import Engine
from ..engine.options import Options
from ..engine.parts import Start
from ..store import arguments
from ..store.transfer.retry import DEFAULT_TIMEOUT
from .job import LoopJob


class Checkpointer:
    """Saves and resumes any PyTorch training loop. All ranks make the same calls, from the training thread.

    `folder` is on each node's own disk, and checkpoints go where Ray's `RunConfig` says. Outside Ray Train they stay
    in `folder`. `state` names what to save: modules, optimizers, tensors, generators, dicts, lists, and anything with
    `state_dict` and `load_state_dict`. The options are those of `RayTrainReportCallback`.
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
        staged: bool = True,
        keep_every: int | None = None,
    ) -> None:
        options = Options.parse(background, save_every, timeout, on_divergence, staged, keep_every)
        output = arguments.local_folder(folder)
        run = self._run = current_run() or Run(LocalHost(output))
        group = self._group = run.begin_stage(options.timeout)
        self._job = LoopJob(run, group, {} if state is None else state)
        self._engine: Engine | None = Engine(run, group, output, self._job, (), options, keep=1)
        self._step: int | None = None  # of the resume, or of the latest save
        self._dues = 0
        self._restored: Start | None = None
        self._is_restored_in_use = False
        with self._using() as engine:
            run.is_in_use = True
            self._job.check()
            engine.before_loading()
            engine.before_training(loaded=False)

    @property
    def restored(self) -> str | None:
        """The verified folder of the checkpoint that `resume` loaded. Your own files stay there until `close`."""
        self._is_restored_in_use = True
        return str(self._restored.folder) if self._restored else None

    def resume(self, start: Any = None) -> int:
        """Load the newest intact checkpoint into `state` and the global generators, and return its step.

        A fresh run gives 0, or starts from `start`: a run or a checkpoint, as a URI, a path or a Ray `Checkpoint`.
        """
        with self._using() as engine:
            if self._step is not None:
                raise ConfigurationError("resume() comes once, before the first save.")
            self._group.agree(f"resume {self._job.names}")
            if found := engine.resume(start):
                engine.load(found)
                engine.check_next_steps(found)
                engine.keep_local(found.manifest.step)
                self._restored = found
            elif self._group.rank == 0:
                logger.info(f"Starting from step 0: {self._run.uri} has no checkpoint yet.")
            shards.load(self._run, found.folder if found else None)
            self._step = found.manifest.step if found else 0
            return self._step

    def due(self) -> bool:
        """Call it once in each step. It reports a finished save, and is true on all ranks alike when a preemption
        notice or `save_every` asks for one."""
        with self._using() as engine:
            self._dues += 1
            self._job.step_ended()
            return engine.due()

    def save(self, step: int, metrics: Mapping[str, Any] | None = None) -> None:
        """Save `state` and each rank's generators. Ray gets rank 0's `metrics`."""
        with self.writing(step, metrics):
            pass

    @contextmanager
    def writing(self, step: int, metrics: Mapping[str, Any] | None = None) -> Iterator[Path]:
        """As `save`, with an empty folder for files that any rank writes. `state` is saved as the block ends."""
        with self._using() as engine:
            step = self._checked(step)
            self._job.take_metrics({} if metrics is None else metrics)
            engine.wait_for_commit()
            self._group.agree(f"save step {step} of {self._job.names}, having called due() {self._dues} times")
            self._free_what_was_loaded(engine)
            with engine.writing(step) as save:
                yield save.folder
            engine.store(step)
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
                engine.close()
            self._engine = None
            self._job.hooks.follow(None)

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
        self._job.hooks.follow(self._engine.probe())

    def _abandon(self, error: BaseException) -> None:
        engine, self._engine = self._engine, None
        self._job.hooks.follow(None)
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
