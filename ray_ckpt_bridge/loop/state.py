"""A loop's named objects as the engine's `State`."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..cluster.run import Run, keeping_random_state
from ..core import layouts, names, scores
from ..core.errors import ConfigurationError, ResumeError
from ..core.log import logger
from ..core.manifest import Manifest
from ..core.units import some
from ..engine.engine import Start
from ..state import load_checks, objects, rank_state, shared_objects
from ..state.given_credentials import GivenCredentials
from ..state.gradient_order import Buckets
from ..state.step_probe import StepProbe
from ..store.catalog import StoredCheckpoint
from ..upstream import fsdp_api
from .hooks import Hooks


class LoopState:
    how_to_resume = "call resume() first"

    def __init__(self, run: Run, state: Mapping[str, Any]) -> None:
        _check(state)
        self._given, self._has_saved = dict(state), False
        self._rank, self.names = run.host.rank, sorted(state)
        self._named = {name: state[name] for name in self.names}
        self._modules = {name: state[name] for name in self.names if isinstance(state[name], torch.nn.Module)}
        self._optimizers = {name: state[name] for name in self.names if isinstance(state[name], torch.optim.Optimizer)}
        self._others = {name: state[name] for name in state if name not in {*self._modules, *self._optimizers}}
        self._credentials = GivenCredentials(self._others)
        self._buckets = {name: self._watch(module) for name, module in self._modules.items()}
        self.hooks = Hooks(self._modules.values(), self._optimizers.values())
        self._is_elastic = run.host.is_elastic
        self._folders: dict[str, bool] = {}  # of the latest save, and whether the ranks share each
        self._metrics: dict[str, Any] = {}
        self._step = 0

        self.job = run.job(layouts.LOOP, model={name: type(state[name]).__name__ for name in self.names})
        is_even = all(map(fsdp_api.shares_rows_evenly, self._modules.values()))
        self.reader = layouts.LOOP if is_even else layouts.UNKNOWN

    def _watch(self, module: Any, saved: list[int] | None = None, resumed: bool = False) -> Buckets:
        return Buckets(module, saved, resumed=resumed, rank=self._rank)

    def step_ended(self) -> None:
        for buckets in self._buckets.values():
            if buckets.order:
                buckets.stop_watching()

    def take_metrics(self, step: int, metrics: Mapping[str, Any]) -> None:
        if not isinstance(metrics, Mapping):
            raise ConfigurationError(f"metrics={metrics!r:.100} is not a dict. Pass one, such as {{'loss': 0.5}}.")
        self._step = step
        self._metrics = scores.copied(metrics)

    def capture(self, folder: Path, agree: Callable[..., Any]) -> None:
        """All ranks call it."""
        self.step_ended()
        if not self._has_saved:  # an engine may have been made since the start
            shared_objects.refuse_hidden_shards(self._given)
            self._has_saved = True
        states = {name: objects.state_of(each) for name, each in self._others.items()}
        own = {"objects": self._credentials.left_out(states)}
        own |= rank_state.random_state()
        with keeping_random_state():
            for place, shared in self._shared().items():
                own[place], self._folders[place] = shared.save(folder / place, self._rank, agree)
        self._refuse_to_be_resized([place for place, is_shared in self._folders.items() if not is_shared])
        rank_state.write(folder, self._rank, own)
        rank_state.put_back_random_state(own, self._rank, self.job.world_size, self._step)  # pickling may have drawn

    def check(self, agree: Callable[..., Any]) -> None:
        """All ranks call it, before training. What only training sets apart is found at the first save."""
        if self._is_elastic:
            shared = self._shared().items()
            self._refuse_to_be_resized([place for place, each in shared if not each.is_held_together(place, agree)])

    def _refuse_to_be_resized(self, own: list[str]) -> None:
        if own and self._is_elastic:
            raise ConfigurationError(
                f"Each worker holds its own {some(place.rpartition('/')[2] for place in own)}, which no other number "
                "of workers could load, and this job is elastic. Give ScalingConfig one number of workers."
            )

    def load(self, start: Start) -> None:
        """All ranks call it. The generators come last, as loading may draw from them."""
        saved = start.manifest
        shared_objects.refuse_hidden_shards(self._given)
        own = rank_state.read(start.folder, self._rank, saved.world_size)
        for place, shared in self._shared().items():
            shared.load(start.folder / place, self._rank, own[place], saved.state["folders"][place])
        for name, module in self._modules.items():
            self._buckets[name].stop_watching()
            self._buckets[name] = self._watch(module, saved.state["gradient_order"][name], saved.step > 0)
        states = self._credentials.put_back(own["objects"])
        for name, each in self._others.items():
            if saved.world_size == self.job.world_size or not isinstance(each, DataLoader):
                objects.load_into(each, states[name])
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

    def notes(self) -> dict[str, Any]:
        return {}

    def describe(self, name: str) -> Manifest:
        orders = {name: list(buckets.order) for name, buckets in self._buckets.items()}
        notes = {"folders": dict(self._folders), "gradient_order": orders}
        return replace(
            self.job, metrics=self._metrics, metric_steps=dict.fromkeys(self._metrics, self._step), state=notes
        )

    def judge(self, draft: Manifest, paths: Collection[str]) -> Manifest:
        return layouts.require_loop(draft, paths)

    def modules(self) -> list[Any]:
        return [each for each in _within(self._named) if isinstance(each, torch.nn.Module)]

    def optimizers(self) -> list[Any]:
        return [each for each in _within(self._named) if isinstance(each, torch.optim.Optimizer)]

    def schedulers(self) -> list[Any]:
        steering = (each for each in _within(self._named) if hasattr(each, "optimizer"))
        return [each for each in steering if not isinstance(each, torch.nn.Module | torch.optim.Optimizer)]

    def size(self) -> int:
        return load_checks.checkpoint_bytes(torch.nn.ModuleList(self.modules()), *self.optimizers())

    def probe(self) -> StepProbe:
        return StepProbe(self._modules.values(), self._optimizers.values())

    def admit(self, found: StoredCheckpoint) -> None:
        saved, size = found.contents, self.job.world_size
        layouts.refuse_another_layout(saved, self.job, found.uri)
        places = {*self._shared()} ^ {*saved.state["folders"]}
        if different := {*saved.model} ^ {*self.names} or {place.rpartition("/")[2] for place in places}:
            raise ResumeError(
                f"{found.uri} holds the state {sorted(saved.model)}, and this job names {self.names}: they differ in "
                f"{some(sorted(different))}. Name the same objects, or start a new run from restore(uri, "
                "weights_only=True)."
            )
        if saved.world_size == size:
            return
        if own := [place.rpartition("/")[2] for place, is_shared in saved.state["folders"].items() if not is_shared]:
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
