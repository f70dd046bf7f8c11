"""`prepare_run`: what only the driver can do, before any worker starts."""

import dataclasses
import os
import posixpath
import re
from functools import partial
from pathlib import Path
from typing import Any

from pyarrow import fs as arrow

from ...core import names
from ...core.errors import ConfigurationError
from ...core.log import logger
from ...core.secrets import redaction
from ...core.units import Duration, seconds
from ...store import probe
from ...store.backends import location
from ...store.checkpoints import CheckpointStore
from ...store.repair import apply_repair, plan_repair
from ...store.transfer.remote import Remote
from ...store.transfer.retry import DEFAULT_TIMEOUT, QUICK_TIMEOUT, Retrier, socket_timeout_for
from ..hosts import ray_api
from .controller import ControllerHooks
from .retrying_fs import RetryingHandler


def prepare_run(run_config: Any, *, timeout: Duration = DEFAULT_TIMEOUT) -> Any:
    """Check a `RunConfig`'s storage, repair Ray's list of checkpoints, and return the config to train with.

    Call it on the driver. Under the returned config, Ray's own storage calls wait out an outage of up to
    `timeout` instead of ending the run, and a resize waits that long for a save. On Train V1 it only checks the
    storage.
    """
    limit = seconds(timeout, "timeout")
    if not hasattr(run_config, "storage_path"):
        raise ConfigurationError(f"prepare_run takes a ray.train.RunConfig, not a {type(run_config).__name__}.")
    if ray_api.is_generated(run_config.name):
        logger.warning(
            "This run has no name of its own, so a resubmitted job will start from step 0. "
            "Set RunConfig(name=...) to one that stays the same across restarts."
        )
    if run_config.name:
        names.check_run_name(run_config.name)
    filesystem, root = _resolve(run_config)
    path = posixpath.join(root, run_config.name or "").rstrip("/")
    translate = probe.check_filesystem(filesystem, path)
    if not ray_api.is_v2(run_config):
        return run_config

    open_run = partial(_open_run, filesystem, path, translate)
    _repair(CheckpointStore.over(open_run(QUICK_TIMEOUT)))
    if not isinstance(filesystem, arrow.LocalFileSystem):
        filesystem = arrow.PyFileSystem(RetryingHandler(filesystem, limit, translate))
    callbacks = [each for each in run_config.callbacks or () if not hasattr(each, "bridged_hooks")]
    callbacks.append(ray_api.controller_callback(ControllerHooks(partial(open_run, 0), limit)))
    return dataclasses.replace(run_config, storage_path=root, storage_filesystem=filesystem, callbacks=callbacks)


def _open_run(filesystem: arrow.FileSystem, path: str, translate: bool, timeout: float) -> Remote:
    backend = location.from_filesystem(filesystem, path, socket_timeout_for(QUICK_TIMEOUT), translate=translate)
    return Remote(backend, Retrier(timeout))


def _resolve(run_config: Any) -> tuple[arrow.FileSystem, str]:
    """The filesystem and the path that Ray would use."""
    where, filesystem = str(run_config.storage_path or "~/ray_results").strip(), run_config.storage_filesystem
    if filesystem is not None:
        handler = getattr(filesystem, "handler", None)
        filesystem = handler.bridged_filesystem if isinstance(handler, RetryingHandler) else filesystem
    elif (place := location.parse(where)).scheme:
        filesystem, where = _open(place)
    else:
        filesystem, where = arrow.LocalFileSystem(), os.path.abspath(os.path.expanduser(where))
    return filesystem, Path(where).as_posix()


def _open(place: redaction.Location) -> tuple[arrow.FileSystem, str]:
    if re.search(r"[/?#]", place.login):  # Ray would take the rest of the secret for the place
        reason = "its login has a /, ? or #, which must be written as %2F, %3F and %23"
    else:
        try:
            return arrow.FileSystem.from_uri(place.whole(place.rest))
        except OSError as error:
            reason = redaction.redacted(error, place.whole(place.rest))
        except ValueError:
            reason = "pyarrow does not take its scheme, one of its characters or one of its options"
    raise ConfigurationError(  # outside the handler, as pyarrow's error holds the whole URI
        f"Ray cannot open the storage_path {place}: {reason}. Check the bucket's name, and write a space as "
        "%20. For a store other than AWS, add ?endpoint_override=host:port."
    )


def _repair(store: CheckpointStore) -> None:
    repair = apply_repair(store.remote, plan_repair(store.remote, store.list, None))
    kept = f" The old list is kept as {repair.backup}." if repair.backup else ""
    if repair.rebuilt:
        logger.warning(f"Rebuilt Ray's list of checkpoints in {store.uri}, as {repair.rebuilt}.{kept}")
    for reason in repair.dropped.values():
        logger.warning(f"Took a checkpoint off Ray's list: {reason}.{kept}")
