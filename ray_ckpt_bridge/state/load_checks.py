"""Check that a checkpoint's contents really arrive in the model and the optimizer."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from ..core.errors import ResumeError
from ..core.units import some
from ..upstream import fsdp_api, torch_api
from ..upstream.patching import patched
from . import models

_UNSET = -57344.0  # exact in every floating-point type that is trained in, and no plausible weight
_PEFTS_PREFIX = "base_model.model."


@contextmanager
def every_weight_restored(model: Any, folder: str) -> Iterator[None]:
    """Raise if the block leaves a trainable weight untouched. The Trainer loads without checking that."""
    trainable = {name: weight.requires_grad for name, weight in model.named_parameters()}
    adapters = getattr(model, "active_adapters", None) if models.is_adapted(model) else None
    originals = {}
    # Mark one value of each weight. FSDP1's flat shards may begin with padding, so its loads are watched instead.
    for name, first in () if fsdp_api.is_fsdp1(model) else _first_values(model):
        if trainable[name]:
            originals[name] = first.clone()
            first.fill_(_UNSET)
    try:
        with every_parameter_kept(model, folder), _loading_into_fsdp1(model) as missed:
            yield
    finally:
        marked = {name: first for name, first in _first_values(model) if name in originals and first == _UNSET}
        for name, first in marked.items():
            first.copy_(originals[name])
    if missed := [*missed, *marked]:
        raise ResumeError(
            f"{folder} did not restore these trainable weights: {some(missed)}. Build the model "
            "as it was when saved. With PEFT, weights outside the adapter are saved only if modules_to_save names them."
        )
    # Loading adapters makes only the first one active and trainable.
    if isinstance(adapters, list) and adapters != model.active_adapters:
        model.base_model.set_adapter(adapters)
    for name, weight in model.named_parameters():
        if weight.requires_grad != trainable.get(name, weight.requires_grad):
            weight.requires_grad_(trainable[name])


@contextmanager
def _loading_into_fsdp1(model: Any) -> Iterator[list[str]]:
    """Yields a list, which gets the trainable weights that a load leaves out.

    An adapter is not loaded strictly, and PEFT names its weights after the model's, which FSDP1 shows only to rank 0.
    From 0.20 on, PEFT also strips a prefix that the wrapper hides from it.
    """
    missed: list[str] = []
    if not (fsdp_api.is_fsdp1(model) and models.is_adapted(model)):
        yield missed
        return
    gather, load, trained = model.state_dict, model.load_state_dict, fsdp_api.trained_names(model)
    prefix = _PEFTS_PREFIX if any(name.startswith(_PEFTS_PREFIX) for name in trained) else ""

    def with_names(*args: Any, **kwargs: Any) -> Any:
        state = gather(*args, **kwargs)
        torch.distributed.broadcast_object_list(names := [list(state)], 0)
        return state or dict.fromkeys(names[0])

    def checked(state: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        state = {name if name.startswith("base_model.") else prefix + name: each for name, each in state.items()}
        missed.extend(name for name in trained if name not in state)
        return load(state, *args, **kwargs)

    with patched(model, state_dict=with_names, load_state_dict=checked):
        yield missed


@contextmanager
def every_parameter_kept(model: Any, folder: str) -> Iterator[None]:
    """Raise if the block replaces a parameter, which an optimizer would no longer train, or changes its dtype."""
    before = {name: (weight, weight.dtype) for name, weight in model.named_parameters()}
    with models.loading_adapters_in_place(model):
        yield
    after = dict(model.named_parameters())
    changed = [name for name, (old, dtype) in before.items() if old.dtype != dtype or after.get(name) is not old]
    if changed:
        raise ResumeError(
            f"Loading {folder} replaced these parameters or changed their dtype: {some(changed)}. The model would "
            "not be the one that was saved, nor the one that an optimizer holds. Make the code that loads it copy "
            "into the existing parameters, as load_state_dict does without assign=True."
        )


def _first_values(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    for name, weight in model.named_parameters():
        local = fsdp_api.local_part(weight)
        if local.numel() and local.is_floating_point() and not local.is_meta and type(local) is torch.Tensor:
            yield name, local[(0,) * local.dim()]


def optimizer_progress(optimizer: Any) -> int | None:
    """How many steps an optimizer's state has seen, where it counts them; None if it has no state."""
    states = [
        state for state in getattr(torch_api.innermost(optimizer), "state", {}).values() if isinstance(state, dict)
    ]
    return max((int(state.get("step", 0)) for state in states if state), default=None)


def optimizer_is_lost(optimizer: Any, saved: dict[str, Any] | None) -> bool:
    """`saved` is what this rank noted at the save, if anything."""
    now = optimizer_progress(optimizer)
    if saved is None:
        return now is None and "adam" in type(torch_api.innermost(optimizer)).__name__.lower()
    return saved["optimizer"] is not None and now != saved["optimizer"]


def allocate_optimizer_state(optimizer: Any) -> None:
    """Take a step that moves nothing. Sharded FSDP1 loads only the state that the optimizer already has."""
    optimizer = torch_api.innermost(optimizer)
    if optimizer.state:
        return
    rates = [group["lr"] for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        group["lr"] = 0.0
        for weight in group["params"]:
            weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr"] = rate


def checkpoint_bytes(model: Any, *optimizers: Any) -> int:
    """An estimate of the disk space that this rank's weights and optimizer state take."""
    adapted = models.is_adapted(model)
    tensors = [weight for weight in model.parameters() if weight.requires_grad or not adapted]
    for optimizer in optimizers:
        for state in getattr(torch_api.innermost(optimizer), "state", {}).values():
            tensors += filter(torch.is_tensor, state.values()) if isinstance(state, dict) else []
    return sum(local.numel() * local.element_size() for local in map(fsdp_api.local_part, tensors))
