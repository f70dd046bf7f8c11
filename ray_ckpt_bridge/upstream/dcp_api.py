"""The internals of `torch.distributed.checkpoint`."""

import copy
import io
import math
import os
import pickle
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from packaging.version import Version

from ..core.errors import ConfigurationError
from . import serialization_api
from .fsdp_api import is_fsdp1
from .patching import patched, patched_in_this_thread
from .torch_api import is_distributed, unwrapped

CHECKPOINTS_ACROSS_RANKS = Version(torch.__version__) >= Version("2.4")


@contextmanager
def loading_empty_shards() -> Iterator[None]:
    """A rank with no row of an FSDP1 weight lacks its key, and torch then takes the files for those of torch 2.3."""
    from torch.distributed.checkpoint import default_planner as plans

    original = plans.DefaultLoadPlanner.create_local_plan

    def plan(planner: Any) -> Any:
        if planner.state_dict.keys() <= planner.metadata.state_dict_metadata.keys():
            return plans.create_default_local_load_plan(planner.state_dict, planner.metadata)
        return original(planner)

    with patched(plans.DefaultLoadPlanner, create_local_plan=plan):
        yield


def module_state(module: Any) -> dict[str, Any]:
    """torch's own function takes a child that is called `module` for DDP's."""
    from torch.distributed.checkpoint.state_dict import get_model_state_dict

    return get_model_state_dict(module) if _has_wrappers(module) else unwrapped(module).state_dict()


def set_module_state(module: Any, state: dict[str, Any]) -> None:
    from torch.distributed.checkpoint.state_dict import set_model_state_dict

    if _has_wrappers(module):
        set_model_state_dict(module, state)
    else:
        unwrapped(module).load_state_dict(state)


def _has_wrappers(module: Any) -> bool:
    """FSDP1, or a compiled part. Recomputation's wrapper corrects its names by itself."""
    kinds = ("FullyShardedDataParallel", "OptimizedModule", "DistributedDataParallel")
    return is_fsdp1(module) or any(type(each).__name__ in kinds for each in unwrapped(module).modules())


def save_sharded(tensors: dict[str, Any], folder: Path) -> None:
    """Collective. The upload is what makes the files last, so they are not synced here."""
    import torch.distributed.checkpoint as dcp

    with raising_the_cause(), planning_on_the_cpu():
        dcp.save(
            tensors,
            storage_writer=dcp.FileSystemWriter(folder, sync_files=False),
            planner=dcp.DefaultSavePlanner(flatten_state_dict=False),
        )


def load_sharded(folder: Path, targets: dict[str, Any], is_wanted: Callable[[str], bool]) -> dict[str, Any]:
    """Collective. Returns the wanted tensors, each loaded into the one of `targets` with its name and shape, if any."""
    import torch.distributed.checkpoint as dcp

    reader, tensors = dcp.FileSystemReader(folder), {}
    for name, saved in reader.read_metadata().state_dict_metadata.items():
        fits = name in targets and targets[name].shape == saved.size
        if is_wanted(name):
            tensors[name] = targets[name] if fits else torch.empty(saved.size, dtype=saved.properties.dtype)
    with raising_the_cause(), planning_on_the_cpu():
        dcp.load(tensors, storage_reader=reader, planner=dcp.DefaultLoadPlanner(flatten_state_dict=False))
    return tensors


@contextmanager
def planning_on_the_cpu() -> Iterator[None]:
    """Make `torch.distributed.checkpoint` use a gloo group where the default group is for GPUs only.

    Its plans travel between rank 0 and each other rank, and NCCL would keep a buffer on rank 0's GPU for each of them.
    """
    if not (CHECKPOINTS_ACROSS_RANKS and is_distributed()) or "cpu:" in dist.get_backend_config():
        yield
        return
    from torch.distributed.checkpoint.utils import _DistWrapper

    real = _DistWrapper.__init__

    def start(wrapper: Any, group: Any, use_dist: bool, *args: Any, **options: Any) -> None:
        group = gloo_group() if use_dist and group is None else group
        real(wrapper, group, use_dist, *args, **options)

    with patched(_DistWrapper, __init__=start):
        yield


def gather(value: Any) -> list[Any]:
    """Collective: every rank's value, however large, through the CPUs."""
    if not is_distributed():
        return [value]
    found: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(found, value, None if "cpu:" in dist.get_backend_config() else gloo_group())
    return found


def gloo_group() -> Any:
    """Collective the first time. Only torch refers to the group, so it is destroyed with the default group."""
    made = (group for group in dist.distributed_c10d._world.pg_map if group.group_desc == __name__)
    try:
        return next(made, None) or dist.new_group(backend="gloo", group_desc=__name__)
    except RuntimeError as error:
        raise ConfigurationError(
            f"The workers could not connect through gloo, over which they plan or divide their shards: {error}. Set "
            "GLOO_SOCKET_IFNAME to the network interface that joins the nodes, such as eth0."
        ) from error


# Reading without running stored code.


