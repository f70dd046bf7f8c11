"""Where on a Trainer that state is looked for, and what is left alone."""

import re
from collections.abc import Mapping
from typing import Any

from transformers import Trainer

from ...core import layouts
from ...state import classes, models
from ...state.tracking.graph import Context, Walk
from ...state.tracking.records import Nodes
from .. import transformers_api

MODEL, TRAINER, OPTIMIZER, SCHEDULER = "model", "trainer", "optimizer", "scheduler"
# These describe the process: which weights TRL has sent to vLLM.
_OF_THE_PROCESS = re.compile(r"_last_loaded_step|vllm_generation")
_OURS = {"_session", "_overridden", "_default_callback", "_named_state", "_trackers", "training_step"}


def holds_the_adapter(trainer: Any) -> bool:
    """Whether the weights are looked at too. An adapter's files hold only some of them, and some in another form."""
    is_replicated = layouts.is_replicated(transformers_api.expected_layout(trainer.args))
    return is_replicated and models.is_adapted(trainer.model)


def callbacks(trainer: Any) -> dict[str, Any]:
    """By names that stay the same when callbacks of other classes come or go. Bars and integrations are not here."""
    kinds = ((type(each), each) for each in trainer.callback_handler.callbacks)
    return classes.by_name(
        each
        for kind, each in kinds
        if not (
            classes.is_framework(kind)
            or "ray_ckpt_bridge" in classes.packages_of(kind)
            or kind.__name__.endswith("ProgressCallback")
        )
    )


def walk(trainer: Any, named: Mapping[str, Any], context: Context) -> Nodes:
    model, own = models.unwrapped(trainer.model), vars(trainer)
    trainers_own = (classes.assigned_by(Trainer) | _OURS) - {"compute_loss_func"}
    internals = [own[name] for name in trainers_own if name in own and own[name] is not model]
    internals = [each for each in internals if not isinstance(each, int | float | str | tuple)]
    internals += [trainer, getattr(own.get("accelerator"), "scaler", None)]
    found = Walk(context, internals, _OF_THE_PROCESS, classes.packages_of(type(trainer)))

    scheduler = getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)
    found.reserve_optimizer(OPTIMIZER, trainer.optimizer)
    found.reserve(SCHEDULER, scheduler, trainer.lr_scheduler)
    found.add_model((MODEL,), trainer.model, weights=holds_the_adapter(trainer), modes=False)
    for name, value in named.items():
        found.add_named((f"state[{name!r}]",), value)
    found.add_members((TRAINER,), trainer, trainers_own, roots={"compute_loss_func"})
    for name, callback in callbacks(trainer).items():
        found.add((name,), callback)
    found.add_optimizer((OPTIMIZER,), trainer.optimizer)
    found.add_scheduler((SCHEDULER,), scheduler)
    return found.finish()
