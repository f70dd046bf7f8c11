"""What an adapter gives the engine: its `Job`, and any further `Part`s of a checkpoint."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ..core.manifest import Manifest
from ..state import load_checks
from ..state.step_probe import StepProbe
from ..store.catalog import StoredCheckpoint
from ..store.checkpoints import CheckpointStore
from .staging import Staging


@dataclass(frozen=True)
class Save:
    """A step that is being written."""

    step: int
    folder: Path
    staging: Staging


@dataclass(frozen=True)
class Start:
    """The checkpoint that training resumes from, verified and on every disk."""

    folder: Path
    checkpoint: StoredCheckpoint
    notes: dict[str, Any] | None  # this rank's, if as many ranks saved it
    source: CheckpointStore | None = None  # another run that it comes from

    @property
    def manifest(self) -> Manifest:
        return self.checkpoint.contents


class Part:
    """One piece of a checkpoint. The engine calls each method on all parts in turn, and on all ranks unless it says
    otherwise. They stand in the order of those calls.
    """

    def save(self, save: Save) -> None:
        """Write files, once the framework has written its own."""

    def finish(self, save: Save) -> None:
        """Write or check files, once the user's callbacks have added theirs."""

    def rank_notes(self) -> dict[str, Any]:
        """A few JSON values, which this rank gets back as `Start.notes`."""
        return {}

    def describe(self, draft: Manifest, name: str) -> Manifest:
        """Add to the manifest that will be stored as `name`. Only rank 0's is stored."""
        return draft

    def require_files(self, draft: Manifest, paths: Collection[str]) -> Manifest:
        """On rank 0, in the background: raise if the files of all disks are not enough."""
        return draft

    def admit(self, saved: StoredCheckpoint) -> None:
        """On rank 0, before any download: raise if this job cannot resume from that checkpoint."""

    def load(self, start: Start) -> None:
        """Left out by a part that must load at a particular event of its framework."""


class Job(Part, ABC):
    """The first part: the framework's own files, and the objects that it trains."""

    manifest: Manifest  # what all of its saves have in common
    reader: str  # the layout by which its ranks read: `unknown` if any rank may read any shard
    how_to_resume: str  # the remedy for a job that would start over
    model_path = ""  # where the model was loaded from

    @abstractmethod
    def modules(self) -> list[Any]:
        """With their wrappers for distribution."""

    @abstractmethod
    def optimizers(self) -> list[Any]: ...

    @abstractmethod
    def schedulers(self) -> list[Any]: ...

    def size(self) -> int:
        """About how many bytes this rank writes."""
        return load_checks.checkpoint_bytes(torch.nn.ModuleList(self.modules()), *self.optimizers())

    @abstractmethod
    def probe(self) -> StepProbe:
        """Of the weights and the optimizers as they are now."""


def with_state(draft: Manifest, entries: dict[str, Any]) -> Manifest:
    return replace(draft, state={**draft.state, **entries})
