"""All that this package knows of Ray Train's internals, for both of its generations."""

import posixpath
import re
import sys
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import pyarrow.parquet as pq
import ray
import ray.train
from pyarrow.fs import FileSelector

from ...core.errors import ConfigurationError
from ...core.log import logger
from ...core.units import some
from ...store.checkpoints import CheckpointStore


class Retention(NamedTuple):
    keep: int | None = None
    key: str | None = None
    mode: str = "max"


class Notice(NamedTuple):
    """A warning that nodes of this job are about to go away."""

    nodes: list[str]
    deadline: float | None  # Unix time


class Worker(ABC):
    """This process as a Train worker."""

    filesystem: Any
    path: str  # of the run's folder, within `filesystem`
    run_id: str  # the same across one driver's retries
    channel = ""  # tells this start's conversations from earlier ones through the same key-value store
    retention = Retention()
    is_elastic = False  # whether Ray may change the number of workers
    may_be_alone = False  # whether it may go down to one
    goes_on = True  # whether the job may do more under this run once training has returned
    reports_late = True  # whether a checkpoint may be reported some steps after it was named
    reports_alone = False  # whether a rank may report without the others
    validation: Any = False  # what Ray is to validate each checkpoint by, as in `ray.train.report`

    def __init__(self, handle: Any) -> None:
        self.handle = handle
        context = ray.train.get_context()
        self.rank: int = context.get_world_rank()
        self.size: int = context.get_world_size()
        self.neighbours: int = context.get_local_world_size()  # the ranks on this node
        self.run_name: str = context.get_experiment_name()
        self.node: str = ray.util.get_node_ip_address()

    @abstractmethod
    def listed(self, store: CheckpointStore) -> list[str]:
        """The folders that Ray knows as this run's checkpoints."""

    @abstractmethod
    def report(self, name: str, metrics: dict[str, Any]) -> None:
        """Register a folder that is already stored. All ranks call it."""

    def next_name(self) -> str | None:
        """The name that Ray will give the next checkpoint, where it does not let us choose."""
        return None

    def starting_point(self) -> Any:
        """A checkpoint of another run that Ray was told to start from."""
        return None

    def notice(self) -> Notice | None:
        return None

    def id_columns(self) -> dict[str, str]:
        """Of the datasets that have a `DatasetCheckpointConfig`, by their names."""
        return {}

    def reports(self) -> int:
        """Grows with each report, also with the user's own."""
        return getattr(self.handle, "report_call_index", 0)

    def took_a_shard(self) -> bool:
        """Whether Ray has handed this worker a shard of one of the job's datasets."""
        return False

    def forget(self, names: list[str]) -> None:  # noqa: B027
        """Take checkpoints off Ray's list, and so out of its `Result` and its retention. Their files stay."""

    def stop_retries(self) -> None:  # noqa: B027
        """Ask Ray not to start the workers again. Each new start would be refused, but some jobs retry for ever."""

    def retry_once(self, failure: str, attempt: int) -> None:  # noqa: B027
        """As `stop_retries`, if another attempt of this job has had that failure."""


