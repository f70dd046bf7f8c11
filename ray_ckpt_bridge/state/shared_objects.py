"""Modules and optimizers, which all ranks hold together and which load on any number of ranks.

`torch.distributed.checkpoint` takes every plain tensor for a replica, and stores one rank's. So the ranks compare their
tensors first. If those differ, as in pipeline parallelism, each rank stores its own.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from ..core import layouts
from ..core.errors import ConfigurationError, ResumeError
from ..core.units import some
from ..upstream import dcp_api, fsdp_api, torch_api
from .tracking.tensors import fingerprint, local_values

Tensors = dict[str, Any]


def check(name: str) -> None:
    if not dcp_api.CHECKPOINTS_ACROSS_RANKS:
        raise ConfigurationError(f"Saving {name} needs torch 2.4 or newer. Upgrade, or save it in writing().")


def has_torchs_state(optimizer: Any) -> bool:
    """Whether its `state_dict` is shaped as torch's own is."""
    if torch_api.is_partitioning(optimizer) or type(optimizer).state_dict is torch.optim.Optimizer.state_dict:
        return True
    state = optimizer.state_dict()
    if not (isinstance(state, dict) and isinstance(state.get("state"), dict) and "param_groups" in state):
        return False
    return all(type(index) is int for group in state["param_groups"] for index in group["params"])


class Shared(ABC):
    _buffers: Collection[str] = ()  # may differ between ranks, as the running statistics of a batch norm do
    _is_per_rank = False  # whether each rank must store its own, whatever the others hold

    def save(self, folder: Path, rank: int, agree: Callable[..., Any]) -> tuple[Any, bool]:
        """All ranks call it. Returns what only this rank must keep, and whether the folder is shared."""
        tensors, own = self._split()
        buffers = {key: tensor for key, tensor in tensors.items() if key in self._buffers}
        is_shared, same_buffers = self._compare(tensors, folder.name, agree)
        if is_shared:
            dcp_api.save_sharded(tensors, folder)
        else:
            folder.mkdir(parents=True, exist_ok=True)
            torch.save(tensors, folder / layouts.loop_own_file(rank))
        return {"own": own, "buffers": {} if same_buffers or not is_shared else buffers}, is_shared

    def is_held_together(self, name: str, agree: Callable[..., Any]) -> bool:
        return self._compare(self._split()[0], name, agree)[0]

    def _compare(self, tensors: Tensors, name: str, agree: Callable[..., Any]) -> tuple[bool, bool]:
        """Whether all ranks hold the same replicas, and the same buffers."""
        parts = [{key: each for key, each in tensors.items() if (key in self._buffers) == kind} for kind in (0, 1)]
        digests = [*map(_digest, parts)] if torch_api.is_distributed() else [0, 0]
        same = agree(f"save {name}", digests, lambda each: [len(set(kind)) == 1 for kind in zip(*each, strict=True)])
        return same[0] and not self._is_per_rank, same[1]

    def load(self, folder: Path, rank: int, kept: Any, is_shared: bool) -> None:
        """All ranks call it, with what `save` returned."""
        if is_shared:
            tensors = dcp_api.load_sharded(folder, self._load_targets(kept["own"]), self._is_wanted)
        else:
            tensors = torch.load(folder / layouts.loop_own_file(rank), map_location="cpu", weights_only=False)
        self._restore({**tensors, **kept["buffers"]}, kept["own"], folder)

    def _is_wanted(self, name: str) -> bool:
        return True

    @abstractmethod
    def _split(self) -> tuple[Tensors, Any]:
        """The tensors by name, and the rest of the state."""

    @abstractmethod
    def _load_targets(self, own: Any) -> Tensors:
        """Tensors to load into, sharded as this rank holds them. Any other tensor is created as it was saved."""

    @abstractmethod
    def _restore(self, tensors: Tensors, own: Any, folder: Path) -> None: ...


