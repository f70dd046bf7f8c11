"""A loop's named objects as the engine's `Job`."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..cluster.group import Group
from ..cluster.run import Run, keeping_random_state
from ..core import layouts, names, scores
from ..core.errors import ConfigurationError, ResumeError
from ..core.log import logger
from ..core.manifest import Manifest
from ..core.units import some
from ..engine.parts import Job, Save, Start
from ..state import objects, rank_state, shared_objects
from ..state.gradient_order import Buckets
from ..state.named_objects import NamedObjects
from ..state.step_probe import StepProbe
from ..store.catalog import StoredCheckpoint
from ..upstream import fsdp_api
from .hooks import Hooks


class LoopJob(Job):
    how_to_resume = "call resume() first"

    def __init__(self, run: Run, group: Group, state: Mapping[str, Any]) -> None:
        _check(state)
        self._group, self._has_saved = group, False
        self._rank, self.names = run.host.rank, sorted(state)
        self._named = {name: state[name] for name in self.names}
        self._modules = {name: state[name] for name in self.names if isinstance(state[name], torch.nn.Module)}
        self._optimizers = {name: state[name] for name in self.names if isinstance(state[name], torch.optim.Optimizer)}
        others = {name: state[name] for name in state if name not in {*self._modules, *self._optimizers}}
        self._others = NamedObjects(others)
        self._loaders = [name for name in others if isinstance(others[name], DataLoader)]
        self._buckets = {name: self._watch(module) for name, module in self._modules.items()}
        self.hooks = Hooks(self._modules.values(), self._optimizers.values())
        self._is_elastic = run.host.is_elastic
        self._folders: dict[str, bool] = {}  # of the latest save, and whether the ranks share each
        self._metrics: dict[str, Any] = {}

        self.manifest = run.job(layouts.LOOP, model={name: type(state[name]).__name__ for name in self.names})
        is_even = all(map(fsdp_api.shares_rows_evenly, self._modules.values()))
        self.reader = layouts.LOOP if is_even else layouts.UNKNOWN

    def _watch(self, module: Any, saved: list[int] | None = None, resumed: bool = False) -> Buckets:
        return Buckets(module, saved, resumed=resumed, rank=self._rank)

    def step_ended(self) -> None:
        for buckets in self._buckets.values():
            if buckets.order:
                buckets.stop_watching()

    def take_metrics(self, metrics: Mapping[str, Any]) -> None:
        if not isinstance(metrics, Mapping):
            raise ConfigurationError(f"metrics={metrics!r:.100} is not a dict. Pass one, such as {{'loss': 0.5}}.")
        self._metrics = scores.copied(metrics)

    def save(self, save: Save) -> None:
        self.step_ended()
        if not self._has_saved:  # an engine may have been made since the start
            shared_objects.refuse_hidden_shards(self._named)
            self._has_saved = True
        with save.staging.deferring(save.folder, layouts.is_training_state):
            own = {"objects": self._others.state(), **rank_state.random_state()}
            with keeping_random_state():
                for path, shared in self._shared().items():
                    own[path], self._folders[path] = shared.save(save.folder / path, self._rank, self._group.agree)
            self._refuse_to_be_resized([path for path, is_shared in self._folders.items() if not is_shared])
            rank_state.write(save.folder, self._rank, own)
        rank_state.put_back_random_state(own, self._rank, self._group.size, save.step)  # pickling may have drawn

    def check(self) -> None:
        """All ranks call it, before training. What only training sets apart is found at the first save."""
        if self._is_elastic:
            shared, agree = self._shared().items(), self._group.agree
            self._refuse_to_be_resized([path for path, each in shared if not each.is_held_together(path, agree)])

    def _refuse_to_be_resized(self, own: list[str]) -> None:
        if own and self._is_elastic:
            raise ConfigurationError(
                f"Each worker holds its own {some(path.rpartition('/')[2] for path in own)}, which no other number "
                "of workers could load, and this job is elastic. Give ScalingConfig one number of workers."
            )

    def load(self, start: Start) -> None:
        """The generators come last, as loading may draw from them."""
        saved = start.manifest
        shared_objects.refuse_hidden_shards(self._named)
        own = rank_state.read(start.folder, self._rank, saved.world_size)
        for path, shared in self._shared().items():
            shared.load(start.folder / path, self._rank, own[path], saved.state["folders"][path])
        for name, module in self._modules.items():
            self._buckets[name].stop_watching()
            self._buckets[name] = self._watch(module, saved.state["gradient_order"][name], saved.step > 0)
        self._others.load(own["objects"], skip=() if saved.world_size == self._group.size else self._loaders)
        rank_state.put_back_random_state(own, self._rank, saved.world_size, saved.step)

    def _shared(self) -> dict[str, shared_objects.Shared]:
        """By their folders. Modules come first, as an optimizer's state follows their weights."""
        modules, optimizers = self._modules.items(), self._optimizers.items()
        return {
            **{f"{layouts.LOOP_MODULES}/{name}": shared_objects.SharedModule(each) for name, each in modules},
            **{
                f"{layouts.LOOP_OPTIMIZERS}/{name}": shared_objects.SharedOptimizer(each, self._modules)
                for name, each in optimizers
            },
        }

    def describe(self, draft: Manifest, name: str) -> Manifest:
        orders = {name: list(buckets.order) for name, buckets in self._buckets.items()}
        state = {"folders": dict(self._folders), "gradient_order": orders}
        return replace(draft, metrics=self._metrics, metric_steps=dict.fromkeys(self._metrics, draft.step), state=state)

    def require_files(self, draft: Manifest, paths: Collection[str]) -> Manifest:
        return layouts.require_loop(draft, paths)

    def modules(self) -> list[Any]:
        return [each for each in _within(self._named) if isinstance(each, torch.nn.Module)]

    def optimizers(self) -> list[Any]:
        return [each for each in _within(self._named) if isinstance(each, torch.optim.Optimizer)]

    def schedulers(self) -> list[Any]:
        steering = (each for each in _within(self._named) if hasattr(each, "optimizer"))
        return [each for each in steering if not isinstance(each, torch.nn.Module | torch.optim.Optimizer)]

    def probe(self) -> StepProbe:
        return StepProbe(self._modules.values(), self._optimizers.values())

    def admit(self, found: StoredCheckpoint) -> None:
        saved, size = found.contents, self.manifest.world_size
        layouts.refuse_another_layout(saved, self.manifest, found.uri)
        paths = {*self._shared()} ^ {*saved.state["folders"]}
        if different := {*saved.model} ^ {*self.names} or {path.rpartition("/")[2] for path in paths}:
            raise ResumeError(
                f"{found.uri} holds the state {sorted(saved.model)}, and this job names {self.names}: they differ in "
                f"{some(sorted(different))}. Name the same objects, or start a new run from restore(uri, "
                "weights_only=True)."
            )
        if saved.world_size == size:
            return
        if own := [path.rpartition("/")[2] for path, is_shared in saved.state["folders"].items() if not is_shared]:
            raise ResumeError(
                f"{found.uri} was saved by {saved.world_size} workers that each held their own {some(own)}, so it "
                f"cannot be loaded on {size}. Run it with num_workers={saved.world_size}."
            )
        logger.warning(
            f"The checkpoint was saved by {saved.world_size} workers and this job has {size}. Modules and optimizers "
            "are resharded, and a loader begins its epoch again. A new rank gets random state of its own, and rank "
            "0's other state. Rows are repeated, and the result will differ from an uninterrupted run's."
        )


def _within(holder: Any) -> Iterator[Any]:
    """The objects with a state, also in nested dicts and lists."""
    for each in holder.values() if isinstance(holder, dict) else holder:
        if objects.has_state_dict(each):
            yield each
        elif type(each) in (dict, list):
            yield from _within(each)


def _check(state: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping):
        raise ConfigurationError(f"state is a {type(state).__name__}. Pass a dict, such as {{'model': model}}.")
    for name, each in state.items():
        if not names.is_safe_path(name) or "/" in name or name.startswith(".") or len(name) > 128:
            raise ConfigurationError(
                f"{name!r:.200} cannot name a part of the state. Use a plain name, such as 'model'."
            )
        objects.check(name, each)
        if isinstance(each, torch.nn.Module | torch.optim.Optimizer):
            shared_objects.check(name)
    shared_objects.refuse_hidden_shards(state)
