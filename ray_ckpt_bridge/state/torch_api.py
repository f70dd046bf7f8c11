"""All that this package knows of torch's internals."""

import copy
import inspect
import io
import math
import os
import pickle
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple, Protocol
from unittest.mock import patch

import torch
import torch.distributed as dist
from packaging.version import Version
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterDataPipe, dataloader

from ..core.errors import ConfigurationError
from . import serialization_api

# An older `compare_set` allocates its result without the GIL, which corrupts the process's memory (pytorch#125990).
COMPARES_SAFELY = Version(torch.__version__) >= Version("2.4")
CHECKPOINTS_ACROSS_RANKS = Version(torch.__version__) >= Version("2.4")


class KeyValue(Protocol):
    """The part of torch's `TCPStore` that is used here."""

    def set(self, key: str, value: bytes) -> None: ...
    def get(self, key: str) -> bytes: ...
    def multi_set(self, keys: list[str], values: list[bytes]) -> None: ...
    def multi_get(self, keys: list[str]) -> list[bytes]: ...
    def add(self, key: str, amount: int) -> int: ...
    def check(self, keys: list[str]) -> bool: ...
    def compare_set(self, key: str, expected: Literal[""], desired: str) -> bytes: ...
    def delete_key(self, key: str) -> bool: ...


def connect(world_size: int) -> KeyValue:
    """A client of its own, so that no thread of ours ever waits on the one that the process group uses."""
    if world_size == 1:
        return _alone()
    if not dist.is_initialized():
        raise ConfigurationError(
            "The workers have no torch.distributed process group to coordinate through. Launch them with "
            "ray.train.torch.TorchTrainer, and do not destroy the group before the last save or export."
        )
    store: Any = dist.distributed_c10d._get_default_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    host, port = (
        (store.host, store.port) if hasattr(store, "port") else (os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"])
    )
    return _safe(dist.TCPStore(host, int(port), is_master=False, timeout=timedelta(seconds=60)))


@cache
def _alone() -> KeyValue:
    return _safe(dist.HashStore())


def _safe(store: Any) -> KeyValue:
    return store if COMPARES_SAFELY else OlderStore(store)


class OlderStore:
    """A store from the four calls that are safe in every torch: `set`, `get`, `add` and `delete_key`.

    Beside each value stands a count of its writers, which can be read without waiting. `wait` is no way to look for
    a key: after a timeout, its late reply is taken for the answer to the next request.
    """

    def __init__(self, store: Any) -> None:
        self._store = store

    def _writers(self, key: str, more: int) -> int:
        return self.add(f"{key}/writers", more)

    def add(self, key: str, amount: int) -> int:
        return self._store.add(key, amount)

    def get(self, key: str) -> bytes:
        return self._store.get(key)

    def set(self, key: str, value: bytes) -> None:
        self._store.set(key, value)
        self._writers(key, 1)

    def compare_set(self, key: str, expected: Literal[""], desired: str) -> bytes:
        if self._writers(key, 1) == 1:
            self._store.set(key, desired)
        return self.get(key)  # waits, if the first writer is between its two requests

    def check(self, keys: list[str]) -> bool:
        return all(self._writers(key, 0) for key in keys)

    def delete_key(self, key: str) -> bool:
        self._store.delete_key(f"{key}/writers")
        return self._store.delete_key(key)

    def multi_get(self, keys: list[str]) -> list[bytes]:
        return [self.get(key) for key in keys]

    def multi_set(self, keys: list[str], values: list[bytes]) -> None:
        for key, value in zip(keys, values, strict=True):
            self.set(key, value)


def uncompiled(model: Any) -> Any:
    """What `torch.compile` was given. Accelerate compiles last, so that may be DDP or FSDP."""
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


def is_fsdp1(model: Any) -> bool:
    return type(uncompiled(model)).__name__ == "FullyShardedDataParallel"


def trained_names(model: Any) -> list[str]:
    """The plain names of the trainable weights, also of those that FSDP1 holds as one."""
    names: list[str] = []
    for name, weight in model.named_parameters():
        parts = [name.removesuffix("_flat_param") + part for part in getattr(weight, "_fqns", [""])]
        names += map(plain_name, parts if weight.requires_grad else ())
    return names


@contextmanager
def loading_empty_shards() -> Iterator[None]:
    """A rank with no row of an FSDP1 weight lacks its key, and torch then takes the files for those of torch 2.3."""
    from torch.distributed.checkpoint import default_planner as plans

    guessing = plans.DefaultLoadPlanner.create_local_plan

    def plan(planner: Any) -> Any:
        if planner.state_dict.keys() <= planner.metadata.state_dict_metadata.keys():
            return plans.create_default_local_load_plan(planner.state_dict, planner.metadata)
        return guessing(planner)

    with patch.object(plans.DefaultLoadPlanner, "create_local_plan", plan):
        yield


def fails_alone(model: Any) -> bool:
    """Whether FSDP1, with nothing to shard over, would lose track of weights that no backward pass reaches."""
    return is_fsdp1(model) and any(not handle.flat_param.requires_grad for handle in _fsdp1_handles(model))


def _fsdp1_handles(model: Any) -> Iterator[Any]:
    return filter(None, (vars(module).get("_handle") for module in uncompiled(model).modules() if is_fsdp1(module)))


def local_part(parameter: Any) -> torch.Tensor:
    """What this rank holds of a parameter, sharing its memory."""
    return getattr(parameter, "_local_tensor", parameter).data


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "placements")


