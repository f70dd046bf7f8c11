"""What a loop names in `state`, sorted by how each object is saved."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from ..core import layouts, names
from ..core.errors import ConfigurationError
from ..state import objects, shared_objects
from ..upstream import accelerate_api, deepspeed_api, torch_api


class Named:
    """Modules, optimizers, engines and loaders count at any depth. Each dict is by the expression for its objects."""

    def __init__(self, state: Any) -> None:
        self._accelerators = {
            name: each for name, each in _checked(state).items() if accelerate_api.is_accelerator(each)
        }
        self.classes = {name: type(state[name]).__name__ for name in sorted(state)}
        self.state = {
            name: accelerate_api.prepared_by(each) if name in self._accelerators else each
            for name, each in sorted(state.items())
        }
        self._prepared = self._count_prepared()
        found = objects.within(self.state)
        engines = {keys: each for keys, each in found.items() if deepspeed_api.is_engine(each)}
        owned = {id(part) for engine in engines.values() for part in deepspeed_api.parts_of(engine)}
        self.owned = {objects.expression(keys): each for keys, each in found.items() if _is_among(each, owned)}
        found = {keys: each for keys, each in found.items() if keys not in engines and not _is_among(each, owned)}
        self._found = found
        self.check()

        modules = {keys: each for keys, each in found.items() if isinstance(each, torch.nn.Module)}
        optimizers = {keys: each for keys, each in found.items() if isinstance(each, torch.optim.Optimizer)}
        shared = {keys: each for keys, each in optimizers.items() if shared_objects.has_torchs_state(_unprepared(each))}
        for keys in (*modules, *shared):
            shared_objects.check(objects.expression(keys))
        has_a_model = any(len(keys) == 1 or keys[0] in self._accelerators for keys in (*modules, *engines))

        def folder(kind: str, keys: objects.Keys) -> str:
            is_nested = (
                kind == layouts.LOOP_MODULES and has_a_model and len(keys) > 1 and keys[0] not in self._accelerators
            )
            return f"{layouts.LOOP_NESTED if is_nested else kind}/{_file_name(keys)}"

        kinds = ((layouts.LOOP_MODULES, modules), (layouts.LOOP_OPTIMIZERS, shared), (layouts.LOOP_ENGINES, engines))
        self.folders = {objects.expression(keys): folder(kind, keys) for kind, each in kinds for keys in each}
        self.modules, self.engines, self.optimizers, self.shared_optimizers = map(
            _by_expression, (modules, engines, optimizers, shared)
        )
        self.loaders = _by_expression({keys: each for keys, each in found.items() if objects.is_loader(each)})
        steering = {
            keys: each for keys, each in found.items() if objects.has_state_dict(each) and hasattr(each, "optimizer")
        }
        self.schedulers = _by_expression(
            {keys: each for keys, each in steering.items() if keys not in {*modules, *optimizers}}
        )
        self.scalers = {
            f"{name}.scaler": each.scaler
            for name, each in self.optimizers.items()
            if getattr(each, "scaler", None) and each is not _unprepared(each)
        }

    def _count_prepared(self) -> list[Any]:
        lists = (each for own in self._accelerators.values() for each in accelerate_api.prepared_by(own).values())
        return [len(each) for each in lists if isinstance(each, list)]

    def check(self) -> None:
        """Also at the first save and at a resume, as an engine may have been made since."""
        objects.refuse_what_deepspeed_trains(self._found, "Name that engine in state, or the Accelerator that made it.")
        if self._count_prepared() != self._prepared:
            raise ConfigurationError(
                "The Accelerator has prepared or registered more since the Checkpointer was made, which would not be "
                "saved. Make the Checkpointer after the last prepare() and register_for_checkpointing()."
            )

    def shared(self) -> dict[str, shared_objects.Shared]:
        """By their folders. Modules come first, as an optimizer's state follows their weights."""
        modules = {self.folders[name].rpartition("/")[2]: each for name, each in self.modules.items()}
        found: dict[str, shared_objects.Shared] = {
            self.folders[name]: shared_objects.SharedModule(each) for name, each in self.modules.items()
        }
        for name, each in self.shared_optimizers.items():
            is_partitioning = torch_api.is_partitioning(inner := _unprepared(each))
            found[self.folders[name]] = (
                shared_objects.PartitionedOptimizer if is_partitioning else shared_objects.SharedOptimizer
            )(inner, modules)
        return found


def _checked(state: Any) -> dict[str, Any]:
    if not isinstance(state, Mapping):
        raise ConfigurationError(f"state is a {type(state).__name__}. Pass a dict, such as {{'model': model}}.")
    for name in state:
        if not names.is_safe_path(name) or "/" in name or name.startswith(".") or len(name) > 128:
            raise ConfigurationError(
                f"{name!r:.200} cannot name a part of the state. Use a plain name, such as 'model'."
            )
    objects.checked(
        {name: each for name, each in state.items() if not accelerate_api.is_accelerator(each)}, takes_loaders=True
    )
    return dict(state)


def _is_among(value: Any, ids: set[int]) -> bool:
    """Also within Accelerate's wrapper."""
    return any(id(each) in ids for each in (value, _unprepared(value)))


def _unprepared(value: Any) -> Any:
    is_prepared = type(value).__module__.startswith("accelerate.")
    return vars(value).get("scheduler", vars(value).get("optimizer", value)) if is_prepared else value


def _by_expression(found: Mapping[objects.Keys, Any]) -> dict[str, Any]:
    return {objects.expression(keys): each for keys, each in found.items()}


def _file_name(keys: objects.Keys) -> str:
    """A key may be any text, so all but its letters and digits are spelled by their codes."""
    inner = (re.sub(r"[^A-Za-z0-9_]", lambda found: f"-{ord(found[0]):x}-", str(key)) for key in keys[1:])
    return ".".join([keys[0], *inner])
