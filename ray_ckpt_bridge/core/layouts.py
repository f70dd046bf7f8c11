"""What each way of training writes: who owns a file, who reads it, and when a set of files is whole."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from .errors import IncompleteCheckpointError, ResumeError
from .manifest import Manifest
from .units import some

STATE = "trainer_state.json"
ARGUMENTS = "training_args.bin"
ANY_WEIGHTS = "the model's weights"
FSDP_WEIGHTS = "pytorch_model_fsdp_0"
FSDP_OPTIMIZER = "optimizer_0"
UNKNOWN, EXPORT, LOOP = "unknown", "export", "loop"
LOOP_STATE, LOOP_MODULES, LOOP_OPTIMIZERS = "_state", "_state/modules", "_state/optimizers"
ROW_IDS = "_state/rows"
EXTRA_STATE = "extra_state"  # in a Trainer's manifest: whether each rank has a file of what the Trainer leaves out
FINITE = "finite"  # in a manifest's state: its trained weights were checked before the commit
PICKLED_STATE = ("optimizer.pt", "optimizer.bin", "scheduler.pt")
FSDP = ("fsdp-full", "fsdp-sharded")
ZERO = ("zero1", "zero2", "zero3")
LIGHTNING_FILE = "checkpoint.ckpt"  # a folder, where there are shards
LIGHTNING_DDP, LIGHTNING_FULL, LIGHTNING_SHARDED = "lightning-ddp", "lightning-fsdp-full", "lightning-fsdp-sharded"
LIGHTNING_ZERO = tuple(f"lightning-zero{stage}" for stage in range(4))
LIGHTNING = (LIGHTNING_DDP, LIGHTNING_FULL, LIGHTNING_SHARDED, *LIGHTNING_ZERO)

_WEIGHTS = re.compile(
    r"(model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    r"|([^/]+/)?adapter_model\.(safetensors|bin)"
)
_WEIGHT_SHARD = re.compile(r"(model|pytorch_model)-\d+-of-(\d{1,6})\.(safetensors|bin)")
_TRAINING_STATE = re.compile(
    r"(optimizer|scheduler|scaler)\.(pt|bin)|rng_state(_\d+)?\.pth|latest|zero_to_(fp32|torch)\.py"
    r"|pytorch_model_fsdp[^/]*\.bin|(optimizer_\d+|pytorch_model_fsdp_\d+|global_step\d+|_state|checkpoint\.ckpt)/.+"
)
_ZERO_FOLDER = r"(?:global_step\d+|checkpoint\.ckpt/checkpoint)"
_ZERO_SHARD = rf"{_ZERO_FOLDER}/(?:\w+_)?zero_pp_rank_(\d+)_mp_rank_00_(optim|model)_states\.pt"
_LOOP_OWN = r"_state/(?:\w+/[^/]+/)?rank_(\d+)\.pt"
_OWNED = re.compile(rf"rng_state_(\d+)\.pth|(?:_state/\w+/)?[^/]+/__(\d+)_\d+\.distcp|{_LOOP_OWN}|{_ZERO_SHARD}")
_INDEX = {"fsdp-sharded": r"[^/]+/\.metadata", LOOP: r"_state/.+/\.metadata"}
_RANDOM_STATE = re.compile(r"rng_state(_\d+)?\.pth")
_NO_TENSORS = re.compile(r".*\.(json|jsonl|txt|md|jinja|py|ya?ml|csv|log|png|model|tiktoken|vocab|spm|codes)")
_TENSORS = re.compile(r".*\.(pt|pth|bin|safetensors|ckpt|distcp|npz)")
_MODEL_PARALLEL = re.compile(r"global_step\d+/.*(mp_rank_(?!00)|layer_\d|expert).*")


@dataclass(frozen=True)
class Verdict:
    layout: str
    resumable: bool
    missing: list[str]


def is_replicated(layout: str) -> bool:
    """Whether every rank holds the whole model, and loads it from plain weights."""
    return layout == "ddp"


def is_read_in_shards(layout: str) -> bool:
    """Whether a Trainer's rank reads only a part of the files."""
    return layout in (*ZERO, "fsdp-sharded")


