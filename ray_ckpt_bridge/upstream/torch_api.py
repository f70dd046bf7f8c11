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


def is_compiled_in_place(module: Any) -> bool:
    return bool(getattr(module, "_compiled_call_impl", None))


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
    return without_inner_wrappers(re.sub(r"^(_orig_mod\.)?module\.", "", name))


def without_inner_wrappers(name: str) -> str:
    return _INNER_WRAPPERS.sub("", name)


def unwrapped(model: Any) -> Any:
    """The model inside the wrappers for distribution and compilation."""
    while _is_a_wrapper(model):
        model = model._orig_mod if "_orig_mod" in model._modules else model.module
    return model


def _is_a_wrapper(module: Any) -> bool:
    return any(kind.__name__ in _WRAPPERS for kind in type(module).__mro__)


def named_tensors(model: Any, *, buffers: bool = False) -> dict[str, Any]:
    """Its weights or its buffers, by names that no wrapper changes. A child that is called `module` keeps its name."""
    inner = unwrapped(model)
    found = inner.named_buffers(remove_duplicate=False) if buffers else inner.named_parameters()
    return {without_inner_wrappers(name): each for name, each in found}


def persistent_buffers(model: Any) -> dict[str, Any]:
    return {
        f"{path}.{name}".lstrip("."): each
        for path, part in unwrapped(model).named_modules()
        for name, each in part._buffers.items()
        if each is not None and name not in part._non_persistent_buffers_set
    }


def final_class(value: Any) -> type:
    """A lazy module changes its class in its first forward pass."""
    return (isinstance(value, torch.nn.Module) and getattr(type(value), "cls_to_become", None)) or type(value)


def prune_nothing(module: Any, name: str) -> None:
    """Give the module the hook and the tensors with which `torch.nn.utils.prune` masks that weight."""
    from torch.nn.utils import prune

    prune.identity(module, name)


def before_loading(module: Any, edit: Callable[[dict[str, Any], str], None]) -> Any:
    """Until the result's block ends, `edit` gets each state that is loaded into the module, and its prefix."""
    return module._register_load_state_dict_pre_hook(lambda state, prefix, *rest: edit(state, prefix))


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


def weights_of(optimizer: Any) -> list[Any]:
    """In the order of its groups."""
    return [weight for group in getattr(optimizer, "param_groups", ()) for weight in group["params"]]


def holder_of_state(optimizer: Any) -> Any:
    """As `innermost`. `ZeroRedundancyOptimizer` keeps this rank's state in an optimizer of its own."""
    inner = innermost(optimizer)
    return inner.optim if is_partitioning(inner) else inner


def is_partitioning(optimizer: Any) -> bool:
    return any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(optimizer).__mro__)


def optimizer_attributes(optimizer: Any) -> dict[str, Any]:
    """Those that a subclass adds, if its `state_dict` is torch's own and so leaves them out."""
    kind = type(optimizer)
    if kind.__module__.startswith("torch.") or kind.state_dict is not torch.optim.Optimizer.state_dict:
        return {}
    return {name: each for name, each in vars(optimizer).items() if not _OPTIMIZER_INTERNALS.fullmatch(name)}


def is_autocasting() -> bool:
    return torch._C._is_any_autocast_enabled() if hasattr(torch._C, "_is_any_autocast_enabled") else False


_MODULE_INTERNALS = {*vars(torch.nn.Module()), "_compiled_call_impl"} - {"_non_persistent_buffers_set"}
_COMPOSABLE_STATE = "__composable_api_state_key"  # of `fully_shard`; the names end otherwise in each process
_OPTIMIZER_INTERNALS = re.compile(
    r"defaults|state|param_groups|step|_optimizer_\w+|_zero_grad_profile_name|_warned_\w+|_opt_called|_step_count"
)
_INNER_WRAPPERS = re.compile(r"(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_WRAPPERS = {
    "DataParallel",
    "DistributedDataParallel",
    "FullyShardedDataParallel",
    "OptimizedModule",
    "DeepSpeedEngine",
}


def module_members(module: Any) -> dict[Any, Any]:
    """A module's weights, buffers and children under `(table, name)`, and its other attributes under their names."""
    own = vars(module)
    tables = ("_parameters", "_buffers", "_modules")
    found: dict[Any, Any] = {(table, name): each for table in tables for name, each in dict.items(own[table])}
    if not _is_a_wrapper(module):
        names = (name for name in own if name not in _MODULE_INTERNALS and not name.startswith(_COMPOSABLE_STATE))
        return found | {name: own[name] for name in names}
    flat = getattr(own.get("_handle"), "flat_param", None)
    return found if flat is None else {"flat_param": flat, **found}


def reseed_keeping_initial_seed(seed: int) -> None:
    """Accelerate shuffles by `initial_seed()`, which is the first field of the generator's state."""
    state = torch.Generator().manual_seed(seed).get_state()
    state[:8] = torch.get_rng_state()[:8]
    torch.set_rng_state(state)


def version_of(tensor: torch.Tensor) -> int:
    """It grows with each change in place."""
    return tensor._version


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


def is_only_user(tensor: torch.Tensor) -> bool:
    """Whether no other tensor, array or process can change its memory."""
    count = getattr(torch._C, "_storage_Use_Count", None)
    probe = torch.empty(1, device="cpu")
    storage, alone = tensor.untyped_storage(), probe.untyped_storage()
    is_own = storage.resizable() and not storage.is_shared()
    return is_own and count is not None and count(storage._cdata) == count(alone._cdata)
