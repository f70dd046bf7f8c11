"""From a place that the user names, such as `resume_from_checkpoint=`, to a store."""

import os
import re
from typing import Any

from ..cluster.group import Group
from ..cluster.run import Run
from ..core.errors import ConfigurationError
from ..core.secrets import redaction
from ..store.checkpoints import CheckpointStore, as_typed
from ..store.transfer.remote import Remote


def open_source(source: Any, run: Run | None, group: Group | None = None) -> CheckpointStore:
    """`source` is a URI, a path, a Ray `Checkpoint` or a store. The run's own bucket is reached as the run is."""
    if isinstance(source, CheckpointStore):
        return source
    own = run.store(group).remote if run else None
    if hasattr(source, "filesystem") and hasattr(source, "path"):
        store = CheckpointStore(source.path, source.filesystem)
    elif not isinstance(source, str | os.PathLike):
        raise ConfigurationError(
            f"A {type(source).__name__} does not name a checkpoint. Pass a path, an s3:// URI or a Ray Checkpoint."
        )
    elif own and (path := _path_beside(str(source), own)):
        return CheckpointStore.over(as_typed(Remote(own.backend.at(path), own.retry), str(source)))
    else:
        store = CheckpointStore(source)
    if own:
        store.remote = Remote(store.remote.backend, own.retry)
    return store


def _path_beside(source: str, own: Remote) -> str | None:
    """`bucket/prefix`, if this URI is in the run's bucket and has no settings of its own."""
    match = re.fullmatch(r"(?i:s3[an]?)://([^/?@]+)(/[^?]*)?", source.strip())
    if match and f"{own.uri()}/".startswith(f"s3://{match[1]}/"):
        return "/".join(filter(None, redaction.parse(source.strip()).rest.split("/")))
    return None