def is_sharded_like(tensor: Any, weight: Any) -> bool:
    """Whether `empty_like(weight)` can take this tensor's place, however the weight is sharded by then."""
    return tensor.shape == weight.shape and getattr(tensor, "placements", None) == getattr(weight, "placements", None)


def shares_rows_evenly(module: Any) -> bool:
    """Whether each weight is whole, or split by rows over all ranks in their order."""
    return not any(map(is_fsdp1, module.modules())) and all(
        len(weight.placements) == 1
        and type(weight.placements[0]).__name__ == "Shard"
        and weight.placements[0].dim == 0
        and weight.device_mesh.mesh.tolist() == list(range(dist.get_world_size()))
        for weight in filter(is_sharded, module.parameters())
    )


def plain_name(name: str) -> str:
    """A weight's name without the wrappers for distribution, compilation and recomputation."""
    return re.sub(r"^(_orig_mod\.)?module\.|(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.", "", name)


def module_state(module: Any) -> dict[str, Any]:
    from torch.distributed.checkpoint.state_dict import get_model_state_dict

    return get_model_state_dict(module)


def set_module_state(module: Any, state: dict[str, Any]) -> None:
    from torch.distributed.checkpoint.state_dict import set_model_state_dict

    set_model_state_dict(module, state)


def save_sharded(tensors: dict[str, Any], folder: Path) -> None:
    """Collective. The upload is what makes the files last, so they are not synced here."""
    import torch.distributed.checkpoint as dcp

    with serialization_api.raising_the_cause(), planning_on_the_cpu():
        dcp.save(
            tensors,
            storage_writer=dcp.FileSystemWriter(folder, sync_files=False),
            planner=dcp.DefaultSavePlanner(flatten_state_dict=False),
        )


def load_sharded(folder: Path, room: dict[str, Any]) -> dict[str, Any]:
    """Collective. Every tensor that is stored, loaded into `room` where that has one of its name and shape."""
    import torch.distributed.checkpoint as dcp

    reader, tensors = dcp.FileSystemReader(folder), {}
    for name, saved in reader.read_metadata().state_dict_metadata.items():
        fits = name in room and room[name].shape == saved.size
        tensors[name] = room[name] if fits else torch.empty(saved.size, dtype=saved.properties.dtype)
    with serialization_api.raising_the_cause(), planning_on_the_cpu():
        dcp.load(tensors, storage_reader=reader, planner=dcp.DefaultLoadPlanner(flatten_state_dict=False))
    return tensors


