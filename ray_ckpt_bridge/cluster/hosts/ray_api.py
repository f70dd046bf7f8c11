"""The internals of Ray Train V2 and V1: each as a `Host`, and the hooks in the controller."""

import posixpath
import re
import secrets
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import ray
import ray.train

from ...core.errors import ConfigurationError
from ...core.log import logger
from ...core.units import some
from ...store.checkpoints import CheckpointStore
from ..agent import actor as agent
from ..agent.client import Site
from .host import Host, Notice, Retention


class _Train(Host):
    def __init__(self, handle: Any) -> None:
        self.handle = handle
        context = ray.train.get_context()
        self.rank = context.get_world_rank()
        self.size = context.get_world_size()
        self.neighbours = context.get_local_world_size()
        self.run_name = context.get_experiment_name()
        self.node = ray.util.get_node_ip_address()
        self.node_id = ray.get_runtime_context().get_node_id()

    def lost_nodes(self) -> list[str]:
        return lost_nodes()

    def reports(self) -> int:
        return getattr(self.handle, "report_call_index", 0)


class _TrainV2(_Train):
    announces_its_end = True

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

    def site(self) -> Site | None:
        if sys.platform != "linux" or (actor := getattr(self.handle, "controller_actor", None)) is None:
            return None
        node_id = ray.get_runtime_context().get_node_id()

        # These functions travel by value, so that the agent need not import Ray Train.
        def keep_a_secret(controller: Any) -> str:
            return vars(controller).setdefault("_bridged_secret", secrets.token_hex(32))

        known: list[str] = []

        def secret() -> str:
            with suppress(Exception):
                known[:] = known or [ray.get(actor.__ray_call__.remote(keep_a_secret), timeout=30)]
            return "".join(known)

        def note(controller: Any, new: dict[str, Any]) -> dict[str, Any]:
            (kept := vars(controller).setdefault("_bridged_notes", {})).update(new)
            return kept

        def notes(new: dict[str, Any]) -> dict[str, Any]:
            with suppress(Exception):
                return ray.get(actor.__ray_call__.remote(note, new), timeout=30)
            return {}

        def look(controller: Any) -> Any:
            state = controller.get_state()
            if type(state).__name__ != "RunningState":
                return "ended" if state.is_terminal() else "starting"
            nodes = [each.metadata.node_id for each in controller.get_worker_group().get_workers()]
            return "here" if node_id in nodes else "elsewhere"

        def find_workers() -> Any:
            try:
                return ray.get(actor.__ray_call__.remote(look), timeout=10)
            except ray.exceptions.RayActorError:
                return "ended"
            except Exception:
                return "starting"

        address, is_first = f"\0ray-ckpt-{self.run_id}-{node_id}", ray.train.get_context().get_local_rank() == 0
        start = partial(agent.start, node_id, address, find_workers)
        labels: dict[str, str] = getattr(ray.get_runtime_context(), "get_node_labels", dict)()
        zone = labels.get("ray.io/availability-zone") or labels.get("topology.kubernetes.io/zone", "")
        return Site(self.node, address, is_first, secret, start, node_id, zone, notes)

    def notice(self) -> Notice | None:
        # The public getter is a collective, and would hang on a rank that is already gone.
        info = getattr(getattr(self.handle, "preemption_context", None), "preemption_info", None)
        return info and Notice(list(info.preempted_node_ids), info.deadline_ms and info.deadline_ms / 1000)

    def id_columns(self) -> dict[str, str]:
        datasets = getattr(self.handle.train_run_context, "dataset_config", None)
        return {name: each.id_column for name, each in getattr(datasets, "dataset_checkpoint_configs", {}).items()}

    def datasets(self) -> dict[str, Any]:
        provider: Any = getattr(self.handle, "dataset_shard_provider", None)
        if hasattr(provider, "_cached_dataset_shards"):
            return dict.fromkeys(getattr(provider, "_dataset_names", ())) | provider._cached_dataset_shards
        return getattr(provider, "_dataset_iterators", None) or getattr(self.handle, "dataset_shards", None) or {}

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


