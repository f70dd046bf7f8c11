"""Which files in an output folder this run wrote. Only those may be deleted."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

Stats = dict[str, list[int]]  # size and mtime, by path


def stats_of(folder: Path) -> Stats:
    """Of all that deleting a folder would delete. No link is followed."""
    stats = {}
    for at, folders, files in os.walk(folder):
        for path in (Path(at, name) for name in folders + files):
            with suppress(FileNotFoundError):
                if path.is_symlink() or not path.is_dir():
                    status = path.lstat()
                    stats[path.relative_to(folder).as_posix()] = [status.st_size, status.st_mtime_ns]
    return stats


class WrittenFiles:
    """A record for each step, which the last job to write that step replaces."""

    def __init__(self, home: Path, run: str, stage: int) -> None:
        home.mkdir(parents=True, exist_ok=True)
        self._home, self._run, self._stage = home, hashlib.sha256(run.encode()).hexdigest()[:16], stage
        known = [int(path.stem) for path in sorted(home.glob("*.json"), key=os.path.getmtime)]
        self.steps = [step for step in known if self._read(step).get("stage") == stage]  # this stage's, oldest first

    def note(self, step: int, written: dict[str, Stats] | None = None) -> None:
        """`written` is by folder name. With none, the step is being written, and all in its folder is ours."""
        self.steps = [*(other for other in self.steps if other != step), step]
        self._home.mkdir(parents=True, exist_ok=True)
        (self._home / f"{step}.json").write_text(json.dumps({"run": self._run, "stage": self._stage, "files": written}))

    def forget(self, step: int) -> None:
        self.steps.remove(step)
        (self._home / f"{step}.json").unlink(missing_ok=True)

    def foreign_files(self, folder: Path, step: int) -> list[str]:
        """The paths in a step's folder that are not this run's. The empty path stands for the folder itself."""
        record = self._read(step)
        if not record or folder.is_symlink() or not folder.is_dir():
            return [""]
        if record["files"] is None:
            return []
        ours = record["files"].get(folder.name, {})
        return sorted(path for path, stat in stats_of(folder).items() if ours.get(path) != stat)

    def _read(self, step: int) -> dict[str, Any]:
        with suppress(FileNotFoundError, ValueError):
            if (record := json.loads((self._home / f"{step}.json").read_text()))["run"] == self._run:
                return record
        return {}
