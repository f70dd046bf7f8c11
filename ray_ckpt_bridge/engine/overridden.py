"""What to tell a user who has named a checkpoint, when the run resumes from its own newest instead."""

import os
import re
import shlex
from pathlib import Path
from typing import Any

from ..cluster.run import Run
from ..core import names
from ..core.log import logger
from . import origins
from .parts import Start


def announce(run: Run, start: Start, given: Any, argument: str) -> None:
    if run.host.rank or start.source or not given or given is True:
        return
    step = _older_step(run, start, given)
    if step is None:
        logger.info(f"The run's own checkpoint takes the place of {argument}.")
        return
    stage = f" --stage {run.stage}" if run.stage else ""
    logger.warning(
        f"{argument} names step {step} of this run, but a run always resumes from its newest checkpoint, which is step "
        f"{start.manifest.step}. To go back, stop the job, run `ray-ckpt rollback {shlex.quote(run.uri)} --to {step}"
        f"{stage} --yes`, and submit the job again."
    )


def _older_step(run: Run, start: Start, given: Any) -> int | None:
    """If it names an earlier checkpoint of this stage: in the store, as `restore` fetched it, or in `output_dir`."""
    place = str(given) if isinstance(given, Path) else getattr(given, "uri", getattr(given, "path", given))
    if not isinstance(place, str) or "\0" in place:
        return None
    place = place.strip().partition("?")[0].rstrip("/")
    if restored := origins.restored(0, place):
        place = restored.uri
    parts, step = place.split("/"), None
    for index, part in enumerate(parts):
        inside = parts[: index - 2] if parts[max(0, index - 2) : index][:1] == [names.KEPT] else parts[:index]
        if (ours := names.parse(part)) and _is_the_run(run, "/".join(inside)):
            step = ours.step
    local = re.fullmatch(r"checkpoint-(\d{1,18})", parts[-1])
    if local and os.path.realpath(os.path.dirname(place)) == os.path.realpath(start.folder.parent):
        step = int(local[1])
    return step if step is not None and step < start.manifest.step else None


def _is_the_run(run: Run, place: str) -> bool:
    """Ray's `Checkpoint` has no scheme in its path, and a URI may have a login."""
    own, path = run.host.path.strip("/"), re.sub(r"^\w+://([^/]*@)?", "", place)
    return own in (path.strip("/"), os.path.abspath(os.path.expanduser(path)).strip("/"))
