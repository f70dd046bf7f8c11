"""The internals of torch's modules, DDP, optimizers, generators and CUDA runtime."""

import inspect
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def uncompiled(model: Any) -> Any:
    """The module that `torch.compile` was given. Accelerate compiles last, so that may be DDP or FSDP."""
    if type(model).__name__ != "OptimizedModule":
        return model
    called = inspect.unwrap(model.forward)  # Accelerate overwrites `_orig_mod` with the bare model
    called = getattr(called, "__self__", called)
    return called if isinstance(called, torch.nn.Module) else model._orig_mod


def lost_its_wrapper(model: Any) -> bool:
    """Whether a compiled module no longer holds the module that it calls."""
    return type(model).__name__ == "OptimizedModule" and model._orig_mod is not uncompiled(model)


def rebuilds_buckets(model: Any) -> bool:
    """Whether this is DDP of the kind that regroups its gradients after the first backward pass."""
    return isinstance(model, DistributedDataParallel) and (not model.find_unused_parameters or model.static_graph)


def replay_backward(model: Any, parameters: Sequence[torch.Tensor]) -> None:
    """Show DDP gradients in this order, so that it groups them as it did after a real first pass. Collective."""
    model.reducer.prepare_for_forward()
    model.reducer.prepare_for_backward([])
    with torch.enable_grad():
        for parameter in parameters:
            parameter.sum().backward()
    model.zero_grad()


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def plain_name(name: str) -> str:
    """A weight's name without the wrappers for distribution, compilation and recomputation."""
    return re.sub(r"^(_orig_mod\.)?module\.|(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.", "", name)


def undo_casts(loaded: dict[str, Any], saved: dict[str, Any]) -> None:
    """For one weight's optimizer state. `load_state_dict` casts each tensor to the weight's dtype, and garbles text."""
    for key, value in saved.items():
        now = loaded.get(key)
        if isinstance(value, str):
            loaded[key] = value
        elif isinstance(value, torch.Tensor) and isinstance(now, torch.Tensor) and now.dtype != value.dtype:
            loaded[key] = value.to(now.device)


def innermost(optimizer: Any) -> Any:
    """The optimizer inside the wrappers of Accelerate and DeepSpeed."""
    while getattr(optimizer, "optimizer", None) is not None:
        optimizer = optimizer.optimizer
    return optimizer


def is_autocasting() -> bool:
    return torch._C._is_any_autocast_enabled() if hasattr(torch._C, "_is_any_autocast_enabled") else False


_MODULE_INTERNALS = {*vars(torch.nn.Module()), "_compiled_call_impl"} - {"_non_persistent_buffers_set"}
_WRAPPERS = {"DistributedDataParallel", "FullyShardedDataParallel", "OptimizedModule", "DeepSpeedEngine"}


def module_members(module: Any) -> dict[Any, Any]:
    """A module's weights, buffers and children under `(table, name)`, and its other attributes under their names."""
    own = vars(module)
    tables = ("_parameters", "_buffers", "_modules")
    found: dict[Any, Any] = {(table, name): each for table in tables for name, each in dict.items(own[table])}
    if type(module).__name__ not in _WRAPPERS:
        return found | {name: each for name, each in own.items() if name not in _MODULE_INTERNALS}
    flat = getattr(own.get("_handle"), "flat_param", None)
    return found if flat is None else {"flat_param": flat, **found}


def reseed_keeping_initial_seed(seed: int) -> None:
    """Accelerate shuffles by `initial_seed()`, which is the first field of the generator's state."""
    state = torch.Generator().manual_seed(seed).get_state()
    state[:8] = torch.get_rng_state()[:8]
    torch.set_rng_state(state)


def storage_of(tensor: torch.Tensor) -> Any:
    return tensor.untyped_storage() if hasattr(tensor, "untyped_storage") else tensor.storage()


def is_dense(tensor: Any) -> bool:
    is_ordinary = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
    return is_ordinary and tensor.device.type in ("cpu", "cuda")


def pin(memory: torch.Tensor, device: torch.device) -> Callable[[], None] | None:
    """Page-lock the memory in place, and return a function that undoes it. `pin_memory=True` rounds sizes up."""
    runtime, address = torch.cuda.cudart(), memory.data_ptr()

    def unpin() -> None:
        with torch.cuda.device(device):  # any other thread is on GPU 0, and would take memory there
            runtime.cudaHostUnregister(address)

    with torch.cuda.device(device):
        if int(runtime.cudaHostRegister(address, memory.numel(), 1)) == 0:
            return unpin
    with suppress(RuntimeError):  # CUDA would blame the next kernel for that failure
        torch.zeros(1, device=device)
    return None