class _TrainV1(_Train):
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

    def datasets(self) -> dict[str, Any]:
        return self.handle.dataset_shard or {}

    def next_name(self) -> str:
        return f"checkpoint_{self.handle.storage.current_checkpoint_index + 1:06d}"

    def report(self, name: str, metrics: dict[str, Any]) -> None:
        if name == self.next_name():
            _report_nothing_new(metrics)


def _report_nothing_new(metrics: dict[str, Any], **options: Any) -> None:
    """Where Ray insists on uploading, it merges an empty folder into the one that is stored."""
    with tempfile.TemporaryDirectory() as empty:
        ray.train.report(metrics, checkpoint=ray.train.Checkpoint.from_directory(empty), **options)


def lost_nodes() -> list[str]:
    with suppress(Exception):
        return [node["NodeID"] for node in ray.nodes() if not node["Alive"]][-1000:]
    return []


def _plain(identifier: str) -> str:
    return re.sub("[^0-9a-z]", "", identifier.lower())[:12]


def _context() -> Any:
    """Of a worker of Train V2."""
    if v2 := sys.modules.get("ray.train.v2._internal.execution.context"):
        with suppress(RuntimeError):
            return v2.get_train_context()
    return None


def when_the_function_ends(hook: Callable[[Host, BaseException | None], None]) -> bool:
    """Call it in the training thread with the function's error, before the controller hears. False outside Train V2."""
    if (context := _context()) is None:
        return False
    runner = context.execution_context.training_thread_runner
    if hasattr(runner, "_exc_queue") and not isinstance(runner._exc_queue, _OutcomeQueue):
        runner._exc_queue = _OutcomeQueue(runner, partial(hook, _TrainV2(context)))
    return True


class _OutcomeQueue:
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


def current_host() -> Host | None:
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


def controller_callback(hooks: Any) -> Any:
    """For `RunConfig(callbacks=)`. It calls the methods of a `ControllerHooks`."""
    from ray.train.v2._internal.execution import callback

    class Callback(callback.ControllerCallback, callback.WorkerGroupCallback):
        _group, _is_resize = None, False

        def __init__(self, hooks: Any) -> None:
            self.bridged_hooks = hooks

        def __getstate__(self) -> dict[str, Any]:  # the controller sends its RunConfig on to the workers
            return {"bridged_hooks": self.bridged_hooks}

        def after_controller_start(self, context: Any = None) -> None:
            self.bridged_hooks.began(_plain(getattr(context, "run_id", "")))

        def after_worker_group_start(self, worker_group: Any) -> None:
            self._group = worker_group

        def after_controller_state_update(self, previous_state: Any, current_state: Any) -> None:
            self._is_resize = type(previous_state).__name__ == "ResizingState"  # and no start, nor a restart
            if state := _STATES.get(type(current_state).__name__):
                self.bridged_hooks.changed(state, *_failure(getattr(current_state, "training_failed_error", None)))

        def before_controller_execute_resize_decision(self, resize_decision: Any) -> None:
            if self._is_resize:
                self.bridged_hooks.before_a_resize(Workers(self._group))

    return Callback(hooks)


_STATES = {
    "RestartingState": "restarting",
    "ResizingState": "resizing",
    "FinishedState": "finished",
    "ErroredState": "failed",
    "AbortedState": "stopped",
}


def _failure(error: Any) -> tuple[str | None, list[BaseException]]:
    """Whether Ray blames a "notice" or a "lost worker", and the errors that were raised."""
    if error is None or type(error).__name__ == "PreemptionError":
        return error and "notice", []
    errors = [*getattr(error, "worker_failures", {}).values()] or [getattr(error, "controller_failure", error)]
    raised = [getattr(each, "_base_exc", each) for each in errors if "WorkerHealthCheck" not in type(each).__name__]
    return "lost worker" if len(raised) < len(errors) else None, raised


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