@contextmanager
def planning_on_the_cpu() -> Iterator[None]:
    """Within it, `torch.distributed.checkpoint` takes a gloo group in place of a default group that is for GPUs only.

    Its plans go between rank 0 and each other rank, and NCCL would keep a buffer on rank 0's GPU for every one.
    """
    if not (CHECKPOINTS_ACROSS_RANKS and is_distributed()) or "cpu:" in dist.get_backend_config():
        yield
        return
    from torch.distributed.checkpoint.utils import _DistWrapper

    real = _DistWrapper.__init__

    def start(wrapper: Any, group: Any, use_dist: bool, *args: Any, **options: Any) -> None:
        group = _gloo_group() if use_dist and group is None else group
        real(wrapper, group, use_dist, *args, **options)

    with patch.object(_DistWrapper, "__init__", start):
        yield


def _gloo_group() -> Any:
    """Collective the first time. Only torch keeps the group, so it ends with the default one."""
    made = (group for group in dist.distributed_c10d._world.pg_map if group.group_desc == __name__)
    try:
        return next(made, None) or dist.new_group(backend="gloo", group_desc=__name__)
    except RuntimeError as error:
        raise ConfigurationError(
            f"The workers could not connect through gloo, over which they plan their shards: {error}. Set "
            "GLOO_SOCKET_IFNAME to the network interface that joins the nodes, such as eth0."
        ) from error


def undo_casts(loaded: dict[str, Any], saved: dict[str, Any]) -> None:
    """For one weight's optimizer state. `load_state_dict` casts every tensor to the weight's type, and garbles text."""
    for key, value in saved.items():
        now = loaded.get(key)
        if isinstance(value, str):
            loaded[key] = value
        elif isinstance(value, torch.Tensor) and isinstance(now, torch.Tensor) and now.dtype != value.dtype:
            loaded[key] = value.to(now.device)


def can_follow(loader: Any) -> bool:
    """Whether this is torch's own loader, with no workers yet, and gives its batches in order."""
    is_plain = Version(torch.__version__).release >= (2, 1) and type(loader) is DataLoader
    is_piped = is_plain and isinstance(loader.dataset, IterDataPipe)
    return is_plain and not is_piped and loader._iterator is None and getattr(loader, "in_order", True)


def follow_loader(loader: Any, begin: Callable[[], Any], begin_again: Callable[[], None]) -> None:
    """Have `begin` give the loader's iterators, unless it gives None. Persistent workers' is kept for `begin_again`."""

    def get_iterator() -> Any:
        if (iterator := begin()) is None:
            return DataLoader._get_iterator(loader)
        iterator._reset = lambda loader: begin_again()
        return iterator

    loader._get_iterator = get_iterator


def release_loader(loader: Any) -> None:
    del loader._get_iterator
    loader._iterator = None


def start_loader(loader: Any, collate: Any, start_worker: Any, *, skip: int, turn: int, seed: int | None) -> Any:
    """An iterator that passes over `skip` batches of the sampler, and gives its first batch to the worker `turn`.

    With a `seed`, the workers get that one, and none is drawn.
    """
    twin = object.__new__(DataLoader)
    vars(twin).update(vars(loader), collate_fn=collate, worker_init_fn=start_worker)

    def pass_over(iterator: Any) -> Any:
        with suppress(StopIteration):
            for _ in range(skip):
                iterator._next_index()
        return iterator

    class Placed(dataloader._MultiProcessingDataLoaderIter):
        is_placed = False

        def _try_put_index(self) -> None:
            if not self.is_placed:
                self.is_placed = True
                pass_over(self)
                for _ in range(turn):
                    next(self._worker_queue_idx_cycle)
            super()._try_put_index()

    if not loader.num_workers:
        return pass_over(DataLoader._get_iterator(twin))
    if seed is not None:
        twin.generator, Placed._base_seed = torch.Generator(), property(lambda self: seed, lambda self, drawn: None)
    return Placed(twin)


