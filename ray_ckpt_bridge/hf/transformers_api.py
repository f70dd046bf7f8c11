"""What differs between releases of Transformers, and its internals. The Trainer's overrides are in `trainer.py`."""

import copy
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import torch
import transformers
from packaging.version import Version

from ..core.mesh import Mesh
from ..state.models import is_adapted
from ..upstream import accelerate_api, deepspeed_api
from ..upstream.patching import patched

_VERSION = Version(transformers.__version__).release
# These releases write to `tmp-checkpoint-N` and rename it, unless `checkpoint-N` already holds a file.
RENAMES_SAVES = (4, 36) <= _VERSION < (4, 39)
# Before `get_batch_samples`, an accumulation ran on across the end of an epoch, and a resume lost count of it.
ACCUMULATES_ACROSS_EPOCHS = _VERSION >= (4, 29) and not hasattr(transformers.Trainer, "get_batch_samples")
# Accelerate's loaders read a batch ahead, so the sampler has made its last draw by an epoch's last step.
READS_AHEAD = _VERSION >= (4, 31)
# Accelerate took fp16's scaler over in 4.30, and until 4.49 nothing saved it.
FORGETS_THE_SCALER = _VERSION >= (4, 30) and not hasattr(transformers.Trainer, "_save_scaler")
# From here on the Trainer skips trained batches only through `skip_first_batches`.
SKIPS_IN_ONE_PLACE = hasattr(transformers.Trainer, "get_batch_samples")
# Earlier, a resume that found no batch left in its epoch stopped training for good.
SURVIVES_AN_EMPTY_EPOCH = _VERSION >= (4, 57)
# The loop takes the length of each epoch, and the place in it, as arguments of a method.
RUNS_EPOCHS_APART = all(hasattr(transformers.Trainer, name) for name in ("_run_epoch", "_init_training_state"))
# An evaluation, the choice of the best model and a save are three methods that other code can call.
EVALUATES_APART = hasattr(transformers.Trainer, "_determine_best_metric")

STAGING_IS_TESTED = (4, 57) <= _VERSION < (6,)

_CHANGED_BY_A_SAVE = ("total_flos", "best_model_checkpoint", "stateful_callbacks")  # in the TrainerState
# The integrations that upload checkpoints in `on_save`, each with the attribute that says whether it does.
_LOGS_CHECKPOINTS = {
    "WandbCallback": ("_log_model", "checkpoint"),
    "MLflowCallback": ("_log_artifacts", True),
    "ClearMLCallback": ("_log_model", True),
    "DVCLiveCallback": ("_log_model", "all"),
}
_SAVING = {
    "save_model": "weights",
    "_save": "weights",
    "_save_optimizer_and_scheduler": "optimizer",
    "_save_rng_state": "random",
}


def eval_strategy(args: Any) -> str:
    return _text(getattr(args, "eval_strategy", None) or args.evaluation_strategy)


def save_strategy(args: Any) -> str:
    return _text(args.save_strategy)


def _text(choice: Any) -> str:
    return str(getattr(choice, "value", choice))


def interval(args: Any, state: Any, name: str) -> int:
    """`eval_steps` or `save_steps`, with a ratio turned into steps."""
    return int(getattr(state, name, None) or getattr(args, name) or 1)


def _distributed_type() -> str:
    return _text(accelerate_api.shared_state().get("distributed_type", ""))


def deepspeed_config(args: Any) -> dict[str, Any]:
    return getattr(getattr(args, "hf_deepspeed_config", None), "config", {})


def expected_layout(args: Any) -> str:
    """The layout that the Trainer's settings call for."""
    kind = _distributed_type()
    if kind == "DEEPSPEED" or args.deepspeed:
        stage = (config := deepspeed_config(args)).get("zero_optimization", {}).get("stage")
        return f"zero{stage}" if stage in (1, 2, 3) and not deepspeed_api.regroups(config) else "unknown"
    if kind == "FSDP":
        state_dict = str(getattr(accelerate_api.shared_state().get("fsdp_plugin"), "state_dict_type", ""))
        return "fsdp-full" if "FULL" in state_dict else "fsdp-sharded" if "SHARDED" in state_dict else "unknown"
    return "unknown" if kind in ("XLA", "TPU", "MEGATRON_LM") else "ddp"


