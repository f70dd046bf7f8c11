"""A save before a resize. Ray gives workers no notice of one, so the controller asks, and the workers answer."""

import threading
import time

from ...core.log import logger
from ..hosts.ray_api import Workers

asked = threading.Event()  # in a worker: the controller waits for a save
unsaved = threading.Event()  # in a worker: it has taken steps, and training goes on
_STOP = 60.0  # seconds for Ray to end a worker that is ready


def _is_ready() -> bool:
    asked.set()
    return not unsaved.is_set()


def wait_for_a_save(workers: Workers, timeout: float) -> None:
    """In the controller. Nothing here may keep the resize from happening."""
    deadline = time.monotonic() + timeout
    try:
        while workers.are_running() and not all(workers.ask(_is_ready, max(1, deadline - time.monotonic()))):
            if time.monotonic() > deadline:
                raise TimeoutError(f"no commit within {timeout:.0f} s")
            time.sleep(0.1)
        workers.are_running()
    except Exception as error:
        logger.warning(
            f"Resizing without a save ({type(error).__name__}: {error}), so the steps since the last one are trained "
            "again. If saves are only slow, raise prepare_run(timeout=)."
        )


def stand_by() -> None:
    """In a worker, after that save. Any further step would be lost."""
    unsaved.clear()
    time.sleep(_STOP)
    asked.clear()