def restart_workers(iterator: Any, loader: Any) -> None:
    iterator._reset(loader)


def workers_seed(iterator: Any) -> int:
    return iterator._base_seed


def resume_loader(loader: Any, position: dict[str, Any], parts: list[Any]) -> None:
    """For torchdata's `StatefulDataLoader`, whose samplers are among `parts`."""
    loader.load_state_dict(position)
    loader.state_dict()  # starts its iterator now, which would otherwise draw from generators that are restored
    if position.get("_iterator_finished"):
        # `StatefulDistributedSampler` would skip a whole epoch's rows in the next.
        for part in (part for part in parts if getattr(part, "next_yielded", None)):
            part.next_yielded = None


def innermost(optimizer: Any) -> Any:
    """The optimizer inside the wrappers of Accelerate and DeepSpeed."""
    while getattr(optimizer, "optimizer", None) is not None:
        optimizer = optimizer.optimizer
    return optimizer


def is_autocasting() -> bool:
    return torch._C._is_any_autocast_enabled() if hasattr(torch._C, "_is_any_autocast_enabled") else False


def load_safely(file: Path) -> Any:
    """With `weights_only`, and with tensors read only when they are used, as far as this torch can."""
    is_able = "mmap" in inspect.signature(torch.load).parameters
    return torch.load(file, map_location="cpu", **({"weights_only": True, "mmap": True} if is_able else {}))


_MODULES_OWN = {*vars(torch.nn.Module()), "_compiled_call_impl"} - {"_non_persistent_buffers_set"}
_WRAPPERS = {"DistributedDataParallel", "FullyShardedDataParallel", "OptimizedModule", "DeepSpeedEngine"}


def members(module: Any) -> dict[Any, Any]:
    """A module's weights, buffers and children under `(table, name)`, and its other attributes under their names."""
    own = vars(module)
    tables = ("_parameters", "_buffers", "_modules")
    found: dict[Any, Any] = {(table, name): each for table in tables for name, each in dict.items(own[table])}
    if type(module).__name__ not in _WRAPPERS:
        return found | {name: each for name, each in own.items() if name not in _MODULES_OWN}
    flat = getattr(own.get("_handle"), "flat_param", None)
    return found if flat is None else {"flat_param": flat, **found}


def is_flat_shard(tensor: Any) -> bool:
    return hasattr(tensor, "_is_flat_param")


def own_shard(tensor: Any) -> torch.Tensor:
    """As `local_part`, also under ZeRO-3 and FSDP1, whether or not the whole is gathered just now."""
    for name in ("ds_tensor", "_local_shard"):
        if isinstance(shard := getattr(tensor, name, None), torch.Tensor):
            return shard.data
    return local_part(tensor)


def shard_kind(tensor: Any) -> str:
    """Empty for a whole tensor, and "rows" if its rows are split evenly over all ranks in their order."""
    if is_sharded(tensor):
        in_order = tensor.device_mesh.mesh.tolist() == list(range(dist.get_world_size()))
        return "rows" if in_order and getattr(tensor.placements[0], "dim", None) == 0 else "other"
    return "other" if is_flat_shard(tensor) or hasattr(tensor, "ds_tensor") else ""


def reshard(module: Any) -> None:
    """FSDP2 leaves gathered copies in the place of the root's weights after a forward pass with no backward one."""
    if _is_fsdp2(module):
        module.reshard()


def _is_fsdp2(module: Any) -> bool:
    return any(base.__name__ == "FSDPModule" for base in type(module).__mro__)


@contextmanager
def root_gathered(model: Any) -> Iterator[None]:
    """Collective. FSDP2 gathers the weights outside the wrapped layers only when the whole model is called."""
    if _is_fsdp2(model):
        model.unshard()
    try:
        yield
    finally:
        reshard(model)