def mesh(args: Any) -> Mesh | None:
    """How FSDP will divide the weights. None for FSDP1's hybrid sharding, in which each node holds them all."""
    plugin, config = (accelerate_api.shared_state().get(name) for name in ("fsdp_plugin", "parallelism_config"))
    strategy = f"{getattr(plugin, 'sharding_strategy', '')} {getattr(plugin, 'reshard_after_forward', '')}".upper()
    if not plugin or "HYBRID" in strategy or "NO_SHARD" in strategy:
        return None
    if not config:
        return Mesh(args.world_size)
    is_known = getattr(plugin, "fsdp_version", 1) == 2 and getattr(config, "sp_size", 1) == 1
    return Mesh(config.dp_shard_size * config.cp_size, config.tp_size) if is_known else None


def batch_settings(args: Any) -> dict[str, Any]:
    """What decides the global batch, besides the plain arguments and the number of workers."""
    return {
        "split_batches": bool(getattr(getattr(args, "accelerator_config", args), "split_batches", False)),
        "ranks_per_replica": getattr(getattr(args, "parallelism_config", None), "non_data_parallel_size", 1),
    }


def trains_together(args: Any, world_size: int) -> bool:
    """Whether gradients are averaged over all of Ray's workers."""
    return world_size == 1 or (args.world_size == world_size and _distributed_type() != "NO")


def overrides(kind: type, method: str) -> bool:
    """Whether a subclass of the user's, or of another library, replaces one of the Trainer's methods."""
    homes = {base.__module__.partition(".")[0] for base in kind.__mro__ if method in vars(base)}
    return bool(homes - {"transformers", "ray_ckpt_bridge"})


def saved_its_own_way(kind: type) -> set[str]:
    return {part for method, part in _SAVING.items() if overrides(kind, method)}


def saving_methods(trainer: Any, model: Any) -> list[tuple[Any, str]]:
    """The methods that run between a save's first write and its end."""
    around = ("_maybe_log_save_evaluate", "_save_checkpoint", "_save_scaler", *_SAVING)
    return [*((trainer, method) for method in around), (model, "save_pretrained")]


@contextmanager
def saving_unseen(trainer: Any, output: Path) -> Iterator[None]:
    """Within it, `_save_checkpoint` writes below `output`, pushes nothing, and leaves the Trainer as it was."""
    state = trainer.state
    changed = {name: copy.deepcopy(each) for name, each in vars(state).items() if name in _CHANGED_BY_A_SAVE}
    with (
        patched(trainer.args, output_dir=str(output), push_to_hub=False),
        patched(trainer, current_flos=trainer.current_flos),
        patched(state, **changed),
        patched(transformers.utils.logging, _tqdm_active=False),
    ):
        yield


def logs_no_checkpoints(callback: Any) -> bool:
    name, value = _LOGS_CHECKPOINTS.get(type(callback).__name__, ("", None))
    is_stock = bool(name) and type(callback).__module__.startswith("transformers.") and hasattr(callback, name)
    return is_stock and getattr(callback, name) != value


def disown_the_mlflow_run(callback: Any) -> None:
    """Or the callback ends whatever run is active when it is collected, such as the next Trainer's."""
    callback._auto_end_run = False


def converts_on_save(model: Any) -> bool:
    """Whether `save_pretrained` renames, splits or transposes this model's weights, which a resume does not undo."""
    if not isinstance(model, transformers.PreTrainedModel) or is_adapted(model):
        return False
    if _VERSION < (5,):
        return bool(getattr(model, "_checkpoint_conversion_mapping", None))
    from transformers.conversion_mapping import get_model_conversion_mapping

    used = getattr(model, "_weight_conversions", None)
    return bool(get_model_conversion_mapping(model, add_legacy=False) if used is None else used)


def unsaved_scaler(holder: Any) -> Any:
    """The fp16 scaler, if one is in use and the Trainer does not save it. `holder` is the Trainer or its optimizer."""
    return getattr(getattr(holder, "accelerator", holder), "scaler", None) if FORGETS_THE_SCALER else None


@contextmanager
def loading_zero_by(load: Callable[..., None]) -> Iterator[None]:
    """`load` gets the Trainer's own function for a DeepSpeed checkpoint, and that function's arguments."""
    module: Any = sys.modules["transformers.trainer"]
    original = getattr(module, "deepspeed_load_checkpoint", None)
    with patched(module, deepspeed_load_checkpoint=partial(load, original)) if original else nullcontext():
        yield


def load_zero(trainer: Any, folder: str) -> None:
    """As the Trainer's own resume does."""
    load = sys.modules["transformers.trainer"].deepspeed_load_checkpoint
    load(trainer.model_wrapped, folder, load_module_strict=False)


def random_state_name(args: Any) -> str:
    return f"rng_state_{args.process_index}.pth" if args.world_size > 1 else "rng_state.pth"


