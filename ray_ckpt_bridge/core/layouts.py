"""The layouts of a checkpoint: which files each needs, which rank writes a file, and which ranks read it."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Literal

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
LOOP_NESTED, LOOP_ENGINES = "_state/nested", "_state/engines"  # modules that are not the loop's model; DeepSpeed's
ROW_IDS = "_state/rows"
CALLBACK_FILES = "_state/files"  # of Lightning's ModelCheckpoints
OF_ALL_RANKS = "+ranks"  # ends the layout of a reader that needs each rank's own file, as after a resize
DIGESTS = "digests"  # in a manifest's state: of the modules, optimizers and schedulers as they were saved
EXTRA_STATE = "extra_state"  # in a manifest's state: whether each rank has a file of what the framework leaves out
FINITE = "finite"  # in a manifest's state: its trained weights were checked before the commit
PICKLED_STATE = ("optimizer.pt", "optimizer.bin", "scheduler.pt")
LIGHTNING_FILE = "checkpoint.ckpt"  # a folder, if the checkpoint is sharded
LIGHTNING_DDP, LIGHTNING_FULL, LIGHTNING_SHARDED = "lightning-ddp", "lightning-fsdp-full", "lightning-fsdp-sharded"


@dataclass(frozen=True)
class Layout:
    framework: Literal["trainer", "lightning", "loop"] = "trainer"
    files: tuple[str, ...] = ()  # needed for a resume, besides the random state; "{rank}" stands for every rank
    zero_stage: int | None = None  # DeepSpeed's, which decides the shards that are needed too
    index: str | None = None  # a pattern for the files that say which bytes of the shards each rank reads


def _distcp(folder: str) -> tuple[str, ...]:
    """The files that `torch.distributed.checkpoint` writes."""
    return f"{folder}/.metadata", f"{folder}/__{{rank}}_0.distcp"


_CKPT_ZERO = (f"{LIGHTNING_FILE}/latest", f"{LIGHTNING_FILE}/checkpoint/mp_rank_00_model_states.pt")
LAYOUTS = {
    "ddp": Layout(files=("optimizer.pt", "scheduler.pt")),
    "fsdp-full": Layout(files=("pytorch_model_fsdp.bin", "optimizer.bin", "scheduler.pt")),
    "fsdp-sharded": Layout(
        files=("scheduler.pt", *_distcp(FSDP_WEIGHTS), *_distcp(FSDP_OPTIMIZER)), index=r"[^/]+/\.metadata"
    ),
    "zero1": Layout(files=("latest",), zero_stage=1),
    "zero2": Layout(files=("latest",), zero_stage=2),
    "zero3": Layout(files=("latest",), zero_stage=3),
    LIGHTNING_DDP: Layout("lightning", (LIGHTNING_FILE,)),
    LIGHTNING_FULL: Layout("lightning", (LIGHTNING_FILE,)),
    LIGHTNING_SHARDED: Layout(
        "lightning", (f"{LIGHTNING_FILE}/meta.pt", *_distcp(LIGHTNING_FILE)), index=r"checkpoint\.ckpt/\.metadata"
    ),
    "lightning-zero0": Layout("lightning", _CKPT_ZERO, zero_stage=0),
    "lightning-zero1": Layout("lightning", _CKPT_ZERO, zero_stage=1),
    "lightning-zero2": Layout("lightning", _CKPT_ZERO, zero_stage=2),
    "lightning-zero3": Layout("lightning", (f"{LIGHTNING_FILE}/latest",), zero_stage=3),
    LOOP: Layout("loop", index=r"_state/.+/\.metadata"),  # its manifest names its folders
}
FSDP = tuple(name for name in LAYOUTS if name.startswith("fsdp"))
ZERO = tuple(name for name in LAYOUTS if name.startswith("zero"))
LIGHTNING = tuple(name for name in LAYOUTS if name.startswith("lightning"))
LIGHTNING_ZERO = tuple(name for name in LAYOUTS if name.startswith("lightning-zero"))  # by stage

_WEIGHTS = re.compile(
    r"(model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    r"|([^/]+/)?adapter_model\.(safetensors|bin)"
)
_WEIGHT_SHARD = re.compile(r"(model|pytorch_model)-\d+-of-(\d{1,6})\.(safetensors|bin)")
_TRAINING_STATE = re.compile(
    r"(optimizer|scheduler|scaler)\.(pt|bin)|rng_state(_\d+)?\.pth|latest|zero_to_(fp32|torch)\.py"
    r"|pytorch_model_fsdp[^/]*\.bin|(optimizer_\d+|pytorch_model_fsdp_\d+|global_step\d+|_state|checkpoint\.ckpt)/.+"
)
_ZERO_FOLDER = r"(?:global_step\d+|(?:checkpoint\.ckpt|_state/engines/[^/]+)/checkpoint)"
_ZERO_SHARD = rf"{_ZERO_FOLDER}/(?:\w+_)?zero_pp_rank_(\d+)_mp_rank_00_(optim|model)_states\.pt"
_LOOP_OWN = r"_state/(?:\w+/[^/]+/|objects_)?rank_(\d+)\.pt"
_OWNED = re.compile(rf"rng_state_(\d+)\.pth|(?:_state/\w+/)?[^/]+/__(\d+)_\d+\.distcp|{_LOOP_OWN}|{_ZERO_SHARD}")
_RANDOM_STATE = re.compile(r"rng_state(_\d+)?\.pth")
_NO_TENSORS = re.compile(r".*\.(json|jsonl|txt|md|jinja|py|ya?ml|csv|log|png|model|tiktoken|vocab|spm|codes)")
_TENSORS = re.compile(r".*\.(pt|pth|bin|safetensors|ckpt|distcp|npz)")
_MODEL_PARALLEL = re.compile(r"global_step\d+/.*(mp_rank_(?!00)|layer_\d|expert).*")


def _layout(name: str) -> Layout:
    """An export, or a layout that this release does not know, is read whole by every rank."""
    return LAYOUTS.get(name.removesuffix(OF_ALL_RANKS), Layout())


def is_replicated(layout: str) -> bool:
    """Whether every rank holds the whole model, and loads it from plain weights."""
    return layout == "ddp"


def is_read_in_shards(layout: str) -> bool:
    """Whether a Trainer's rank reads only a part of the files."""
    return layout in (*ZERO, "fsdp-sharded")


