"""How far a run has come. The Trainer counts steps, which stand for other rows once the batch or the data changes."""

import math
from typing import Any

from ...core.batching import Batching, Split
from ...core.errors import ResumeError
from ...core.log import logger
from ...core.manifest import Manifest

BATCHING = "batching"  # in a manifest's state, once the run has had another number of workers or another batch
_OR_BY_STEPS = "To go on regardless, with some rows skipped or repeated, set max_steps."


def has_ended(saved: Manifest, args: Any, state: Any) -> bool:
    """Whether the run had finished, and is asked for no more than it was then."""
    if args.max_steps <= 0 and _counts_epochs(saved):
        return saved.finished and args.num_train_epochs <= saved.arguments["num_train_epochs"]
    if args.max_steps > 0 and saved.arguments.get("max_steps", 0) > 0:  # the last step moves with the batch
        return saved.finished and args.max_steps <= saved.arguments["max_steps"]
    return saved.finished and state.max_steps <= saved.max_steps


def _counts_epochs(job: Manifest) -> bool:
    return job.arguments.get("max_steps", 1) <= 0


def split_of(arguments: dict[str, Any], world_size: int) -> Split:
    replicas = 1 if arguments["split_batches"] else max(1, world_size // arguments["ranks_per_replica"])
    return Split(arguments["per_device_train_batch_size"], arguments["gradient_accumulation_steps"], replicas)


def batching_of(saved: Manifest, now: Manifest) -> Batching | None:
    """None if the checkpoint does not say."""
    if BATCHING in saved.state:
        return Batching.from_json(saved.state[BATCHING])
    if "per_device_train_batch_size" not in saved.arguments:
        return None
    return Batching.of(split_of(now.arguments | saved.arguments, saved.world_size))


def global_batches(saved: Manifest, now: Manifest) -> tuple[int, int] | None:
    """Rows in a step, then and by this job's own arguments."""
    before = batching_of(saved, now)
    return (before.now.batch, split_of(now.arguments, now.world_size).batch) if before else None


def refuse_another_batch(saved: Manifest, now: Manifest, uri: str) -> None:
    """Where the Trainer finds its epoch by dividing the step by the steps that an epoch has now."""
    before, after = global_batches(saved, now) or (0, 0)
    if _counts_epochs(now) and before != after:
        remedy = _keeping(now.arguments["gradient_accumulation_steps"] * before / after)
        raise ResumeError(
            f"{uri} was trained with a global batch of {before} rows, and this job's is {after}. The run is counted "
            f"in epochs, and with this loader or this Transformers it would lose its place in them. {remedy} "
            f"{_OR_BY_STEPS}"
        )


def refuse_other_data(saved: Manifest, now: Manifest, uri: str) -> None:
    if not _counts_epochs(now) or not (batches := global_batches(saved, now)):
        return
    rows = [job.arguments.get("dataset_rows") for job in (saved, now)]
    if rows[0] and rows[1] and math.ceil(rows[0] / batches[0]) != math.ceil(rows[1] / batches[0]):
        raise ResumeError(
            f"{uri} was trained on a dataset of {rows[0]} rows, and this job's has {rows[1]}. The run is counted in "
            "epochs, and the Trainer would lose its place in them. Bring back that dataset, or start a new run from "
            f"restore(uri, weights_only=True). {_OR_BY_STEPS}"
        )


def check_epoch(args: Any, state: Any, loader: Any) -> None:
    """On rank 0, for a checkpoint with no record of its arguments: its epoch must be where its step now falls."""
    if args.max_steps > 0 or not state.epoch or not hasattr(loader, "__len__"):
        return
    accumulation, epochs = args.gradient_accumulation_steps, args.num_train_epochs
    expected = state.epoch * state.max_steps / epochs
    # Releases of the Trainer differ in how they round an epoch's last step.
    slack = 1 + math.ceil(state.epoch) * bool(len(loader) % accumulation) + state.epoch / epochs * bool(epochs % 1)
    if abs(state.global_step - expected) < slack:
        return
    problem = (
        f"The checkpoint has step {state.global_step} at epoch {state.epoch:.2f}, which this job would reach at step "
        f"{expected:.0f}: the global batch or the dataset has changed."
    )
    if state.global_step > expected:
        remedy = _keeping(accumulation * expected / state.global_step)
        raise ResumeError(f"{problem} Rows would go untrained. {remedy} {_OR_BY_STEPS}")
    logger.warning(f"{problem} Rows are trained on again.")


def _keeping(accumulation: float) -> str:
    if accumulation >= 1 and math.isclose(accumulation, round(accumulation)):
        return f"Set gradient_accumulation_steps={round(accumulation)} to keep the batch."
    return "No gradient_accumulation_steps keeps it: go back to the earlier batch size and number of workers."
