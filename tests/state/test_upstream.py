"""Fails when a library renames or changes an internal that `upstream/` relies on.

`datasets`, torch's stores and its stored formats have files of their own. Whole jobs test the behaviour of the rest.
"""

import importlib.util
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from accelerate.data_loader import prepare_data_loader
from torch.distributed._composable import contract
from torch.utils.data import DataLoader

from harness.cluster import ROOT
from ray_ckpt_bridge import upstream
from ray_ckpt_bridge.upstream import accelerate_api, torch_api
from ray_ckpt_bridge.upstream.patching import patched, patched_in_this_thread

# Our file, the library's files or folders, and the names. Many are read with a default, so a rename would be silent.
NAMES = [
    ("accelerate_api", "accelerate/state.py", "_shared_state"),
    ("accelerate_api", "accelerate/data_loader.py", "DataLoaderDispatcher submesh_tp slice_fn _drop_last"),
    ("dataloader_api", "torch/utils/data/dataloader.py", "in_order _dataset_fetcher _worker_queue_idx_cycle"),
    ("dataloader_api", "torchdata/stateful_dataloader", "_iterator_finished next_yielded"),
    ("dcp_api", "torch/distributed/checkpoint", "_DistWrapper per_thread_copy_ahead create_default_local_load_plan"),
    ("deepspeed_api", "deepspeed/runtime/zero", "ds_tensor ds_numel ds_id ds_process_group"),
    ("deepspeed_api", "deepspeed/checkpoint/constants.py", "frozen_param_fragments frozen_param_shapes param_shapes"),
    ("deepspeed_api", "deepspeed/runtime/engine.py", "_get_all_ckpt_names _get_all_zero_checkpoints dp_world_size"),
    ("deepspeed_api", "deepspeed/runtime/engine.py", "_param_dict"),
    ("deepspeed_api", "deepspeed/runtime/zero", "ds_zero_partition_groups dynamic_loss_scale"),
    ("fsdp_api", "torch/distributed/fsdp", "_handle _is_flat_param _fsdp_flattened _local_shard _full_param_padded"),
    ("fsdp_api", "torch/distributed/fsdp", "_fqns _numels _shard_param_infos intra_param_start_idx FSDPModule"),
    ("fsdp_api", "torch/distributed/tensor", "_local_tensor compute_local_shape_and_global_offset"),
    ("ray_data_api", "ray/data/iterator.py", "_IterableFromIterator iterator_gen batch_iterable local_shuffle_seed"),
    ("ray_data_api", "ray/data/_internal/iterator", "_coord_actor _base_dataset _active_epoch StreamSplitDataIterator"),
    ("ray_data_api", "ray/data/_internal/block_batching", "_resolve_block_refs _blocks_to_batches yield_batch_context"),
    ("ray_data_api", "ray/data/_internal/logical", "seed_config _with_new_input_dependencies AbstractMap ReadFiles"),
    ("ray_data_api", "ray/data", "_create_batch_iterator DataIteratorImpl _execution_idx row_ids"),
    ("torch_api", "torch/_dynamo/eval_frame.py", "OptimizedModule _orig_mod"),
    ("torch_api", "torch/_C/__init__.pyi", "_storage_Use_Count"),
    ("torch_api", "torch/nn", "prepare_for_forward prepare_for_backward _compiled_call_impl"),
    ("torch_api", "torch/distributed", "_fsdp_wrapped_module _checkpoint_wrapped_module"),
]


@pytest.mark.parametrize(("ours", "theirs", "names"), NAMES)
def test_the_private_names_are_still_in_the_librarys_source(ours, theirs, names):
    package, _, inner = theirs.partition("/")
    path = Path(importlib.util.find_spec(package).origin).parent / inner
    source = "".join(file.read_text() for file in ([path] if path.is_file() else path.rglob("*.py")))
    our_source = Path(upstream.__file__).with_name(f"{ours}.py").read_text()
    for name in names.split():
        assert name in our_source
        assert re.search(rf"{name}\b", source), name


def test_accelerates_sharded_loader_shows_its_sampler_and_takes_another():
    loader = prepare_data_loader(plain := DataLoader(range(8), 2), num_processes=2, process_index=1)
    assert type(accelerate_api.inner_loader(loader)) is DataLoader
    assert accelerate_api.row_sampler(loader, 2) is plain.sampler
    assert accelerate_api.rank_and_size(loader) == (1, 2)
    accelerate_api.use_batch_sampler(loader, [[7, 5]])
    assert [batch.tolist() for batch in accelerate_api.inner_loader(loader)] == [[7, 5]]


def test_torch_can_be_reseeded_without_changing_its_initial_seed():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        torch_api.reseed_keeping_initial_seed(2)
        assert torch.initial_seed() == 1
        assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(2))


def test_a_new_module_has_no_members_but_its_own():
    module = torch.nn.Sequential(torch.nn.ReLU())
    assert [*torch_api.module_members(module)] == [("_modules", "0"), "_non_persistent_buffers_set"]
    contract()(lambda module: None)(module)  # as fully_shard does
    assert [*torch_api.module_members(module)] == [("_modules", "0"), "_non_persistent_buffers_set"]


def test_a_thread_pool_still_takes_work_in_our_exit_hook():
    program = """
from concurrent.futures import ThreadPoolExecutor
from ray_ckpt_bridge.upstream.python_api import before_threads_stop
before_threads_stop(lambda: print(ThreadPoolExecutor().submit(abs, -1).result()))
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True).stdout == "1\n"


class Base:
    inherited = "base"

    @staticmethod
    def static():
        return "base"

    @property
    def computed(self):
        return self.own

    @computed.setter
    def computed(self, value):
        self.own = value


@pytest.mark.parametrize("name", ["own", "inherited", "static", "computed"])
def test_a_patch_leaves_an_object_as_it_was_also_after_an_error(name):
    (owner := Base()).own = "own"
    with pytest.raises(KeyError), patched(owner, **{name: "patched"}):
        assert getattr(owner, name) == "patched"
        raise KeyError
    assert vars(owner) == {"own": "own"}


def test_a_patch_leaves_a_static_method_static():
    with patched(Base, static=None):
        pass
    assert Base().static() == "base"


def test_a_patch_of_a_missing_attribute_is_an_error_and_undoes_the_others():
    with pytest.raises(AttributeError, match="renamed"), patched(Base, inherited="patched", renamed=None):
        pass
    assert Base.inherited == "base"


def test_other_threads_do_not_see_a_patch_for_this_thread():
    owner, seen = Base(), []
    with patched_in_this_thread(owner, "static", lambda original: f"patched {original()}"):
        (other := threading.Thread(target=lambda: seen.append(owner.static()))).start()
        other.join()
        seen.append(owner.static())
    assert seen == ["base", "patched base"]