@contextmanager
def loading_weights_only() -> Iterator[None]:
    """Within it, a library's `torch.load` has `weights_only=True`, and an index of shards is read by `loads`."""
    from torch.distributed.checkpoint import FileSystemReader

    def load(real: Any, *args: Any, **options: Any) -> Any:
        return real(*args, **{**options, "weights_only": True})

    def read_metadata(real: Any, reader: Any, *args: Any, **options: Any) -> Any:
        return _read_index(Path(reader.path, ".metadata"))

    with (
        patched_in_this_thread(torch, "load", load),
        patched_in_this_thread(FileSystemReader, "read_metadata", read_metadata),
    ):
        yield


@contextmanager
def raising_the_cause() -> Iterator[None]:
    """torch wraps all ranks' errors in one that is no `Exception`, and warns of every call in a lone process."""
    from torch.distributed.checkpoint import CheckpointException

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from error


def _read_index(file: Path) -> Any:
    from torch.distributed.checkpoint import Metadata

    if not isinstance(index := serialization_api.loads(file.read_bytes()), Metadata):
        raise pickle.UnpicklingError("it is no index of shards")
    return index


def read_sharded(folder: Path, prefix: str) -> dict[str, Any]:
    """Read the items of a sharded folder whose names start with `prefix`, in this one process.

    An item that is no tensor stays unread, and is returned as an `Opaque`.
    """
    from torch.distributed.checkpoint import DefaultLoadPlanner, FileSystemReader
    from torch.distributed.checkpoint.state_dict_loader import _load_state_dict

    items = _read_index(folder / ".metadata").state_dict_metadata
    names = [name for name in items if name.startswith(prefix)]
    tensors = {
        name: torch.empty(items[name].size, dtype=items[name].properties.dtype, device="cpu")
        for name in names
        if hasattr(items[name], "chunks")
    }
    with loading_weights_only(), raising_the_cause():
        planner = DefaultLoadPlanner(flatten_state_dict=False)
        _load_state_dict(tensors, FileSystemReader(folder), planner=planner, no_dist=True)
    return {name.removeprefix(prefix): tensors.get(name, serialization_api.Opaque()) for name in names}


class Piece(NamedTuple):
    """One stored item of a `torch.distributed.checkpoint` folder."""

    name: str
    file: str
    offset: int
    length: int
    is_whole: bool  # or empty; either way, every rank may read it
    rows: range | None = None  # which of a tensor's rows, if it holds them whole
    of: int = 0


def stored_pieces(index: Path) -> list[Piece]:
    """From a `.metadata` file."""
    metadata = _read_index(index)
    shapes = {
        (name, tuple(chunk.offsets)): (chunk.sizes, tensor.size)
        for name, tensor in metadata.state_dict_metadata.items()
        for chunk in getattr(tensor, "chunks", ())
        if math.prod(chunk.sizes) and chunk.sizes != tensor.size
    }
    pieces = []
    for key, place in metadata.storage_data.items():
        piece = Piece(key.fqn, place.relative_path, place.offset, place.length, True)
        if shape := shapes.get((key.fqn, tuple(key.offset or ()))):
            rows = range(key.offset[0], key.offset[0] + shape[0][0]) if shape[0][1:] == shape[1][1:] else None
            piece = piece._replace(is_whole=False, rows=rows, of=shape[1][0])
        pieces.append(piece)
    return pieces


# Staged saves.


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


class DeferredShardWriter:
    """Takes part in a collective save instead of `writer`, and keeps copies of the data to write them later."""

    def __init__(self, writer: Any, copy_out: Callable[[list[Any]], list[Any] | None]) -> None:
        self._writer, self._copy_out = copy.copy(writer), copy_out
        self._writer.sync_files = False  # the upload is what makes the files last
        self._results: list[Any] | None = None

    @contextmanager
    def intercepting(self) -> Iterator[Any]:
        """Yields the writer for the collective save. It refers to this object only meanwhile, to leave no cycle."""
        with patched(self._writer, write_data=self._keep_data, finish=self._keep_index):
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

    def file_name(self) -> str | None:
        """Of the one file that `write` will write, if so."""
        is_one = self._results is None and self._writer.single_file_per_rank and self._writer.thread_count == 1
        return f"{self._plan.storage_data.prefix}0.distcp" if is_one else None

    def tensors(self) -> list[torch.Tensor]:
        return [each for each in self._data.values() if not isinstance(each, io.BytesIO)]

    def file_size(self) -> int:
        return sum(
            each.getbuffer().nbytes if isinstance(each, io.BytesIO) else serialization_api.size_of_tensor(each)
            for each in self._data.values()
        )

    def write(self, folder: Path) -> bytes:
        """All ranks call it. Returns the locations of this rank's pieces. The index names the original folder."""
        meta = self._writer.storage_meta()
        self._writer.path, self._writer.storage_meta = folder, lambda: meta
        folder.mkdir(parents=True, exist_ok=True)
        if self._results is None:
            self._writer.per_thread_copy_ahead = 0  # which would start a CUDA stream, on device 0
            planner = SimpleNamespace(resolve_data=lambda item: self._data[item.index])
            self._results = self._writer.write_data(self._plan, planner).wait()
        return pickle.dumps(self._results)

    def finish(self, places: list[bytes]) -> None:
        """Rank 0 calls it with the results of all ranks' `write`, which may have come through the store."""
        results = [*map(serialization_api.loads, places)]
        self._writer.finish(self._index, results)