def lacks_configs(layout: str) -> bool:
    """Whether the Trainer writes none of the model's configuration files."""
    return layout == "fsdp-sharded"


def is_weights(path: str) -> bool:
    """Whether `from_pretrained` reads weights from this file."""
    return bool(_WEIGHTS.fullmatch(path))


def is_training_state(path: str) -> bool:
    return bool(_TRAINING_STATE.fullmatch(path))


def is_loaded(path: str) -> bool:
    """Whether a stray file of this name could be loaded in place of a checkpoint's own."""
    return is_weights(path) or is_training_state(path) or path in ("adapter_config.json", LIGHTNING_FILE)


def owner(path: str) -> int | None:
    """The one rank that writes this file, or None for a file that any writer may have."""
    match = _OWNED.fullmatch(path)
    return int(match[1] or match[2] or match[3] or match[4]) if match else None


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
    if layout == UNKNOWN:
        return Verdict(layout, not weights_only, missing)
    if weights_only:
        return Verdict(layout, False, missing + missing_weights(paths))

    ranks = range(world_size)
    needed = [f"rng_state_{rank}.pth" for rank in ranks] if world_size > 1 else ["rng_state.pth"]
    if layout in ZERO:
        needed.append("latest")
        missing += _missing_zero_shards(paths, ZERO.index(layout) + 1, ranks)
        if layout != "zero3" and not any(path.endswith("/mp_rank_00_model_states.pt") for path in paths):
            missing.append("mp_rank_00_model_states.pt")
    elif layout == "fsdp-sharded":
        needed.append("scheduler.pt")
        for folder in (FSDP_WEIGHTS, FSDP_OPTIMIZER):
            needed += [f"{folder}/.metadata", *(f"{folder}/__{rank}_0.distcp" for rank in ranks)]
    elif layout == "fsdp-full":
        needed += ["pytorch_model_fsdp.bin", "optimizer.bin", "scheduler.pt"]
    else:
        needed += ["optimizer.pt", "scheduler.pt"]
    if layout == "ddp" or any(map(is_weights, paths)):
        missing += missing_weights(paths)
    return Verdict(layout, True, missing + [path for path in needed if path not in paths])


def require_whole(draft: Manifest, paths: Collection[str], *, own_way: Collection[str] = ()) -> Manifest:
    """The draft, with the layout that these files have, or an error if they are not enough.

    `own_way` names what a subclass of the Trainer saves itself: "weights", "optimizer" or "random". It may give those
    files other names. Nothing excuses a checkpoint with no weights, or with some ranks' files and not the others'.
    """
    if draft.layout == UNKNOWN or any(map(_MODEL_PARALLEL.fullmatch, paths)):
        ddp = judge(paths, "ddp", draft.world_size, weights_only=not draft.resumable).missing
        missing = [path for path in ddp if path == STATE or _RANDOM_STATE.fullmatch(path)]
        missing += [] if has_weights(paths) or any(map(_is_stand_in, paths)) else [ANY_WEIGHTS]
        stored = replace(draft, layout=UNKNOWN)
    else:
        missing = judge(paths, draft.layout, draft.world_size, weights_only=not draft.resumable).missing
        stored = replace(draft, layout=UNKNOWN) if missing else draft

    stand_ins = [path for path in paths if _is_stand_in(path)]
    are_tensors = any(map(_TENSORS.fullmatch, stand_ins))
    has_shards = any(owner(path) is not None and not _RANDOM_STATE.fullmatch(path) for path in paths)

    def is_excused(path: str) -> bool:
        if path == ANY_WEIGHTS:
            return are_tensors or (bool(stand_ins) and "weights" in own_way)
        if _RANDOM_STATE.fullmatch(path):
            return "random" in own_way and not any(map(_RANDOM_STATE.fullmatch, paths))
        if path == STATE or is_weights(path):
            return False
        has_any_weights = bool(stand_ins) or has_weights(paths)
        return (path == "optimizer.pt" and are_tensors) or (
            "optimizer" in own_way and has_any_weights and not has_shards
        )

    _refuse(draft, [path for path in missing if not is_excused(path)])
    has_optimizer = bool(stand_ins) or has_shards or not {"optimizer.pt", "optimizer.bin"}.isdisjoint(paths)
    return replace(stored, resumable=draft.resumable and (has_optimizer or draft.layout == UNKNOWN))


