"""The ids of the trackers' runs, kept in the store: one for each tracker and stage. Only rank 0 uses this."""

import json
import os
from contextlib import suppress

from ...cluster.run import Run
from ...core import names
from ...core.log import logger
from ...store.backends.backend import join


class RunId:
    def __init__(self, run: Run, tracker: str, number: int = 0) -> None:
        """`number` tells several loggers of one tracker apart."""
        self._remote, self._tracker = run.store(None).remote, tracker
        self._key = join(names.TRACKERS, f"{tracker}-{run.stage}{f'-{number}' if number else ''}.json")
        self.stored: str | None = None
        with suppress(ValueError, TypeError, KeyError):
            self.stored = str(json.loads(self._remote.read(self._key, 1000) or b"")["id"])

    def remember(self, run_id: str, *, is_the_scripts: bool = False) -> None:
        if run_id == self.stored:
            return
        if self.stored and is_the_scripts:
            logger.warning(
                f"The script has started the {self._tracker} run {run_id}, though the attempt before logged to "
                f"{self.stored}. For one run across restarts, give it a fixed id, or leave its start to the Trainer."
            )
        self._remote.write(self._key, json.dumps({"id": run_id}).encode())
        self.stored = run_id


def wandb_options(run_id: RunId) -> dict[str, str]:
    """For `wandb.init`, unless the user has chosen an id, or has forbidden a resume."""
    is_chosen = os.environ.get("WANDB_RUN_ID") or os.environ.get("WANDB_RESUME") == "never"
    return {"id": run_id.stored, "resume": "allow"} if run_id.stored and not is_chosen else {}
