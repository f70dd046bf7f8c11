"""Taking a name that another process may be taking at the same time, with plain writes and reads."""

import time
from collections.abc import Callable

from ...core.errors import ConfigurationError
from ..backends.jitter import private_random


def take(refuse_if_taken: Callable[[], None], write: Callable[[], object], withdraw: Callable[[], None]) -> None:
    """Write, then look again. Whoever sees a rival then withdraws, as the rival may already have succeeded.

    Where both withdraw, the first to try again wins. `refuse_if_taken` raises a `ConfigurationError` for the other.
    """
    delay = 0.1
    while True:
        refuse_if_taken()
        write()
        try:
            return refuse_if_taken()
        except ConfigurationError:
            withdraw()
        time.sleep(private_random.uniform(0, delay))
        delay = min(delay * 2, 30)
