"""How much more memory this node can give before the kernel, or Ray's memory monitor, kills a process."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

ROOT = Path("/")
_CGROUPS = {  # the files of the limit and the usage, and the entries of memory.stat for what can be reclaimed
    "sys/fs/cgroup": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "sys/fs/cgroup/memory": (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def room(margin: float) -> int:
    """In bytes, with `margin` of each limit left free. It is 0 where no limit can be read."""
    share = float(os.environ.get("RAY_memory_usage_threshold", 0.95)) - margin  # noqa: SIM112
    return max(0, min((int(limit * share) - used for limit, used in _limits()), default=0))


def _limits() -> Iterator[tuple[int, int]]:
    """Each limit with its usage: of the machine, the container, and this process's own cgroups."""
    with suppress(OSError):
        machine = _table(ROOT / "proc/meminfo")
        yield machine["MemTotal:"] << 10, (machine["MemTotal:"] - machine["MemAvailable:"]) << 10
        own = [Path(line.split(":", 2)[2]) for line in (ROOT / "proc/self/cgroup").read_text().splitlines()]
        for group in {str(each).lstrip("/") for path in own for each in (path, *path.parents)}:
            for mount, (limit, usage, cached) in _CGROUPS.items():
                with suppress(OSError, ValueError):  # it is of the other version, or its limit is "max"
                    folder = ROOT / mount / group
                    reclaimable = sum(_table(folder / "memory.stat").get(name, 0) for name in cached)
                    yield int((folder / limit).read_text()), int((folder / usage).read_text()) - reclaimable


def _table(file: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, file.read_text().splitlines())}