def saved_random_state(folder: Path, rank: int) -> Path | None:
    """A rank's file, however many ranks saved."""
    names = [f"rng_state_{rank}.pth", *(["rng_state.pth"] if rank == 0 else [])]
    return next((folder / name for name in names if (folder / name).is_file()), None)


def read_random_state(file: Path) -> dict[str, Any]:
    with _allowing_arrays():
        return torch.load(file)


def add_to_random_state(file: Path, entries: dict[str, Any]) -> None:
    """The Trainer ignores the keys that it does not know."""
    torch.save({**read_random_state(file), **entries}, file)


def reading_random_state() -> AbstractContextManager[Any]:
    """Wraps the Trainer's own reading of the file. Since 4.47 the Trainer allows arrays by itself."""
    return nullcontext() if _VERSION >= (4, 47) else _allowing_arrays()


def _allowing_arrays() -> AbstractContextManager[Any]:
    """Let torch 2.6 and later read the NumPy array in a random-state file, and nothing else besides."""
    if not hasattr(torch.serialization, "safe_globals"):
        return nullcontext()
    array = numpy.zeros(1, numpy.uint32)
    return torch.serialization.safe_globals([array.__reduce__()[0], numpy.ndarray, numpy.dtype, type(array.dtype)])


@contextmanager
def writing_in_place(folder: Path, rank: int) -> Iterator[None]:
    """Keep the Trainer from writing a save under a temporary name, by a marker file, and from warning of that file."""
    marker = folder / f".ray-ckpt-writing-{rank}"
    if RENAMES_SAVES:
        marker.touch()

    def is_kept(record: logging.LogRecord) -> bool:
        return "already exists and is non-empty" not in str(record.msg)

    trainer_log = logging.getLogger("transformers.trainer")
    trainer_log.addFilter(is_kept)
    try:
        yield
    finally:
        trainer_log.removeFilter(is_kept)
        marker.unlink(missing_ok=True)


def load_converted(model: Any, folder: str) -> None:
    """Load weights that were converted on save through `from_pretrained`, the only reader that converts back."""
    dtypes = {weight.dtype for weight in model.parameters() if weight.is_floating_point()}
    loaded, report = type(model).from_pretrained(
        folder,
        config=copy.deepcopy(model.config),
        output_loading_info=True,
        **{"dtype" if _VERSION >= (4, 56) else "torch_dtype": dtypes.pop() if len(dtypes) == 1 else torch.float32},
    )
    missing = set(report["missing_keys"])  # `from_pretrained` fills these at random
    model.load_state_dict(
        {key: value for key, value in loaded.state_dict().items() if key not in missing}, strict=False
    )


def update_deepspeed_batch(trainer: Any, batch: int) -> None:
    """DeepSpeed's configuration was filled in when the arguments were made."""
    if plugin := getattr(trainer.accelerator.state, "deepspeed_plugin", None):
        settings = plugin.hf_ds_config
        settings.config["gradient_accumulation_steps"] = trainer.args.gradient_accumulation_steps
        if "train_batch_size" in settings.config:
            settings.config["train_batch_size"] = batch
            settings.mismatches = [each for each in settings.mismatches if "ds train_batch_size" not in each]


def persistent_evaluations(trainer: Any) -> list[str | None]:
    """The arguments of `get_eval_dataloader` for the loaders that the Trainer keeps for their persistent workers."""
    named = trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else {}
    kept = getattr(trainer, "_eval_dataloaders", {}) if trainer.eval_dataset is not None else {}
    return [name if named else None for name in kept if name in (named or ["eval"])]


def keep_from_drawing_seeds(trainer: Any, evaluations: list[str | None]) -> None:
    """For `persistent_evaluations` that began before the save: starting their workers again must draw nothing."""
    for name in evaluations:
        accelerate_api.inner_loader(trainer.get_eval_dataloader(name)).generator = torch.Generator()


@contextmanager
def skipping_by(skip: Callable[[Any, int], Any]) -> Iterator[None]:
    """Ask `skip` for the rest of a resumed epoch. If it returns None, the Trainer skips as usual."""
    module: Any = sys.modules["transformers.trainer"]
    original: Any = getattr(module, "skip_first_batches", None)

    def skip_first_batches(loader: Any, num_batches: int = 0) -> Any:
        rest = skip(loader, num_batches)
        return original(loader, num_batches) if rest is None else rest

    with patched(module, skip_first_batches=skip_first_batches) if original and SKIPS_IN_ONE_PLACE else nullcontext():
        yield