def zero_stage(layout: str) -> int | None:
    return _layout(layout).zero_stage


def gathers_copies(layout: str) -> bool:
    """Whether the framework copies tensors to host memory by itself, before it writes them."""
    return "fsdp" in layout or bool(zero_stage(layout))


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
    """The one rank that writes this file, or None if any rank may write it."""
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


def missing_files(paths: Collection[str], layout: str, world_size: int, *, weights_only: bool = False) -> list[str]:
    """What a Trainer's checkpoint lacks. The unknown layout needs only trainer_state.json."""
    paths = set(paths)
    missing = [] if STATE in paths else [STATE]
    if layout == UNKNOWN:
        return missing
    if weights_only:
        return missing + missing_weights(paths)

    if LAYOUTS[layout].zero_stage in (1, 2) and not any(path.endswith("/mp_rank_00_model_states.pt") for path in paths):
        missing.append("mp_rank_00_model_states.pt")
    if is_replicated(layout) or any(map(is_weights, paths)):
        missing += missing_weights(paths)
    random_state = "rng_state_{rank}.pth" if world_size > 1 else "rng_state.pth"
    return missing + _missing(paths, LAYOUTS[layout], world_size, random_state)


def _missing(paths: Collection[str], layout: Layout, world_size: int, *also: str) -> list[str]:
    """Which of the layout's ZeRO shards, of the files in `also` and of the layout's files are not in `paths`."""
    ranks = range(world_size)
    shards = {(int(m[1]), m[2]) for path in paths if (m := re.fullmatch(_ZERO_SHARD, path))}
    kinds = ("optim", "model") if layout.zero_stage == 3 else ("optim",) if layout.zero_stage else ()
    missing = [f"ZeRO {kind} states of rank {rank}" for kind in kinds for rank in ranks if (rank, kind) not in shards]
    needed = dict.fromkeys(file.replace("{rank}", str(rank)) for file in (*also, *layout.files) for rank in ranks)
    return missing + [path for path in needed if path not in paths]