class Slice(NamedTuple):
    """What this rank holds of one weight, sharing its memory."""

    holder: Any  # the parameter that says whether it is trained
    local: torch.Tensor
    start: int | None  # among the whole weight's values; None if they are no one run of those
    total: int

    @property
    def is_trained(self) -> bool:
        return self.holder.requires_grad


def slices(model: Any) -> Iterator[tuple[str, Slice]]:
    """By plain name, also for the weights that FSDP1 holds as one."""
    for prefix, module in uncompiled(model).named_modules():
        reshard(module)
        if is_fsdp1(module) and (handle := vars(module).get("_handle")):
            flat = handle.flat_param
            holders = flat._params or [flat] * len(flat._fqns)
            for name, holder, total, at in zip(flat._fqns, holders, flat._numels, flat._shard_param_infos, strict=True):
                local = own_shard(flat)[at.offset_in_shard or 0 :][: at.numel_in_shard or 0]
                own = Slice(holder, local, at.intra_param_start_idx or 0, total)
                yield plain_name(f"{prefix}.{name}".lstrip(".")), own
    for name, weight in uncompiled(model).named_parameters():
        if not (is_flat_shard(weight) or getattr(weight, "_fsdp_flattened", False)):
            yield plain_name(name), Slice(weight, local_part(weight), _first_value(weight), weight.numel())


def _first_value(weight: Any) -> int | None:
    if not is_sharded(weight):
        return 0
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    if not all(type(each) in (Replicate, Shard) and getattr(each, "dim", 0) == 0 for each in weight.placements):
        return None
    _, corner = compute_local_shape_and_global_offset(weight.shape, weight.device_mesh, weight.placements)
    return sum(corner[:1]) * math.prod(weight.shape[1:])


def drop_gathered(model: Any) -> None:
    """After an evaluation FSDP1 keeps the root's weights gathered, and would not see a write to their shards."""
    for handle in _fsdp1_handles(model):
        if hasattr(handle.flat_param, "_full_param_padded") and not handle.needs_unshard():
            handle.reshard(True)


def reseed_quietly(seed: int) -> None:
    """`initial_seed()` stays as it is, since Accelerate shuffles by it. It is the first field of the state."""
    state = torch.Generator().manual_seed(seed).get_state()
    state[:8] = torch.get_rng_state()[:8]
    torch.set_rng_state(state)


def drop_rows(iterator: Any, count: int) -> None:
    """From a stream that is read in this process."""
    for _ in range(count):
        next(iterator._dataset_fetcher.dataset_iter, None)


def is_dense(tensor: Any) -> bool:
    is_ordinary = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
    return is_ordinary and tensor.device.type in ("cpu", "cuda")


def pin(memory: torch.Tensor, device: torch.device) -> Callable[[], None] | None:
    """Page-lock it in place, and return what undoes that. `pin_memory=True` would round up to a power of two."""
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


@cache
def can_save_later() -> bool:
    """Whether `records_of` and `write_records` give what `torch.save` does, on a torch from those that tests run."""
    if not (2, 11) <= Version(torch.__version__).release < (3,):
        return False
    sample, first, later = (
        {"a": (weight := torch.arange(4.0, device="cpu")), "b": weight[1:]},
        io.BytesIO(),
        io.BytesIO(),
    )
    with suppress(Exception):
        torch.save(sample, first)
        write_records(*records_of(sample), later)
        return first.getvalue() == later.getvalue()
    return False


