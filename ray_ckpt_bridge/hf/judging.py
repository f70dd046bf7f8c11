"""Whether what the ranks wrote for a step is a whole checkpoint."""

import re
from collections.abc import Collection

from ..core import layouts
from ..core.errors import IncompleteCheckpointError
from ..core.manifest import Manifest
from ..core.units import some

_TENSORS = re.compile(r".*\.(pt|pth|bin|safetensors|ckpt|distcp|npz)")
_MODEL_PARALLEL = re.compile(r"global_step\d+/.*(mp_rank_(?!00)|layer_\d|expert).*")


def judge(draft: Manifest, paths: Collection[str], *, custom: bool) -> layouts.Verdict:
    """`custom` says that the Trainer is known to save in a way of its own. Raises if files are missing."""
    weights_only = not draft.resumable
    verdict = layouts.judge(paths, draft.layout, draft.world_size, weights_only=weights_only)
    # Tensors under names that we do not know may stand in for the weights or the optimizer, never for a rank's files.
    replaced = any(map(_is_unknown_tensors, paths)) and {layouts.ANY_WEIGHTS, "optimizer.pt"}.issuperset(
        verdict.missing
    )
    if any(map(_MODEL_PARALLEL.fullmatch, paths)) or (verdict.missing and (custom or replaced)):
        verdict = layouts.judge(paths, "unknown", draft.world_size, weights_only=weights_only)
    if verdict.missing:
        raise IncompleteCheckpointError(
            f"Step {draft.step} was not committed: no rank has {some(verdict.missing)}, which a {draft.layout} "
            "checkpoint needs. Check that nothing removes files from output_dir during a save; an older job's "
            "checkpoint-N folders there can make save_total_limit delete the newest."
        )
    return verdict


def _is_unknown_tensors(path: str) -> bool:
    return bool(_TENSORS.fullmatch(path)) and path != "training_args.bin" and not layouts.is_loaded(path)