def require_whole(draft: Manifest, paths: Collection[str], *, own_way: Collection[str] = ()) -> Manifest:
    """The draft, with the layout that these files have, or an error if they are not enough.

    `own_way` names what a subclass of the Trainer saves itself, perhaps under other file names: "weights", "optimizer"
    or "random". A checkpoint with no weights, or with only some ranks' files, is always refused.
    """
    if draft.layout == UNKNOWN or any(map(_MODEL_PARALLEL.fullmatch, paths)):
        ddp = missing_files(paths, "ddp", draft.world_size, weights_only=not draft.resumable)
        missing = [path for path in ddp if path == STATE or _RANDOM_STATE.fullmatch(path)]
        missing += [] if has_weights(paths) or any(map(_may_hold_state, paths)) else [ANY_WEIGHTS]
        stored = replace(draft, layout=UNKNOWN)
    else:
        missing = missing_files(paths, draft.layout, draft.world_size, weights_only=not draft.resumable)
        stored = replace(draft, layout=UNKNOWN) if missing else draft

    unknown_files = [path for path in paths if _may_hold_state(path)]
    are_tensors = any(map(_TENSORS.fullmatch, unknown_files))
    has_shards = any(owner(path) is not None and not _RANDOM_STATE.fullmatch(path) for path in paths)

    def may_be_absent(path: str) -> bool:
        if path == ANY_WEIGHTS:
            return are_tensors or (bool(unknown_files) and "weights" in own_way)
        if _RANDOM_STATE.fullmatch(path):
            return "random" in own_way and not any(map(_RANDOM_STATE.fullmatch, paths))
        if path == STATE or is_weights(path):
            return False
        has_any_weights = bool(unknown_files) or has_weights(paths)
        return (path == "optimizer.pt" and are_tensors) or (
            "optimizer" in own_way and has_any_weights and not has_shards
        )

    _refuse(draft, [path for path in missing if not may_be_absent(path)])
    has_optimizer = bool(unknown_files) or has_shards or not {"optimizer.pt", "optimizer.bin"}.isdisjoint(paths)
    return replace(stored, resumable=draft.resumable and (has_optimizer or draft.layout == UNKNOWN))


def require_usual(draft: Manifest, paths: Collection[str]) -> Manifest:
    """As `require_whole`, but every file must have its usual name."""
    _refuse(draft, missing_files(paths, draft.layout, draft.world_size, weights_only=not draft.resumable))
    return draft


def require_extra_state(draft: Manifest, paths: Collection[str]) -> list[str]:
    """The Trainer's own files. It is an error if any rank's file of extra state is missing."""
    ours = [loop_rank_file(rank) for rank in range(len(draft.state["ranks"])) if draft.state.get(EXTRA_STATE)]
    _refuse(draft, [path for path in ours if path not in paths])
    return sorted({*paths}.difference(ours))


def loop_rank_file(rank: int | str) -> str:
    return f"_state/{loop_own_file(rank)}"


def objects_file(rank: int | str) -> str:
    """Of a loop or of Lightning. The Trainer's is its `loop_rank_file`."""
    return f"_state/objects_{loop_own_file(rank)}"


def _own_files(draft: Manifest) -> list[str]:
    return [loop_rank_file("{rank}"), *([objects_file("{rank}")] if draft.state.get(EXTRA_STATE) else [])]


def loop_own_file(rank: int | str) -> str:
    return f"rank_{rank}.pt"


def require_loop(draft: Manifest, paths: Collection[str]) -> Manifest:
    """The draft, if each rank's files are there for every module and optimizer that it names."""
    files = _own_files(draft)
    for folder, stage in draft.state.get("engines", {}).items():
        inner = {LIGHTNING_FILE + path.removeprefix(folder) for path in paths if path.startswith(f"{folder}/")}
        lacking = _missing(inner, LAYOUTS[LIGHTNING_ZERO[stage]], draft.world_size)
        _refuse(draft, [path.replace(LIGHTNING_FILE, folder) for path in lacking])
    for folder, is_shared in draft.state["folders"].items():
        files += _distcp(folder) if is_shared else [f"{folder}/{loop_own_file('{rank}')}"]
    _refuse(draft, _missing(paths, LAYOUTS[LOOP], draft.world_size, *files))
    return draft


