"""A `resume_from_checkpoint` that is a folder as the Trainer writes it, with no manifest to verify it by."""

import json
import os
from pathlib import Path
from typing import Any

from ...cluster.group import Group
from ...core import layouts, names
from ...core.errors import ResumeError
from ...core.log import logger
from ..best import Best


def is_one(given: Any, group: Group) -> bool:
    """Whether any rank sees one there."""
    found = False
    if isinstance(given, str | os.PathLike) and "://" not in str(given):
        folder = _path(given)
        is_stored = names.is_checkpoint(folder.parent.name) and (folder.parent / names.MANIFEST).exists()
        found = (folder / layouts.STATE).is_file() and not is_stored
    return group.agree("look at resume_from_checkpoint", found, any)


def open_it(given: Any, group: Group, best: Best) -> str:
    folder = _path(given)
    if not (folder / layouts.STATE).is_file():
        raise ResumeError(
            f"resume_from_checkpoint names {folder}, which this node lacks. Copy it to every node, or pass its "
            "s3:// URI."
        )
    best.take_from_beside(folder, json.loads((folder / layouts.STATE).read_text()))
    if group.rank == 0:
        logger.info(f"Resuming from {folder}, unverified: given, as the run has no checkpoint of its own.")
    return str(folder)


def _path(given: Any) -> Path:
    return Path(str(given).strip()).expanduser()
