"""Load ZeRO's shards on another number of workers. One rank reads each, and sends the others their pieces of it."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...core import layouts
from ...core.errors import ResumeError
from ...core.log import logger
from ...state import repartition
from ...upstream import dcp_api, deepspeed_api
from ..group import Group


def load(group: Group, plainly: Callable[..., Any], engine: Any, path: str, **options: Any) -> Any:
    """All ranks call it, in the place of `plainly`."""
    files = deepspeed_api.shards_in(Path(path))
    if (before := len(files)) in (0, group.size):
        return plainly(engine, path, **options)
    began = time.monotonic()
    with group.together():
        try:
            own = [rank for rank in range(before) if layouts.new_reader(rank, before, group.size) == group.rank]
            saved = {rank: deepspeed_api.stored_shard(files, rank) for rank in own}
            shard = deepspeed_api.empty_shard(engine, files)
            group.agree("read the ZeRO shards")
            first = repartition.fill(shard, saved, dcp_api.gloo_group(), group.keep_alive)
        except (KeyError, ValueError, AttributeError) as error:
            raise ResumeError(
                f"The ZeRO shards in {path} cannot be divided among {group.size} workers ({type(error).__name__}: "
                f"{error}). That takes Adam or AdamW, and the same weights in the same groups. Run the job with "
                f"num_workers={before}, or upgrade DeepSpeed."
            ) from error
        with deepspeed_api.loading_instead(engine, files, shard, first):
            loaded = plainly(engine, path, **options)
    group.agree("load the converted shards")
    if group.rank == 0:
        logger.info(
            f"Converted ZeRO's shards from {before} to {group.size} workers in {time.monotonic() - began:.1f} s."
        )
    return loaded