def require_usual(draft: Manifest, paths: Collection[str]) -> Manifest:
    """As `require_whole`, with no file standing in for another."""
    _refuse(draft, judge(paths, draft.layout, draft.world_size, weights_only=not draft.resumable).missing)
    return draft


def require_extra_state(draft: Manifest, paths: Collection[str]) -> list[str]:
    """The Trainer's own files, if each rank's file of the other state is there too."""
    ours = [loop_rank_file(rank) for rank in range(len(draft.state["ranks"])) if draft.state.get(EXTRA_STATE)]
    _refuse(draft, [path for path in ours if path not in paths])
    return sorted({*paths}.difference(ours))


def loop_rank_file(rank: int) -> str:
    return f"_state/{loop_own_file(rank)}"


def loop_own_file(rank: int) -> str:
    return f"rank_{rank}.pt"


def require_loop(draft: Manifest, paths: Collection[str]) -> Manifest:
    """The draft, if each rank's files are there for every module and optimizer that it names."""
    ranks = range(draft.world_size)
    needed = [loop_rank_file(rank) for rank in ranks]
    for folder, is_shared in draft.state["folders"].items():
        shards = [".metadata", *(f"__{rank}_0.distcp" for rank in ranks)]
        needed += [f"{folder}/{name}" for name in (shards if is_shared else map(loop_own_file, ranks))]
    _refuse(draft, [path for path in needed if path not in paths])
    return draft


def require_lightning(draft: Manifest, paths: Collection[str]) -> Manifest:
    """The draft, if Lightning's file or every rank's shards are there, and each rank's own state."""
    ranks, layout = range(draft.world_size), draft.layout
    inside: list[str] = []
    missing: list[str] = []
    if layout == LIGHTNING_SHARDED:
        inside = ["meta.pt", ".metadata", *(f"__{rank}_0.distcp" for rank in ranks)]
    elif layout in LIGHTNING_ZERO:
        stage = LIGHTNING_ZERO.index(layout)
        inside = ["latest"] if stage == 3 else ["latest", "checkpoint/mp_rank_00_model_states.pt"]
        missing = _missing_zero_shards(paths, stage, ranks)
    needed = [f"{LIGHTNING_FILE}/{path}" for path in inside] or [LIGHTNING_FILE]
    _refuse(draft, missing + [path for path in (*needed, *map(loop_rank_file, ranks)) if path not in paths])
    return draft


def _missing_zero_shards(paths: Collection[str], stage: int, ranks: range) -> list[str]:
    shards = {(int(m[1]), m[2]) for path in paths if (m := re.fullmatch(_ZERO_SHARD, path))}
    kinds = {0: (), 3: ("optim", "model")}.get(stage, ("optim",))
    return [f"ZeRO {kind} states of rank {rank}" for kind in kinds for rank in ranks if (rank, kind) not in shards]


def is_lightnings(path: str) -> bool:
    """Whether `Trainer.save_checkpoint` writes this file."""
    return path.partition("/")[0] == LIGHTNING_FILE


def replicas_must_match(layout: str) -> bool:
    """Whether files of one name on two disks must be equal. The Trainer's own differ in a healthy run."""
    return layout == LOOP


def _refuse(draft: Manifest, lacking: list[str]) -> None:
    if lacking:
        raise IncompleteCheckpointError(
            f"Step {draft.step} was not committed: no rank has {some(lacking)}, which a {draft.layout} "
            "checkpoint needs. Check that nothing removes files from output_dir during a save; an older job's "
            "checkpoint-N folders there can make save_total_limit delete the newest."
        )


