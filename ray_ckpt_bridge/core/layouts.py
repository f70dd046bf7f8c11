"""What each way of training writes: who owns a file, who reads it, and when a set of files is whole."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

STATE = "trainer_state.json"
ANY_WEIGHTS = "the model's weights"
FSDP_WEIGHTS = "pytorch_model_fsdp_0"
ZERO = ("zero1", "zero2", "zero3")

_WEIGHTS = re.compile(
    r"(model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    r"|([^/]+/)?adapter_model\.(safetensors|bin)"
)
_WEIGHT_SHARD = re.compile(r"(model|pytorch_model)-\d+-of-(\d{1,6})\.(safetensors|bin)")
_TRAINING_STATE = re.compile(
    r"(optimizer|scheduler|scaler)\.(pt|bin)|rng_state(_\d+)?\.pth|latest|zero_to_fp32\.py"
    r"|pytorch_model_fsdp[^/]*\.bin|(optimizer_\d+|pytorch_model_fsdp_\d+|global_step\d+)/.+"
)
_ZERO_SHARD = r"global_step\d+/(?:\w+_)?zero_pp_rank_(\d+)_mp_rank_00_(optim|model)_states\.pt"
_OWNED = re.compile(rf"rng_state_(\d+)\.pth|[^/]+/__(\d+)_\d+\.distcp|{_ZERO_SHARD}")


@dataclass(frozen=True)
class Verdict:
    layout: str
    resumable: bool
    missing: list[str]


def is_weights(path: str) -> bool:
    """Whether `from_pretrained` reads weights from this file."""
    return bool(_WEIGHTS.fullmatch(path))


def is_training_state(path: str) -> bool:
    return bool(_TRAINING_STATE.fullmatch(path))


def is_loaded(path: str) -> bool:
    """Whether a stray file of this name could be loaded in place of a checkpoint's own."""
    return is_weights(path) or is_training_state(path) or path == "adapter_config.json"


def owner(path: str) -> int | None:
    """The one rank that writes this file, or None for a file that any writer may have."""
    match = _OWNED.fullmatch(path)
    return int(match[1] or match[2] or match[3]) if match else None


def detect(paths: Collection[str]) -> str:
    """Name a layout from its files alone. ZeRO-1 and ZeRO-2 look the same."""
    zero = {match[2] for path in paths if (match := re.fullmatch(_ZERO_SHARD, path))}
    if zero:
        return "zero3" if "model" in zero else "zero2"
    if any(path.startswith(f"{FSDP_WEIGHTS}/") for path in paths):
        return "fsdp-sharded"
    if "pytorch_model_fsdp.bin" in paths:
        return "fsdp-full"
    return "ddp"


def judge(paths: Collection[str], layout: str, world_size: int, *, weights_only: bool = False) -> Verdict:
    """Say what a checkpoint lacks. A layout that is not known here needs only the Trainer's state."""
    paths = set(paths)
    missing = [] if STATE in paths else [STATE]
    if layout == "unknown":
        return Verdict(layout, not weights_only, missing)
    if weights_only:
        return Verdict(layout, False, missing + missing_weights(paths))

    ranks = range(world_size)
    needed = [f"rng_state_{rank}.pth" for rank in ranks] if world_size > 1 else ["rng_state.pth"]
    if layout in ZERO:
        needed.append("latest")
        shards = {(int(m[1]), m[2]) for path in paths if (m := re.fullmatch(_ZERO_SHARD, path))}
        for kind in ("optim", "model") if layout == "zero3" else ("optim",):
            missing += [f"ZeRO {kind} states of rank {rank}" for rank in ranks if (rank, kind) not in shards]
        if layout != "zero3" and not any(path.endswith("/mp_rank_00_model_states.pt") for path in paths):
            missing.append("mp_rank_00_model_states.pt")
    elif layout == "fsdp-sharded":
        needed.append("scheduler.pt")
        for folder in (FSDP_WEIGHTS, "optimizer_0"):
            needed += [f"{folder}/.metadata", *(f"{folder}/__{rank}_0.distcp" for rank in ranks)]
    elif layout == "fsdp-full":
        needed += ["pytorch_model_fsdp.bin", "optimizer.bin", "scheduler.pt"]
    else:
        needed += ["optimizer.pt", "scheduler.pt"]
    if layout == "ddp" or any(map(is_weights, paths)):
        missing += missing_weights(paths)
    return Verdict(layout, True, missing + [path for path in needed if path not in paths])


def missing_weights(paths: Collection[str]) -> list[str]:
    if not any(is_weights(path) and not path.endswith(".json") for path in paths):
        return [ANY_WEIGHTS]
    needed = []
    for stem, count, suffix in sorted({m.groups() for path in paths if (m := _WEIGHT_SHARD.fullmatch(path))}):
        needed.append(f"{stem}.{suffix}.index.json")
        needed += [f"{stem}-{number:05d}-of-{count}.{suffix}" for number in range(1, int(count) + 1)]
    return [path for path in needed if path not in paths]


def for_ranks(paths: Iterable[str], layout: str, ranks: Collection[int]) -> list[str]:
    """What these ranks read on a resume. A ZeRO rank opens only its own shards."""
    return [path for path in paths if layout not in ZERO or not re.fullmatch(_ZERO_SHARD, path) or owner(path) in ranks]


def for_inference(paths: Collection[str]) -> list[str]:
    """Everything but the state that only training needs."""
    return [path for path in paths if not is_training_state(path)]


def weight_shards(paths: Collection[str]) -> list[str]:
    """The files from which plain weights must be merged; empty if the checkpoint has plain weights."""
    if any(map(is_weights, paths)):
        return []
    return [path for path in paths if re.fullmatch(rf"latest|(global_step\d+|{FSDP_WEIGHTS})/.+", path)]
