"""What each folder of a run is: a commit, a checkpoint that Ray stored, an unfinished upload, or damage."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from typing import Any, Literal

from ..core import layouts, names, scores
from ..core import manifest as manifests
from ..core.errors import CheckpointNotFoundError, DamagedCheckpointError
from ..core.manifest import FileEntry, Manifest, block_size_for
from ..core.units import some
from .backends import temporary
from .backends.backend import Stat, join
from .transfer.remote import Remote

Status = Literal["committed", "unverified", "incomplete", "damaged"]
_READERS = 8
_TRAINERS_OWN = re.compile(r"checkpoint/(training_args\.bin|rng_state(_\d+)?\.pth)")


@dataclass(frozen=True)
class StoredCheckpoint:
    """One folder of a run.

    `status` is "committed" (it has a manifest), "unverified" (Ray stored it, so there are no hashes),
    "incomplete" (never committed) or "damaged". `problem` explains the last two. The status comes from the
    manifest alone: `CheckpointStore.verify` reads the files. `plain` marks an unverified one that no Trainer wrote.
    The `name` of a kept copy is its path below the run.
    """

    name: str
    uri: str
    status: Status
    step: int | None
    manifest: Manifest | None = None
    problem: str | None = None
    plain: bool = False

    @property
    def usable(self) -> bool:
        return self.status in ("committed", "unverified")

    @property
    def folder(self) -> str:
        """The name that it was saved under, which its kept copies share."""
        return names.folder_of(self.name)

    @property
    def kept(self) -> str | None:
        """The name that this copy is kept as."""
        return names.kept_as(self.name)

    @property
    def stage(self) -> int | None:
        """Which `train()` call or `Checkpointer` of the training function saved it, from 0."""
        return self.manifest.stage if self.manifest else None

    @property
    def label(self) -> str:
        return f"checkpoint {self.name or self.uri}" if self.step is None else f"step {self.step}"

    @property
    def metrics(self) -> dict[str, Any]:
        return self.manifest.metrics if self.manifest else {}

    @property
    def size(self) -> int | None:
        return self.manifest.size if self.manifest else None

    @property
    def contents(self) -> Manifest:
        """The manifest of a usable checkpoint; an error for any other."""
        if not self.usable or self.manifest is None:
            raise DamagedCheckpointError(self.problem or f"{self.uri} is {self.status}")
        return self.manifest

    def require_usable(self) -> "StoredCheckpoint":
        """This checkpoint, for a caller that is about to read it. An incomplete one is "not found", not damage."""
        if self.status == "incomplete":
            raise self.never_committed()
        return replace(self, manifest=self.contents)

    def never_committed(self) -> CheckpointNotFoundError:
        return CheckpointNotFoundError(f"{self.problem}. Choose another checkpoint; `ray-ckpt ls` shows them.")


def newest_first(children: Collection[str], listed: Collection[str] | None) -> list[str]:
    """The run's own checkpoints first, then copied-in ones that it has outranked, then those that Ray named."""
    present = set(children)
    folders = set(filter(names.is_checkpoint, present.union(listed or ())))
    # Names that the user chose are known only from Ray's reports, and so is their order.
    chosen = present.intersection(listed).difference(folders) if isinstance(listed, Mapping) else set()
    reported = {name: index for index, name in enumerate(listed or ()) if chosen}

    def order(name: str) -> tuple[int, int, object]:
        if names.parse(name):
            return 1 if name + names.OUTRANKED in present else 2, 0, names.order(name)
        return 0, reported.get(name, len(reported)), name

    return sorted(folders | chosen, key=order, reverse=True)


def folders_below(run: Remote, subfolder: str, only: Collection[str] | None = None) -> list[str]:
    """The paths of the checkpoints in `kept` or `exports`. `only` limits them to some kept or export names."""
    wanted = run.children(subfolder) if only is None else only
    below = [join(subfolder, name) for name in wanted if names.is_safe_path(name)]
    with ThreadPoolExecutor(_READERS) as pool:
        listings = list(pool.map(run.children, below))
    pairs = zip(below, listings, strict=True)
    return [join(parent, name) for parent, listing in pairs for name in listing if names.is_checkpoint(name)]


def kept(run: Remote, name: str | None = None, skip: Collection[str] = ()) -> list[StoredCheckpoint]:
    """The kept copies, oldest first."""
    paths = folders_below(run, names.KEPT, None if name is None else [name])
    paths = [path for path in paths if names.folder_of(path) not in skip]
    return [*inspect_all(run, sorted(paths, key=lambda path: (names.order(path), path)), ())]


def inspect_all(run: Remote, folders: Sequence[str], listed: Collection[str] | None) -> Iterator[StoredCheckpoint]:
    """Inspect folders in the given order, a growing batch at a time: most callers stop at the first."""
    at, batch = 0, 1
    while at < len(folders):
        # Never yield inside the pool: the garbage collector would close it, and that join can deadlock a new thread.
        with ThreadPoolExecutor(_READERS) as pool:
            results = [pool.submit(inspect, run, name, listed) for name in folders[at : at + batch]]
        yield from (result.result() for result in results)
        at, batch = at + batch, min(batch * 4, 256)