class _TrainV2(Worker):
    def __init__(self, handle: Any) -> None:
        super().__init__(handle)
        storage, run = handle.storage_context, handle.train_run_context
        self.filesystem, self.path = storage.storage_filesystem, storage.experiment_fs_path
        self.run_id = _plain(run.run_id)
        self.is_elastic = bool(getattr(getattr(run, "scaling_config", None), "elasticity_enabled", False))
        self.may_be_alone = self.is_elastic and run.scaling_config.min_workers <= 1
        config = run.run_config.checkpoint_config
        self.retention = Retention(config.num_to_keep, config.checkpoint_score_attribute, config.checkpoint_score_order)

    def listed(self, store: CheckpointStore) -> list[str]:
        return store.listed_by_ray() or []

    def report(self, name: str, metrics: dict[str, Any]) -> None:
        if modes := getattr(ray.train, "CheckpointUploadMode", None):
            stored = ray.train.Checkpoint(posixpath.join(self.path, name), self.filesystem)
            options = {"validation": self.validation} if self.validation else {}
            ray.train.report(
                metrics, stored, checkpoint_dir_name=name, checkpoint_upload_mode=modes.NO_UPLOAD, **options
            )
        else:
            _report_nothing_new(metrics, checkpoint_dir_name=name)

    def notice(self) -> Notice | None:
        # The public getter is a collective, and would hang on a rank that is already gone.
        info = getattr(getattr(self.handle, "preemption_context", None), "preemption_info", None)
        return info and Notice(list(info.preempted_node_ids), info.deadline_ms and info.deadline_ms / 1000)

    def id_columns(self) -> dict[str, str]:
        datasets = getattr(self.handle.train_run_context, "dataset_config", None)
        return {name: each.id_column for name, each in getattr(datasets, "dataset_checkpoint_configs", {}).items()}

    def took_a_shard(self) -> bool:
        return bool(getattr(getattr(self.handle, "dataset_shard_provider", None), "_cached_dataset_shards", None))

    def forget(self, names: list[str]) -> None:
        def drop(controller: Any) -> None:
            manager = controller._checkpoint_manager
            kept = [each for each in manager._checkpoint_results if each.checkpoint.path.split("/")[-1] not in names]
            manager._checkpoint_results = kept
            if manager._latest_checkpoint_result not in kept:
                index = getattr(manager, "_checkpoint_to_report_index", {})
                manager._latest_checkpoint_result = max(
                    kept[::-1], key=lambda each: index.get(each.checkpoint, 0), default=None
                )
            manager._write_state_to_storage()

        try:
            getattr(ray.train, "get_all_reported_checkpoints", list)()  # waits until our reports are registered
            ray.get(self.handle.controller_actor.__ray_call__.remote(drop))
        except Exception as error:
            logger.warning(
                f"Could not take {some(names)} off Ray's list ({type(error).__name__}), so its Result and its "
                "retention still count it. If it is damaged, run `ray-ckpt repair` when the job has ended."
            )

    def stop_retries(self) -> None:
        def forbid(controller: Any) -> None:
            controller._failure_policy.failure_config.max_failures = 0

        with suppress(Exception):
            ray.get(self.handle.controller_actor.__ray_call__.remote(forbid), timeout=30)

    def retry_once(self, failure: str, attempt: int) -> None:
        def first_to_fail(controller: Any) -> int:
            return vars(controller).setdefault("_bridged_failures", {}).setdefault(failure, attempt)

        with suppress(Exception):
            if ray.get(self.handle.controller_actor.__ray_call__.remote(first_to_fail), timeout=30) != attempt:
                self.stop_retries()


class _TrainV1(Worker):
    """Here a run is one trial's folder, and Ray numbers the checkpoints in the order of their reports."""

    reports_late = False

    def __init__(self, handle: Any) -> None:
        super().__init__(handle)
        self.filesystem, self.path = handle.storage.storage_filesystem, handle.storage.trial_fs_path
        self.run_id = _plain(ray.train.get_context().get_trial_id())

    def listed(self, store: CheckpointStore) -> list[str]:
        latest = ray.train.get_checkpoint()
        return [posixpath.basename(latest.path)] if latest and not self.starting_point() else []

    def starting_point(self) -> Any:
        latest = ray.train.get_checkpoint()
        return latest if latest and posixpath.dirname(latest.path) != self.path else None

    def took_a_shard(self) -> bool:
        return bool(self.handle.dataset_shard)

    def next_name(self) -> str:
        return f"checkpoint_{self.handle.storage.current_checkpoint_index + 1:06d}"

    def report(self, name: str, metrics: dict[str, Any]) -> None:
        if name == self.next_name():
            _report_nothing_new(metrics)


