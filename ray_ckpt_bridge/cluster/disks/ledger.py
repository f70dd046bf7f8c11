"""Which files in an output folder this run wrote. Only those may be deleted."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

Marks = dict[str, list[int]]  # size and time of change, by path


def marks_of(folder: Path) -> Marks:
    """Of all that deleting a folder would delete. No link is followed."""
    marks = {}
    for at, folders, files in os.walk(folder):
        for path in (Path(at, name) for name in folders + files):
            with suppress(FileNotFoundError):
                if path.is_symlink() or not path.is_dir():
                    status = path.lstat()
                    marks[path.relative_to(folder).as_posix()] = [status.st_size, status.st_mtime_ns]
    return marks


class Ledger:
    """A record for each step, which the last job to write that step replaces."""

    def __init__(self, home: Path, run: str, stage: int) -> None:
        home.mkdir(parents=True, exist_ok=True)
        self._home, self._run, self._stage = home, hashlib.sha256(run.encode()).hexdigest()[:16], stage
        known = [int(path.stem) for path in sorted(home.glob("*.json"), key=os.path.getmtime)]
        self.steps = [step for step in known if self._read(step).get("stage") == stage]  # this stage's, oldest first

    def note(self, step: int, written: dict[str, Marks] | None = None) -> None:
        """`written` is by folder name. With none, the step is being written, and all in its folder is ours."""
        self.steps = [*(other for other in self.steps if other != step), step]
        self._home.mkdir(parents=True, exist_ok=True)
        (self._home / f"{step}.json").write_text(json.dumps({"run": self._run, "stage": self._stage, "files": written}))

    def forget(self, step: int) -> None:
        self.steps.remove(step)
        (self._home / f"{step}.json").unlink(missing_ok=True)

    def others_in(self, folder: Path, step: int) -> list[str]:
        """The paths in a step's folder that are not this run's. The empty path stands for the folder itself."""
        record = self._read(step)
        if not record or folder.is_symlink() or not folder.is_dir():
            return [""]
        if record["files"] is None:
            return []
        ours = record["files"].get(folder.name, {})
        return sorted(path for path, mark in marks_of(folder).items() if ours.get(path) != mark)

    def _read(self, step: int) -> dict[str, Any]:
        with suppress(FileNotFoundError, ValueError):
            if (record := json.loads((self._home / f"{step}.json").read_text()))["run"] == self._run:
                return record
        return {}