def inspect(run: Remote, name: str, listed: Collection[str] | None) -> StoredCheckpoint:
    """`listed` is the names in Ray's list, with their metrics if it is a mapping; None if there is no list."""
    if isinstance(listed, Mapping) and not names.is_checkpoint(name):
        return _inspect_plain(run, name, run.walk(name), listed)
    uri, key, ours = run.uri(name), join(name, names.MANIFEST), names.parse(name)
    step = ours.step if ours else None
    try:
        if manifest := run.load(key, manifests.MAX_BYTES, manifests.loads):
            if step not in (None, manifest.step):
                raise DamagedCheckpointError(f"{run.uri(key)} belongs to another folder, of step {manifest.step}")
            return StoredCheckpoint(name, uri, "committed", manifest.step, manifest)
        if ours and name in (listed or ()):
            raise DamagedCheckpointError(f"{run.uri(key)} is missing, though Ray lists the checkpoint")
    except DamagedCheckpointError as error:
        return StoredCheckpoint(name, uri, "damaged", step, problem=str(error))
    if ours:
        return StoredCheckpoint(name, uri, "incomplete", step, problem=f"{uri} was never committed")
    return _inspect_without_manifest(run, name, listed)


def _inspect_without_manifest(run: Remote, name: str, listed: Collection[str] | None) -> StoredCheckpoint:
    """Describe a folder with no manifest from its listing and the Trainer's own state file."""
    uri = run.uri(name)
    broken: Status = "damaged" if name in (listed or ()) else "incomplete"
    stored = run.walk(name)
    states = sorted((path for path in stored if path.rpartition("/")[2] == layouts.STATE), key=len)
    if not states:
        if any(map(_TRAINERS_OWN.fullmatch, stored)):
            return StoredCheckpoint(name, uri, broken, None, problem=f"{uri} has no {layouts.STATE}")
        return _inspect_plain(run, name, stored, listed)
    folder = states[0].rpartition("/")[0]
    prefix = f"{folder}/" if folder else ""
    sizes = {path.removeprefix(prefix): stat.size for path, stat in stored.items() if path.startswith(prefix)}
    try:
        state = json.loads(run.read(join(name, states[0]), manifests.MAX_BYTES) or b"")
        step, max_steps = int(state["global_step"]), int(state.get("max_steps", 0))
        metrics, metric_steps = scores.merge_history(state.get("log_history") or ())
        best = re.search(r"checkpoint-(\d+)/?$", state.get("best_model_checkpoint") or "")
        control = (state.get("stateful_callbacks") or {}).get("TrainerControl", {})
        stopped = bool(control.get("args", {}).get("should_training_stop"))
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
        return StoredCheckpoint(name, uri, broken, None, problem=f"{run.uri(join(name, states[0]))} is unreadable")

    ranks = [rank for path in sizes if (rank := layouts.owner(path)) is not None and rank < 1 << 20]
    world_size = max(ranks, default=0) + 1
    if "rng_state_0.pth" in sizes:
        world_size = max(world_size, 2)  # a lone rank's file has no number
    weights_only = not any(map(layouts.is_training_state, sizes))
    layout = layouts.detect(sizes)
    manifest = Manifest(
        step=step,
        files=_entries(sizes),
        folder=folder,
        time=_time(stored[states[0]]),
        world_size=world_size,
        layout=layout,
        resumable=not weights_only,
        finished=0 < max_steps <= step or stopped,
        max_steps=max_steps,
        best_step=int(best[1]) if best else None,
        metrics=metrics,
        metric_steps=metric_steps,
    )
    if unsafe := [path for path in sizes if not names.is_safe_path(path)]:
        return StoredCheckpoint(name, uri, broken, step, manifest, f"{uri} has paths that lead outside it: {unsafe}")
    if missing := layouts.missing_files(sizes, layout, world_size, weights_only=weights_only):
        return StoredCheckpoint(name, uri, broken, step, manifest, f"{uri} lacks {some(missing)}")
    if listed is not None and name not in listed:
        return StoredCheckpoint(name, uri, "incomplete", step, manifest, f"Ray never registered {uri}")
    return StoredCheckpoint(name, uri, "unverified", step, manifest)


def _inspect_plain(run: Remote, name: str, stored: dict[str, Stat], listed: Collection[str] | None) -> StoredCheckpoint:
    """A folder that no Trainer wrote. Only Ray's list shows that it is whole, and Train V1 keeps no list."""
    uri = run.uri(name)
    if not (bool(stored) and names.is_numbered(name) if listed is None else name in listed):
        return StoredCheckpoint(name, uri, "incomplete", None, problem=f"Ray never registered {uri}")
    if listed is None and any(map(temporary.is_marker, stored)):
        return StoredCheckpoint(name, uri, "incomplete", None, problem=f"The copy to {uri} has not finished")
    if not stored:
        return StoredCheckpoint(name, uri, "damaged", None, problem=f"{uri} is gone, though Ray lists it")
    if unsafe := [path for path in stored if not names.is_safe_path(path)]:
        return StoredCheckpoint(name, uri, "damaged", None, problem=f"{uri} has paths that lead outside it: {unsafe}")
    metrics = listed[name] if isinstance(listed, Mapping) else {}
    step = metrics["step"] if type(metrics.get("step")) is int else None
    manifest = Manifest(
        step=step or 0,
        files=_entries({path: stat.size for path, stat in stored.items()}),
        folder="",
        time=max(map(_time, stored.values())),
        metrics=metrics,
        metric_steps=dict.fromkeys(metrics, step or 0),
    )
    return StoredCheckpoint(name, uri, "unverified", step, manifest, plain=True)


def _entries(sizes: Mapping[str, int]) -> list[FileEntry]:
    return [FileEntry(path, size, 0, block_size_for(size), None) for path, size in sorted(sizes.items())]


def _time(stat: Stat) -> str:
    return (stat.modified or datetime.fromtimestamp(0)).astimezone(timezone.utc).isoformat()
