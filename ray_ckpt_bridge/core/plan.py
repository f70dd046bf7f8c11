"""Give each file of a save exactly one uploader."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from . import layouts
from .errors import IncompleteCheckpointError


def lasting_name(path: str) -> str:
    """The same for a file in every save, though ZeRO's folder is named for the step."""
    return re.sub(r"global_step\d+/", "global_step/", path)


def assign(listings: Mapping[int, Mapping[str, int]], leaders: Sequence[int]) -> dict[str, int]:
    """Map each path to the rank that uploads it.

    `listings` has the sizes by path for each disk, under the disk's lowest rank; `leaders[r]` is that rank
    for rank r's disk. A rank uploads its own shards. Any other file may differ between disks in a healthy
    run, and comes from the lowest rank that has it, so rank 0's set stays together.
    """
    holders: dict[str, list[int]] = defaultdict(list)
    for leader in sorted(listings):
        for path in listings[leader]:
            holders[path].append(leader)

    uploaders = {}
    for path, disks in holders.items():
        owner = layouts.owner(path)
        if owner is None or owner >= len(leaders):
            uploaders[path] = disks[0]
        elif len({listings[disk][path] for disk in disks}) > 1:
            raise IncompleteCheckpointError(
                f"The disks of ranks {disks} hold different versions of the shard {path}, which only rank "
                f"{owner} should write. Check that no other job writes to the same output_dir."
            )
        else:
            uploaders[path] = owner if leaders[owner] in disks else disks[0]
    return uploaders
