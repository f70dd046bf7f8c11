"""The end of the training function or of the process: a pending save is finished, and a refusal is not retried."""

import os
import sys
from typing import Protocol

from ..core import errors
from ..core.log import logger
from ..upstream import python_api
from .hosts import ray_api
from .hosts.host import Host
from .recorder import Recorder


class Save(Protocol):
    def wait(self) -> None:
        """Until it has ended, either way. No other rank need call it."""

    def finish(self) -> None:
        """Wait and report it, or raise its error. All ranks call it."""

    def abandon(self, error: BaseException) -> None:
        """As the script ends with this error. No other rank need call it."""


unreported: list[Save] = []  # of this process, oldest first. This keeps them alive when their owner is dropped.
has_a_fallback = False  # true just after a resume from the nodes, as the next attempt would start from an older save
recorder: Recorder | None = None  # of this process's latest attempt


def _forget() -> None:
    """A loader's worker has none of our threads to wait for."""
    global recorder
    unreported.clear()
    recorder = None


os.register_at_fork(after_in_child=_forget)


def watch() -> None:
    """Any number of calls, in any process."""
    if not ray_api.when_the_function_ends(_function_ended):
        python_api.before_threads_stop(_process_ends)


def wait_for_saves() -> None:
    for save in [*unreported]:
        save.wait()


def _function_ended(worker: Host, error: BaseException | None) -> None:
    def end_saves() -> None:
        for save in [*unreported]:
            save.abandon(error) if error else save.finish()

    if not error:
        end_saves()  # which may raise, and then this is called again
    recorder.end(error, end_saves) if recorder else end_saves()
    if error and errors.is_permanent(error) and not has_a_fallback:
        worker.stop_retries()


def _process_ends() -> None:
    error = getattr(sys, "last_value", None) or SystemExit()
    try:
        for save in [*unreported]:
            save.abandon(error)
        if recorder:
            recorder.process_ends(error)
    except Exception as failure:
        logger.exception("The last save failed.")
        if recorder:
            recorder.end(failure)
        sys.stdout.flush()
        os._exit(1)  # Python has already chosen its exit code
