"""The weights of a PEFT model under FSDP or ZeRO, where the Trainer saves only what PEFT takes for the adapter.

Each rank stores its own slice of a weight, with its offset in the whole, so any number of ranks can load it.
"""

from collections.abc import Callable
from typing import Any

import torch

from ...core.errors import ResumeError
from ...core.units import some
from ...upstream import deepspeed_api, fsdp_api
from ...upstream.fsdp_api import Slice
from . import tensors
from .changes import Record
from .files import SavedRecords


class Slices:
    def __init__(self, *, keeps_trained: bool) -> None:
        """`keeps_trained` is false where another file holds every weight that is being trained."""
        self._keeps_trained = keeps_trained
        self._frozen: dict[str, str | None] = {}  # fingerprints, from the start of training
        self.stored: set[str] = set()  # by the latest save or resume, and so by every later save

    def begin(self, model: Any) -> None:
        self._frozen = {name: _fingerprint(own) for name, own in _slices_of(model).items() if not own.is_trained}

    @property
    def changed(self) -> set[str]:
        """The stored weights that began frozen."""
        return self.stored & self._frozen.keys()

    def add_to(self, record: Record, model: Any, agree: Callable[..., Any]) -> None:
        """All ranks call it. It adds nothing if any of the weights is split in a way that is not known here."""
        found = _slices_of(model)

        def has_changed(name: str, own: Slice) -> bool:
            if name in self._frozen:
                return own.is_trained or self._frozen[name] != _fingerprint(own)
            return not own.is_trained

        mine = [name for name, own in found.items() if name not in self.stored and has_changed(name, own)]
        names = self.stored.union(agree("which weights changed", mine, lambda each: [*set().union(*each)]))
        names = {name for name, own in found.items() if name in names or (own.is_trained and self._keeps_trained)}
        if not agree("the weights", all(_is_readable(found[name]) for name in names), all):
            record.refused += sorted(name for name in names if not found[name].is_trained)
            return
        self.stored = names
        for name in sorted(names):
            own = found[name]
            values = own.local.reshape(-1)
            record.tensors[key := tensors.key(values)] = values
            record.slices[name] = {"key": key, "start": own.start, "total": own.total, "trained": own.is_trained}

    @torch.no_grad()
    def load(self, model: Any, saved: SavedRecords, *, with_flags: bool = False) -> list[str]:
        """Returns the stored weights that the model lacks. `with_flags` also restores which of them are trained."""
        fsdp_api.drop_gathered(model)
        found = _slices_of(model)
        names = [name for name in saved.slices if name in found]
        unfit = [name for name in names if found[name].total != saved.slices[name]["total"]]
        unfit += [name for name in names if not _is_readable(found[name])]
        if unfit:
            raise ResumeError(
                f"{saved.folder} holds these weights in another size, or for another kind of sharding: "
                f"{some(unfit)}. Build and shard the model as it was when saved."
            )
        for name in names:
            own = found[name]
            deepspeed_api.drop_gathered(own.holder)
            own.local.copy_(saved.read_slice(name, own.start or 0, own.local.numel()).view(own.local.shape))
            if with_flags and own.is_trained != saved.slices[name]["trained"]:
                own.holder.requires_grad_(not own.is_trained)
        self.stored.update(names)
        return sorted(saved.slices.keys() - found.keys())


def _slices_of(model: Any) -> dict[str, Slice]:
    return {name: deepspeed_api.slice_of(own.holder) or own for name, own in fsdp_api.slices(model)}


def _is_readable(own: Slice) -> bool:
    return own.start is not None and tensors.local_values(own.local) is not None


def _fingerprint(own: Slice) -> str | None:
    local = tensors.local_values(own.local)
    return None if local is None else tensors.fingerprint(local)
