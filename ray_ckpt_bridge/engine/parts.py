"""What an adapter gives the engine: its `Job`, and any further `Part`s of a checkpoint."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ..core import names
from ..core.manifest import Manifest
from ..core.mesh import Mesh
from ..state import devices, load_checks
from ..state.replicas import Replicas
from ..state.step_probe import StepProbe
from ..state.tracking import graph
from ..state.tracking.records import Nodes
from ..store.catalog import StoredCheckpoint
from ..store.checkpoints import CheckpointStore
from ..store.transfer.remote import Remote
from .staging import Staging


@dataclass(frozen=True)
class Save:
    """A step that is being written."""

    step: int
    folder: Path
    staging: Staging

    def staging_files(self, is_wanted: Callable[[str], bool]) -> AbstractContextManager[None]:
        """Within it, the files with these paths are staged, if this save is."""
        return self.staging.intercepting(self.folder, is_wanted) if self.staging.is_on else nullcontext()


@dataclass(frozen=True)
class Start:
    """The checkpoint that training resumes from, verified and on every disk."""

    folder: Path
    checkpoint: StoredCheckpoint
    notes: dict[str, Any] | None  # this rank's, if as many ranks saved it
    source: CheckpointStore | None = None  # another run that it comes from
    held: Remote | None = None  # its folder on the nodes, if it comes from there

    @property
    def manifest(self) -> Manifest:
        return self.checkpoint.contents

    @property
    def is_a_snapshot(self) -> bool:
        return self.held is not None and not names.parse(self.checkpoint.name)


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

    def differences(self, start: Start) -> dict[str, str | None]:
        """Once it is loaded: each object that could be compared with the save, and where it differs, if it does."""
        return {}


class Job(Part, ABC):
    """The first part: the framework's own files, and the objects that it trains."""

    manifest: Manifest  # what all of its saves have in common
    reader: str  # the layout by which its ranks read: `unknown` if any rank may read any file
    mesh: Mesh | None = None  # how its ranks divide the sharded tensors; None if they may read any piece
    how_to_resume: str  # the remedy for a job that would start over
    model_path = ""  # where the model was loaded from

    @abstractmethod
    def modules(self) -> dict[str, Any]:
        """With their wrappers for distribution. Here and below, each is under the name that the log gives it."""

    @abstractmethod
    def optimizers(self) -> dict[str, Any]: ...

    @abstractmethod
    def schedulers(self) -> dict[str, Any]: ...

    def loaded_optimizers(self) -> dict[str, Any]:
        """Those that this part saves and loads. `Objects` does the others."""
        return self.optimizers()

    def loaded_schedulers(self) -> dict[str, Any]:
        return self.schedulers()

    def scalers(self) -> dict[str, Any]:
        return {}

    def deepspeed_settings(self) -> list[tuple[dict[str, Any], Any]]:
        """The configuration of each DeepSpeed engine, and its optimizer once that is built."""
        return []

    def why_it_cannot_be_staged(self, is_forced: bool) -> str | None:
        """Such as code that may read the files at once. `is_forced` is the user's word that none does."""
        return None

    def why_it_cannot_be_resized(self) -> str | None:
        """A reason of this framework's own."""
        return None

    @abstractmethod
    def walk(self, context: graph.Context) -> Nodes:
        """All objects in which training may change something."""

    def replicas(self) -> Replicas:
        """What this part saves from rank 0 alone, without comparing the ranks."""
        return {}

    @abstractmethod
    def reload(self, start: Start) -> Any:
        """Load the modules and the optimizers once more, as code that a resume repeats has changed them."""

    def device(self) -> torch.device:
        """Where a tensor goes that was saved from an accelerator."""
        return devices.current()

    def max_steps(self) -> int:
        return self.manifest.max_steps or 0

    def size(self) -> int:
        """About how many bytes this rank writes."""
        return load_checks.checkpoint_bytes(torch.nn.ModuleList(self.modules().values()), *self.optimizers().values())

    @abstractmethod
    def probe(self) -> StepProbe:
        """Of the weights and the optimizers as they are now."""

    def cause_of(self, kind: str) -> str | None:
        """If it knows why a repeated step would differ first in that one of `divergence.KINDS`, with the remedy."""
        return None


def with_state(draft: Manifest, entries: dict[str, Any]) -> Manifest:
    return replace(draft, state={**draft.state, **entries})