def _report_nothing_new(metrics: dict[str, Any], **options: Any) -> None:
    """Where Ray insists on uploading, it merges an empty folder into the one that is stored."""
    with tempfile.TemporaryDirectory() as empty:
        ray.train.report(metrics, checkpoint=ray.train.Checkpoint.from_directory(empty), **options)


def _plain(identifier: str) -> str:
    return re.sub("[^0-9a-z]", "", identifier.lower())[:12]


def _context() -> Any:
    """Of a worker of Train V2."""
    if v2 := sys.modules.get("ray.train.v2._internal.execution.context"):
        with suppress(RuntimeError):
            return v2.get_train_context()
    return None


def when_the_function_ends(hook: Callable[[Worker, BaseException | None], None]) -> bool:
    """Call it in the training thread with the function's error, before the controller hears. False outside Train V2."""
    if (context := _context()) is None:
        return False
    runner = context.execution_context.training_thread_runner
    if hasattr(runner, "_exc_queue") and not isinstance(runner._exc_queue, _Outcomes):
        runner._exc_queue = _Outcomes(runner, partial(hook, _TrainV2(context)))
    return True


class _Outcomes:
    """Around the queue that takes None when the function has returned, and else its error."""

    def __init__(self, runner: Any, hook: Callable[[BaseException | None], None]) -> None:
        self._runner, self._queue, self._hook = runner, runner._exc_queue, hook
        self.get = self._queue.get

    def put(self, outcome: Any) -> None:
        if threading.current_thread() is self._runner._thread:
            if outcome is None:
                self._hook(None)  # if this raises, the runner puts that error next
            else:
                with suppress(Exception):
                    self._hook(outcome._base_exc)
        self._queue.put(outcome)


def current_worker() -> Worker | None:
    """None outside Ray Train."""
    if (context := _context()) is not None:
        return _TrainV2(context)
    v1 = sys.modules.get("ray.train._internal.session")
    session = v1.get_session() if v1 else None
    if session is None:
        return None
    if session.world_rank is None:
        raise ConfigurationError(
            "This is a Tune trial, not a Ray Train worker, so there is no run to store checkpoints in. Start a "
            "ray.train.torch.TorchTrainer from the trial, and train inside that."
        )
    return _TrainV1(session)


def controller_callback(watcher: Any) -> Any:
    """For `RunConfig(callbacks=)`. It calls `watcher.began(run_id)`, `before_a_resize(workers)` and `ended()`."""
    from ray.train.v2._internal.execution import callback

    class Watching(callback.ControllerCallback, callback.WorkerGroupCallback):
        _group, _is_resize = None, False

        def __init__(self, watcher: Any) -> None:
            self.bridged_watcher = watcher

        def __getstate__(self) -> dict[str, Any]:  # the controller sends its RunConfig on to the workers
            return {"bridged_watcher": self.bridged_watcher}

        def after_controller_start(self, context: Any = None) -> None:
            self.bridged_watcher.began(_plain(getattr(context, "run_id", "")))

        def after_worker_group_start(self, worker_group: Any) -> None:
            self._group = worker_group

        def after_controller_state_update(self, previous_state: Any, current_state: Any) -> None:
            self._is_resize = type(previous_state).__name__ == "ResizingState"  # and no start, nor a restart
            if type(current_state).__name__ in ("FinishedState", "ErroredState", "AbortedState"):
                self.bridged_watcher.ended()

        def before_controller_execute_resize_decision(self, resize_decision: Any) -> None:
            if self._is_resize:
                self.bridged_watcher.before_a_resize(Workers(self._group))

    return Watching(watcher)


class Workers:
    """As the controller sees them."""

    def __init__(self, group: Any) -> None:
        self._group = group

    def ask(self, question: Callable[[], Any], timeout: float) -> list[Any]:
        """Call a function in each, beside its training thread."""
        return ray.get(self._group.execute_async(question), timeout=timeout)

    def are_running(self) -> bool:
        """It also takes their reports, for which they would otherwise wait."""
        status = self._group.poll_status(timeout=1)
        return not (status.errors or status.finished)


