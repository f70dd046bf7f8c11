"""Names in a run's folder, and their order. The order never depends on a clock."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from .errors import ConfigurationError
from .secrets.redaction import redacted

MANIFEST = "manifest.json"
ATTEMPTS = "attempts"
EXPORTS = "exports"
KEPT = "kept"
SUBFOLDERS = (KEPT, EXPORTS)  # each holds <name>/<checkpoint>, which Ray's retention never deletes
HISTORY, ROLLBACKS, TRACKERS, TENSORBOARD = "history", "rollbacks", "trackers", "tensorboard"
RECORDS = (HISTORY, ROLLBACKS, TRACKERS, TENSORBOARD)  # folders of small objects that describe the run
ROLLBACK_ID = "rollback"  # begins the run id of a claim that only serves to stop a job
HEARTBEAT = ".heartbeat"
DEFAULT_FOLDER = "checkpoint"
OUTRANKED = ".outranked"  # an empty <name>.outranked ranks a copied-in checkpoint below the run's own saves
RAY_MARKER = ".validate_storage_marker"  # the first thing that Ray writes into a run's folder

_OURS = re.compile(r"checkpoint_a(\d{1,18})_(\d{1,18})_step(\d{1,18})_([0-9a-z]+)", re.ASCII)
_RAY_V1 = re.compile(r"checkpoint_\d{6}", re.ASCII)
_RAY_V2 = re.compile(r"checkpoint_\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d(\.\d+)?", re.ASCII)
_RECORD = re.compile(
    rf"{HISTORY}/[\w-]+\.\d+\.jsonl\.gz|{ROLLBACKS}/\d{{6}}\.json|{TRACKERS}/(mlflow|wandb)(-\d+)+\.json"
    rf"|{TENSORBOARD}/(stage-\d+/)?(logger-\d+/)?events\.out\.tfevents\.\d{{6}}\.\d{{6}}",
    re.ASCII,
)
_CLAIM = re.compile(r"(\d{1,18})_([0-9a-z]+)", re.ASCII)


class Claim(NamedTuple):
    """One start of the workers. The greatest claim owns the run."""

    attempt: int
    run_id: str

    def __str__(self) -> str:
        return f"{self.attempt:06d}_{self.run_id}"


class SaveName(NamedTuple):
    claim: Claim
    number: int
    step: int

    def __str__(self) -> str:
        attempt, run_id = self.claim
        return f"checkpoint_a{attempt:06d}_{self.number:06d}_step{self.step:08d}_{run_id}"


def parse_claims(names: Iterable[str]) -> list[Claim]:
    matches = (_CLAIM.fullmatch(name) for name in names)
    return sorted(Claim(int(match[1]), match[2]) for match in matches if match)


def parse(name: str) -> SaveName | None:
    """Parse a folder's name, or a kept copy's path. None if this package did not choose the name."""
    match = _OURS.fullmatch(folder_of(name))
    return SaveName(Claim(int(match[1]), match[4]), int(match[2]), int(match[3])) if match else None


def folder_of(name: str) -> str:
    """The name that a checkpoint was saved under, also where this is the path of a kept copy."""
    return name.rpartition("/")[2] if kept_as(name) else name


def folder_holding(path: str) -> str:
    """Of a file's path below a run, the part that names a checkpoint's folder, if the file is in one."""
    parts = path.split("/")
    return "/".join(parts[: 3 if parts[0] in SUBFOLDERS else 1])


def kept_as(name: str) -> str | None:
    parts = name.split("/")
    return parts[1] if len(parts) == 3 and parts[0] == KEPT else None


def is_record(path: str) -> bool:
    """Whether this path below a run is one of ours in `RECORDS`. A user may have a folder of the same name."""
    return bool(_RECORD.fullmatch(path))


def is_numbered(name: str) -> bool:
    """Whether Train V1 chose this name. V1 ignores the name that we ask for, so such a folder may hold a commit."""
    return bool(_RAY_V1.fullmatch(name))


def is_checkpoint(name: str) -> bool:
    return bool(_OURS.fullmatch(name) or _RAY_V1.fullmatch(name) or _RAY_V2.fullmatch(name))


def order(name: str) -> tuple[Claim, int, str]:
    """Sort key, oldest first. Folders that Ray named come before all of ours."""
    ours, name = parse(name), folder_of(name)
    return (ours.claim, ours.number, name) if ours else (Claim(-1, ""), 0, name)


def is_safe_path(path: object) -> bool:
    """Whether this is a relative path that stays inside whatever folder it is joined to."""
    return (
        isinstance(path, str)
        and 0 < len(path) <= 1024
        and not re.search(r"[\x00\\\ud800-\udfff]|^[A-Za-z]:", path)
        and all(part not in ("", ".", "..") for part in path.split("/"))
    )


def check_run_name(name: str) -> None:
    """Refuse a `RunConfig(name=)` that Ray cannot take, or whose URI would be read as another place."""
    parts = str(name).rstrip("/").split("/")
    faults = {
        "has a character that is not printable ASCII, which Ray cannot take": not re.fullmatch("[ -~]*", str(name)),
        "begins or ends with a space, which is dropped when a URI is read": any(part != part.strip() for part in parts),
        "has a ?, which starts the options of a URI": "?" in str(name),
        "does not name a folder below storage_path": any(part in ("", ".", "..") for part in parts),
        "is the name of a checkpoint": any(map(is_checkpoint, parts)),
    }
    if fault := next((fault for fault, applies in faults.items() if applies), None):
        raise ConfigurationError(
            f"The run name {redacted(ascii(name)):.200} {fault}. Set RunConfig(name=) to letters, digits, - and _."
        )


def export_name(name: str) -> str:
    if not isinstance(name, str):
        raise ConfigurationError(f"export={name!r:.100} is not a name. Pass one, such as 'model'.")
    return _one_folder(name, "an export", "model")


def kept_name(name: str) -> str:
    if not isinstance(name, str) or not name.strip().isprintable() or is_checkpoint(name.strip().strip("/")):
        raise ConfigurationError(f"{name!r:.200} cannot name a kept checkpoint. Use a name such as 'before-decay'.")
    return _one_folder(name, "a kept checkpoint", "before-decay")


def _one_folder(name: str, what: str, example: str) -> str:
    clean = name.strip().strip("/")
    if not is_safe_path(clean) or "/" in clean or len(clean) > 128:
        raise ConfigurationError(
            f"{name!r:.200} cannot name {what}. Use one folder name of at most 128 characters, such as {example!r}."
        )
    return clean