def require_lightning(draft: Manifest, paths: Collection[str]) -> Manifest:
    """The draft, if Lightning's file or every rank's shards are there, and each rank's own state."""
    layout = LAYOUTS.get(draft.layout, LAYOUTS[LIGHTNING_DDP])
    _refuse(draft, _missing(paths, layout, draft.world_size, *_own_files(draft)))
    return draft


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


def _may_hold_state(path: str) -> bool:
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
    if layout.endswith(OF_ALL_RANKS) or (_layout(layout).framework == "trainer" and layout not in ZERO):
        return list(paths)
    own, first = re.compile(f"{_LOOP_OWN}|{_ZERO_SHARD}"), (loop_rank_file(0), objects_file(0))
    return [path for path in paths if not own.fullmatch(path) or owner(path) in ranks or path in first]


def has_shard_indexes(layout: str) -> bool:
    return _layout(layout).index is not None


def shard_indexes(paths: Iterable[str], layout: str) -> list[str]:
    """The files that say which bytes of the others each rank reads."""
    index = _layout(layout).index
    return [path for path in paths if index and re.fullmatch(index, path)]


def for_inference(paths: Collection[str]) -> list[str]:
    """Everything but the state that only training needs."""
    return [path for path in paths if not is_training_state(path)]


def weight_shards(paths: Collection[str]) -> list[str]:
    """The files from which plain weights must be merged; empty if the checkpoint has plain weights."""
    if any(map(is_weights, paths)):
        return []
    shards = rf"latest|(global_step\d+|{FSDP_WEIGHTS}|{LOOP_MODULES}|{LOOP_ENGINES}|checkpoint\.ckpt)/.+"
    return [path for path in paths if re.fullmatch(shards, path)]


def merged_files(paths: Collection[str], configs: Collection[str]) -> dict[str, str]:
    """The plain weights that `weight_shards` make, each with the folder of its shards. ZeRO's is ""."""
    if models := sorted(
        {tuple(path.split("/")[:3]) for path in paths if path.startswith((f"{LOOP_MODULES}/", f"{LOOP_ENGINES}/"))}
    ):
        return {f"{folder[2] if models[1:] else 'model'}.safetensors": "/".join(folder) for folder in models}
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
    """ZeRO-1 and ZeRO-2 write the same files. An unknown layout of the Trainer's may be any of its layouts."""
    both = {layout.replace("zero1", "zero2") for layout in (saved.layout, now.layout)}
    if len(both) > 1 and not (UNKNOWN in both and all(_layout(layout).framework == "trainer" for layout in both)):
        raise ResumeError(
            f"{uri} was saved as {saved.layout}, and this job runs as {now.layout}, which cannot read its optimizer "
            "state. Go back to that setting, or start a new run from restore(uri, weights_only=True)."
        )


def new_reader(rank: int, before: int, now: int) -> int:
    """The one of `now` ranks that reads the ZeRO shard of one of the ranks `before`."""
    return rank * now // before


def for_conversion(paths: Iterable[str], ranks: Collection[int], before: int, now: int) -> list[str]:
    """Without the ZeRO shards that other ranks read. All read what the first rank saved of the model."""

    def is_read(path: str) -> bool:
        shard = re.fullmatch(_ZERO_SHARD, path)
        return not shard or shard.groups() == ("0", "model") or new_reader(int(shard[1]), before, now) in ranks

    return [*filter(is_read, paths)]


def must_be_converted(saved: Manifest, world_size: int) -> bool:
    """Whether the shards must be converted before `world_size` ranks can read them."""
    is_sharded = _layout(saved.layout).zero_stage or any(saved.state.get("engines", {}).values())
    return bool(is_sharded) and saved.world_size != world_size