def is_generated(run_name: str | None) -> bool:
    return not run_name or bool(re.fullmatch(r"ray_train_run-\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d", run_name))


def is_v2(run_config: Any) -> bool:
    module = sys.modules.get("ray.train.v2.api.config")
    return module is not None and isinstance(run_config, module.RunConfig)


def is_data_shard(dataset: Any) -> bool:
    """Whether this is what a Ray Data shard's `iter_torch_batches` returns."""
    iterators = sys.modules.get("ray.data.iterator")
    return iterators is not None and isinstance(dataset, iterators._IterableFromIterator)


def data_shard(begin: Callable[[], Iterator[Any]]) -> Any:
    """What `is_data_shard` is true of. Each pass calls `begin`."""
    from ray.data.iterator import _IterableFromIterator

    return _IterableFromIterator(begin)


def open_shard(name: str, column: str, epoch: int, given: Any, note: Callable[[int, Any], None]) -> Any:
    """Ray's iterator in that pass, without the rows in any rank's table `given`. All ranks call it.

    `note` hears the pass and the IDs of each batch. Ray reads its folder only once every rank has asked for a batch.
    """
    from ray.data.block import BlockAccessor

    place = {"epoch_idx": epoch, "checkpoint_idx": 0 if len(given) else -1}
    iterator = ray.train.get_dataset_shard(name, state_dict={**place, "root_checkpoint_path": "", "id_column": column})
    _refuse_rows_in_memory(name, iterator)
    recorder = iterator._checkpointer
    _replace_row_ids(recorder, f"epoch={epoch}", given)
    record = recorder.record_yielded_batch

    def record_and_note(batch: Any) -> None:
        record(batch)
        note(epoch_of(iterator), BlockAccessor.for_block(batch.metadata.row_ids).to_arrow()[column])

    recorder.record_yielded_batch = record_and_note
    return iterator


def _refuse_rows_in_memory(name: str, iterator: Any) -> None:
    """Ray leaves rows out as it reads them. It gives those of any other source again, without a word."""

    def unread_sources(coordinator: Any) -> list[str]:
        from ray.data._internal.planner.planner import Planner

        def below(step: Any) -> list[str]:
            if isinstance(step, Planner._CHECKPOINT_FILTER_OPS):
                return []
            sources = step.input_dependencies
            return [name for source in sources for name in below(source)] if sources else [step.name]

        return below(coordinator._base_dataset._logical_plan.dag)

    if sources := ray.get(iterator._coord_actor.__ray_call__.remote(unread_sources)):
        raise ConfigurationError(
            f"The dataset {name!r} is held in memory ({some(sources)}), so Ray could not leave out its rows after a "
            "resume. Begin it with a reader such as ray.data.read_parquet, and do not materialize it; or remove its "
            "DatasetCheckpointConfig."
        )


def epoch_of(iterator: Any) -> int:
    return iterator._checkpointer._epoch_idx


def _replace_row_ids(recorder: Any, epoch: str, given: Any) -> None:
    """Each rank clears its own folder, and a share of those of ranks that are gone."""
    filesystem, root = recorder._fs, recorder._checkpoint_path_unwrapped
    for folder in filesystem.get_file_info(FileSelector(root, allow_not_found=True)):
        rank = re.fullmatch(r"rank=(\d+)", folder.base_name)
        if rank and int(rank[1]) % recorder.world_size == recorder.world_rank:
            filesystem.delete_dir_contents(f"{folder.path}/{epoch}", missing_dir_ok=True)
    if len(given):
        own = f"{root}/rank={recorder.world_rank}/{epoch}/checkpoint=0"
        filesystem.create_dir(own)
        pq.write_table(given, f"{own}/chunk_0.parquet", filesystem=filesystem)