class SharedModule(Shared):
    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._buffers = torch_api.named_tensors(module, buffers=True).keys()

    def _split(self) -> tuple[Tensors, Any]:
        state = dcp_api.module_state(self._module)
        tensors = {key: value for key, value in state.items() if _is_dense(value)}
        rest = {key: value for key, value in state.items() if key not in tensors}
        return {key: _plain(each) for key, each in tensors.items()}, rest

    def _load_targets(self, own: Any) -> Tensors:
        return self._split()[0]

    def _restore(self, tensors: Tensors, own: Any, folder: Path) -> None:
        now, saved = dcp_api.module_state(self._module), {**tensors, **own}
        weights = (now.keys() & tensors.keys()) - {*self._buffers}
        reshaped = [key for key in weights if _is_dense(now[key]) and now[key].shape != saved[key].shape]
        if different := sorted([*(now.keys() ^ saved.keys()), *reshaped]):
            raise ResumeError(
                f"{folder} is a checkpoint of another model, which differs in {some(different)}. Train this model "
                "under a new run name, or build the model as before."
            )
        for key in tensors:
            if key.endswith("_extra_state") and isinstance(now[key], torch.Tensor):  # the module keeps what it is given
                saved[key] = saved[key].to(now[key].device)
        dcp_api.set_module_state(self._module, saved)


class SharedOptimizer(Shared):
    """Its state is stored by the names of the weights, as their order may differ in the next process."""

    def __init__(self, optimizer: torch.optim.Optimizer, modules: Mapping[str, torch.nn.Module]) -> None:
        named = {
            id(weight): f"{title}.{name}"
            for title, module in reversed([*modules.items()])
            for name, weight in torch_api.named_tensors(module).items()
        }
        weights = torch_api.weights_of(optimizer)
        self._optimizer = optimizer
        self._weights = {named.get(id(weight), str(index)): weight for index, weight in enumerate(weights)}

    def _split(self) -> tuple[Tensors, Any]:
        state, names = self._state(), list(self._weights)
        tensors, rest, like_weight, devices = {}, {}, {}, {}
        for index, values in state["state"].items():
            name = names[index] if isinstance(index, int) else index
            rest[name] = dict(values)
            for key, value in values.items():
                if not _is_dense(value):
                    continue
                if name in self._weights and fsdp_api.is_sharded_like(value, self._weights[name]):
                    like_weight[f"{name}/{key}"] = value.dtype
                elif fsdp_api.is_sharded(value):
                    self._is_per_rank = True  # as Adafactor's factors are: no template could be made to load them into
                # Where `load_state_dict` would put it.
                usual = self._weights[name].device if name in self._weights and key != "step" else torch.device("cpu")
                if value.device != usual and not fsdp_api.is_sharded(value):
                    devices[f"{name}/{key}"] = value.device
                tensors[f"{name}/{key}"] = rest[name].pop(key)
        groups = [{**group, "params": [names[index] for index in group["params"]]} for group in state["param_groups"]]
        notes = {"like_weight": like_weight, "devices": devices}
        return tensors, {**state, "state": rest, "param_groups": groups, **notes}

    def _state(self) -> dict[str, Any]:
        return self._optimizer.state_dict()

    def _load_targets(self, own: Any) -> Tensors:
        dtypes = own["like_weight"].items()
        weights = {path: self._weights.get(path.rpartition("/")[0]) for path, _ in dtypes}
        devices = own.get("devices", {})
        return {
            path: torch.empty_like(weights[path], dtype=dtype, device=devices.get(path))
            for path, dtype in dtypes
            if weights[path] is not None
        }

    def _restore(self, tensors: Tensors, own: Any, folder: Path) -> None:
        indexes = {name: index for index, name in enumerate(self._weights)}
        state = {name: dict(values) for name, values in own["state"].items()}
        for path, tensor in tensors.items():
            name, _, key = path.rpartition("/")
            state[name][key] = tensor
        names = iter(self._weights)
        now = [[next(names) for _ in group["params"]] for group in self._optimizer.param_groups]
        if [set(group) for group in now] != [set(group["params"]) for group in own["param_groups"]]:
            raise ResumeError(
                f"{folder} is the state of an optimizer with other groups of weights. Build it as it was at the save."
            )
        groups = [
            {**saved, "params": [indexes[name] for name in group]}
            for saved, group in zip(own["param_groups"], now, strict=True)
        ]
        rest = {key: value for key, value in own.items() if key not in ("like_weight", "devices")}
        self._optimizer.load_state_dict(
            {**rest, "state": {indexes.get(name, name): each for name, each in state.items()}, "param_groups": groups}
        )
        for name, values in state.items():
            torch_api.undo_casts(self._optimizer.state[self._weights.get(name, name)], values)
        for path, device in own.get("devices", {}).items():
            name, _, key = path.rpartition("/")
            values = self._optimizer.state[self._weights.get(name, name)]
            if key in values and values[key].device != device:
                values[key] = tensors[path].to(device)