def _is_stand_in(path: str) -> bool:
    """Whether a file whose name is not known here could hold weights or optimizer state."""
    return not (is_loaded(path) or path == ARGUMENTS or _NO_TENSORS.fullmatch(path))


def missing_weights(paths: Collection[str]) -> list[str]:
    if not any(is_weights(path) and not path.endswith(".json") for path in paths):
        return [ANY_WEIGHTS]
    needed = []
    for stem, count, suffix in sorted({m.groups() for path in paths if (m := _WEIGHT_SHARD.fullmatch(path))}):
        needed.append(f"{stem}.{suffix}.index.json")
        needed += [f"{stem}-{number:05d}-of-{count}.{suffix}" for number in range(1, int(count) + 1)]
    return [path for path in needed if path not in paths]


def for_ranks(paths: Iterable[str], layout: str, ranks: Collection[int]) -> list[str]:
    """What these ranks read on a resume. A ZeRO rank opens only its own shards; a loop's new rank reads rank 0's."""
    if layout not in (LOOP, *ZERO, *LIGHTNING):
        return list(paths)
    own = re.compile(f"{_LOOP_OWN}|{_ZERO_SHARD}")
    return [path for path in paths if not own.fullmatch(path) or owner(path) in ranks or path == loop_rank_file(0)]


def shard_indexes(paths: Iterable[str], layout: str) -> list[str]:
    """The files that say which bytes of the others each rank reads."""
    return [path for path in paths if _INDEX.get(layout) and re.fullmatch(_INDEX[layout], path)]


def for_inference(paths: Collection[str]) -> list[str]:
    """Everything but the state that only training needs."""
    return [path for path in paths if not is_training_state(path)]


def weight_shards(paths: Collection[str]) -> list[str]:
    """The files from which plain weights must be merged; empty if the checkpoint has plain weights."""
    if any(map(is_weights, paths)):
        return []
    shards = rf"latest|(global_step\d+|{FSDP_WEIGHTS}|{LOOP_MODULES}|checkpoint\.ckpt)/.+"
    return [path for path in paths if re.fullmatch(shards, path)]


def merged_files(paths: Collection[str], configs: Collection[str]) -> dict[str, str]:
    """The plain weights that `weight_shards` make, each with the folder of its shards. ZeRO's is the top one."""
    modules = sorted({path.split("/")[2] for path in paths if path.startswith(f"{LOOP_MODULES}/")})
    if modules:
        return {f"{name if modules[1:] else 'model'}.safetensors": f"{LOOP_MODULES}/{name}" for name in modules}
    if any(path.startswith(f"{LIGHTNING_FILE}/") for path in paths):
        return {"model.safetensors": LIGHTNING_FILE}
    name = "adapter_model" if "adapter_config.json" in {*configs, *paths} else "model"
    return {f"{name}.safetensors": FSDP_WEIGHTS if f"{FSDP_WEIGHTS}/.metadata" in paths else ""}


def has_weights(paths: Collection[str]) -> bool:
    return not missing_weights(paths) or bool(weight_shards(paths))


def placeholders(unread: Iterable[str]) -> list[str]:
    """DeepSpeed wants every rank's optimizer file to exist, and opens only its own."""
    return [path for path in unread if path.endswith("optim_states.pt")]


def refuse_another_layout(saved: Manifest, now: Manifest, uri: str) -> None:
    if _family(saved.layout, now.layout) != _family(now.layout, saved.layout):
        raise ResumeError(
            f"{uri} was saved as {saved.layout}, and this job runs as {now.layout}, which cannot read its optimizer "
            "state. Go back to that setting, or start a new run from restore(uri, weights_only=True)."
        )


def must_be_converted(saved: Manifest, world_size: int) -> bool:
    """Whether that many ranks cannot read the shards as they are."""
    return saved.layout in ZERO and saved.world_size != world_size


def _family(layout: str, other: str) -> str:
    is_trainers = {layout, other}.isdisjoint((LOOP, *LIGHTNING))
    return "any" if UNKNOWN in (layout, other) and is_trainers else layout.replace("zero1", "zero2")
