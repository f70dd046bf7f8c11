"""Where on a Trainer that state is looked for, and what is left alone."""

import dis
import inspect
import re
from collections import Counter
from collections.abc import Mapping
from functools import cache
from typing import Any

from transformers import Trainer

from ...core import layouts
from ...state import classes, models, optimizer_loading
from ...state.tracking.changes import Nodes
from ...state.tracking.graph import Context, Kind, Node, Walk
from ...upstream import fsdp_api
from .. import transformers_api

MODEL, TRAINER, NAMED = "model", "trainer", "state"
# These describe the process: what DeepSpeed has hooked, and which weights TRL has sent to vLLM.
_OF_THE_PROCESS = re.compile(
    r"ds_\w+|applied_pre_backward\w*|(pre|post)_bwd_fn|_external_params|_original_parameters"
    r"|_last_loaded_step|vllm_generation"
)


def holds_the_adapter(trainer: Any) -> bool:
    """Whether the weights are looked at too. An adapter's files hold only some of them, and some in another form."""
    is_replicated = layouts.is_replicated(transformers_api.expected_layout(trainer.args))
    return is_replicated and models.is_adapted(trainer.model)


def callbacks(trainer: Any) -> dict[str, Any]:
    """By names that stay the same when callbacks of other classes come or go. Bars and integrations are not here."""
    found, count = {}, Counter[str]()
    for callback in trainer.callback_handler.callbacks:
        name = type(callback).__name__
        is_ours = "ray_ckpt_bridge" in classes.packages_of(type(callback))
        if not (classes.is_framework(type(callback)) or is_ours or name.endswith("ProgressCallback")):
            count[name] += 1
            found[name if count[name] == 1 else f"{name}#{count[name]}"] = callback
    return found


def walk(trainer: Any, named: Mapping[str, Any], context: Context) -> Nodes:
    model, own = models.unwrapped(trainer.model), vars(trainer)
    internals = [own[name] for name in _trainers_own() if name in own and own[name] is not model]
    internals = [each for each in internals if not isinstance(each, int | float | str | tuple)]
    internals += [*optimizer_loading.layers(trainer.optimizer), getattr(own.get("accelerator"), "scaler", None)]
    internals += [trainer, getattr(trainer.lr_scheduler, "scheduler", None)]
    found = Walk(context, internals, _OF_THE_PROCESS, classes.packages_of(type(trainer)))

    found.add_model((MODEL,), model, weights=holds_the_adapter(trainer), flattened=fsdp_api.is_fsdp1(trainer.model))
    for name, value in named.items():
        found.add_named((f"{NAMED}[{name!r}]",), value)
    names = [name for name in own if name not in _trainers_own() and not _OF_THE_PROCESS.fullmatch(name)]
    found.nodes[(TRAINER,)] = Node(Kind.OBJECT, trainer, tuple(names))
    for name in names:
        found.add((TRAINER, name), own[name], is_root=name == "compute_loss_func")
    for name, callback in callbacks(trainer).items():
        found.add((name,), callback)
    return found.finish()


@cache
def _trainers_own() -> frozenset[str]:
    """The attributes that this release of the Trainer assigns, but for the user's loss; and ours."""
    methods = [inspect.unwrap(each) for each in vars(Trainer).values() if inspect.isfunction(each)]
    steps = (step for method in methods for step in dis.get_instructions(method))
    assigned = {step.argval for step in steps if step.opname == "STORE_ATTR"}
    return frozenset(assigned | {"_session", "_overridden", "_default_callback", "_named_state"}) - {
        "compute_loss_func"
    }