def records_of(value: Any) -> tuple[list[tuple[Any, ...]], dict[str, torch.Tensor]]:
    """What `torch.save` would put in its archive, without reading a tensor; and the live bytes of each storage."""
    records: list[tuple[Any, ...]] = []
    storages: dict[str, torch.Tensor] = {}

    class Pickler(pickle.Pickler):
        def __init_subclass__(cls) -> None:
            identify: Any = cls.persistent_id

            def persistent_id(self: Any, each: Any) -> Any:
                if (identity := identify(self, each)) and (name := f"data/{identity[2]}") not in storages:
                    storage = getattr(each, "_untyped_storage", each)
                    storages[name] = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
                return identity

            cls.persistent_id = persistent_id  # type: ignore[method-assign]

        def dump(self, each: Any) -> None:
            super().dump(each)
            later.enter_context(torch.serialization.skip_data())  # no sooner: an object may call torch.save itself

    archive = SimpleNamespace(
        write_record=lambda *record: records.append(record),
        write_record_metadata=lambda name, size: records.append((name, None, size)),
    )
    with ExitStack() as later:
        later.callback(storages.clear)  # the class above refers to them, and only the cycle collector frees a class
        protocol = torch.serialization.DEFAULT_PROTOCOL
        torch.serialization._save(value, archive, SimpleNamespace(Pickler=Pickler), protocol, False)
        return records, dict(storages)


def write_records(records: list[tuple[Any, ...]], storages: dict[str, torch.Tensor], to: Any) -> None:
    with torch.serialization._open_zipfile_writer(str(to) if isinstance(to, Path) else to) as archive:
        for name, data, size in records:
            archive.write_record(name, storages[name].untyped_storage() if data is None else data, size)


def plain_shard_writer(options: dict[str, Any]) -> Any:
    """The writer that these arguments of `torch.distributed.checkpoint.save` mean, if it is the usual one."""
    import torch.distributed.checkpoint as dcp

    writer, place = options.get("storage_writer"), options.get("checkpoint_id")
    if options.keys() - {"storage_writer", "checkpoint_id", "planner"} or (writer and place):
        return None
    writer = writer or (
        isinstance(place, str | os.PathLike) and "://" not in str(place) and dcp.FileSystemWriter(place)
    )
    return writer if type(writer) is dcp.FileSystemWriter else None


class LateShards:
    """Goes through a collective save in a writer's place, and keeps what that needs to do its part later."""

    def __init__(self, writer: Any, copy_out: Callable[[list[Any]], list[Any] | None]) -> None:
        self._writer, self._copy_out = copy.copy(writer), copy_out
        self._writer.sync_files = False  # the upload is what makes the files last
        self._results: list[Any] | None = None

    @contextmanager
    def standing_in(self) -> Iterator[Any]:
        """The writer for the collective save. It refers to this object only meanwhile, so no cycle keeps the copies."""
        with patch.multiple(self._writer, write_data=self._keep_data, finish=self._keep_index):
            yield self._writer

    def _keep_data(self, plan: Any, planner: Any) -> Any:
        data = {item.index: planner.resolve_data(item) for item in plan.items}
        tensors = {index: each for index, each in data.items() if not isinstance(each, io.BytesIO)}
        if (copies := self._copy_out([*tensors.values()])) is None:
            self._results = type(self._writer).write_data(self._writer, plan, planner).wait()
        else:
            self._plan, self._data = plan, data | dict(zip(tensors, copies, strict=True))
        (done := torch.futures.Future()).set_result([])
        return done

    def _keep_index(self, metadata: Any, results: Any) -> None:
        self._index = metadata

    def write(self, folder: Path) -> bytes:
        """On every rank. Returns where its pieces lie in `folder`. The index still names the writer's own."""
        meta = self._writer.storage_meta()
        self._writer.path, self._writer.storage_meta = folder, lambda: meta
        folder.mkdir(parents=True, exist_ok=True)
        if self._results is None:
            self._writer.per_thread_copy_ahead = 0  # which would start a CUDA stream, on device 0
            planner = SimpleNamespace(resolve_data=lambda item: self._data[item.index])
            self._results = self._writer.write_data(self._plan, planner).wait()
        return pickle.dumps(self._results)

    def finish(self, places: list[bytes]) -> None:
        """On rank 0, with all ranks' answers, which may have come through the store."""
        results = [*map(serialization_api.loads, places)]
        self._writer.finish(self._index, results)