class PartitionedOptimizer(SharedOptimizer):
    """`ZeroRedundancyOptimizer`: each rank saves and loads the state of the weights that it owns at the time."""

    def _state(self) -> dict[str, Any]:
        local, indexes = (
            torch_api.holder_of_state(self._optimizer),
            {id(each): at for at, each in enumerate(self._weights.values())},
        )
        groups = [
            {**group, "params": [indexes[id(each)] for each in group["params"]]}
            for group in self._optimizer.param_groups
        ]
        return {"state": {indexes[id(weight)]: each for weight, each in local.state.items()}, "param_groups": groups}

    def _split(self) -> tuple[Tensors, Any]:
        """Every rank keeps what is no tensor of all ranks' state, as it may own other weights next time."""
        tensors, own = super()._split()
        parts = dcp_api.gather({key: own[key] for key in ("state", "devices")})
        merged = {
            key: {name: each for part in parts for name, each in part[key].items()} for key in ("state", "devices")
        }
        return tensors, {**own, **merged, "like_weight": {}}

    def _compare(self, tensors: Tensors, name: str, agree: Callable[..., Any]) -> tuple[bool, bool]:
        return True, True

    def _owned(self) -> dict[str, Any]:
        held = {*map(id, torch_api.weights_of(torch_api.holder_of_state(self._optimizer)))}
        return {name: weight for name, weight in self._weights.items() if id(weight) in held}

    def load(self, folder: Path, rank: int, kept: Any, is_shared: bool) -> None:
        self._names = self._owned().keys()
        super().load(folder, rank, kept, is_shared)

    def _is_wanted(self, name: str) -> bool:
        return name.rpartition("/")[0] in self._names

    def _restore(self, tensors: Tensors, own: Any, folder: Path) -> None:
        local, names = (
            torch_api.holder_of_state(self._optimizer),
            {id(each): name for name, each in self._weights.items()},
        )
        groups = [
            {**saved, "params": [names[id(each)] for each in group["params"]]}
            for saved, group in zip(own["param_groups"], local.param_groups, strict=True)
        ]
        for saved, group in zip(own["param_groups"], self._optimizer.param_groups, strict=True):
            group.update({key: each for key, each in saved.items() if key != "params"})
        state = {name: each for name, each in own["state"].items() if name in self._names}
        devices = {path: each for path, each in own["devices"].items() if self._is_wanted(path)}
        mine = SharedOptimizer(local, {})
        mine._weights = {name: self._weights[name] for group in groups for name in group["params"]}
        mine._restore(tensors, {**own, "state": state, "devices": devices, "param_groups": groups}, folder)


def _plain(tensor: Any) -> Any:
    """A subclass that only wraps plain memory is stored as that memory."""
    local = (
        None
        if type(tensor) is torch.Tensor or type(tensor).__module__.startswith("torch.distributed")
        else local_values(tensor)
    )
    return tensor if local is None else local


def _is_dense(value: Any) -> bool:
    """What `torch.distributed.checkpoint` cannot store is pickled by each rank."""
    if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
        return False
    return type(value) is not torch.Tensor or (value.layout == torch.strided and not value.is_quantized)


def _digest(tensors: Tensors) -> str:
    """Of all names, and of the bits of each tensor that is not sharded."""
    sums = []
    for name, tensor in sorted(tensors.items()):
        total = None
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided:
            total = fingerprint(tensor.detach())
        sums.append((name, list(tensor.shape), total))
    return hashlib.sha256(repr(sums).encode()).hexdigest()[:16]
