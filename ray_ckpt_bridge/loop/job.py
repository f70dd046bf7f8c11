"""A loop's named objects as the engine's `Job`."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..cluster.group import Group
from ..cluster.run import Run, keeping_random_state
from ..core import layouts, scores
from ..core.errors import ConfigurationError, ResumeError
from ..core.log import logger
from ..core.manifest import Manifest
from ..core.units import some
from ..engine.objects import Objects
from ..engine.parts import Job, Save, Start
from ..state import first_records, generators, rank_state, replicas
from ..state.gradient_order import Buckets
from ..state.step_probe import StepProbe
from ..state.tracking import graph
from ..state.tracking.records import Nodes
from ..store.catalog import StoredCheckpoint
from ..upstream import accelerate_api, deepspeed_api, fsdp_api, torch_api
from .counting import EpochCounters
from .epochs import Epochs
from .hooks import Hooks
from .named import Named
from .passes import Passes


class LoopJob(Job):
    how_to_resume = "call resume() first"
    load_zero: Callable[..., Any]  # the engine's

    def __init__(self, run: Run, group: Group, state: Mapping[str, Any]) -> None:
        named = self._named = Named(state)
        self._group, self._rank, self.names = group, run.host.rank, [*named.classes]
        self._is_elastic, self._has_saved = run.host.is_elastic, False
        self._folders: dict[str, bool] = {}  # of the latest save, and whether the ranks share each
        self._metrics: dict[str, Any] = {}
        self.marks_steps = False  # whether the loop calls `due`

        self.manifest = run.job(layouts.LOOP, model=named.classes)
        self.mesh = fsdp_api.mesh_of(named.modules.values())
        self.reader = layouts.LOOP if self.mesh else layouts.UNKNOWN

        self.objects = Objects(group, self, is_elastic=self._is_elastic, pickles=True)
        self.objects.built()
        self.objects.begin()
        self._buckets = {
            name: Buckets(each, None, resumed=False, rank=self._rank) for name, each in self._ddp().items()
        }
        self.hooks = Hooks([*named.modules.values(), *(each.module for each in named.engines.values())], self.steps)
        self.counters = EpochCounters(named.state, named.schedulers)
        self.passes = Passes(run, group, named.loaders, self.counters, self)
        self.epochs = Epochs(self.passes, self.objects, self.steps, self._rates)
        self.objects.set_up(may_hold_gradients=True)

    def _ddp(self) -> dict[str, Any]:
        return {self._named.folders[name].rpartition("/")[2]: each for name, each in self._named.modules.items()}

    def steps(self) -> int:
        return self.objects.gradients.steps.total() + sum(each.global_steps for each in self._named.engines.values())

    def is_training(self) -> bool:
        modules = self.modules().values()
        return torch.is_grad_enabled() and (not modules or any(each.training for each in modules))

    def _rates(self) -> Any:
        rates = [float(group.get("lr") or 0) for each in self.optimizers().values() for group in each.param_groups]
        return rates, generators.dump_states(generators.GLOBAL)

    def close(self) -> None:
        self.hooks.follow(None)
        self.passes.close()
        self.objects.close()

    def step_ended(self) -> None:
        self.objects.sample()
        for buckets in self._buckets.values():
            if buckets.order:
                buckets.stop_watching()

    def hidden_gradients(self) -> str | None:
        """What is in the midst of accumulating gradients that cannot be saved."""
        named, is_sharded = self._named, any(map(fsdp_api.is_sharding, self._named.modules.values()))
        found = [name for name, each in named.engines.items() if deepspeed_api.holds_gradients(each)]
        found += [
            name for name, each in named.optimizers.items() if is_sharded and accelerate_api.is_accumulating(each)
        ]
        return next(iter(found), None)

    def can_be_saved_unseen(self) -> bool:
        """Outside its loop over batches, a save counts as the end of an epoch, which the loop must then keep to."""
        is_in_a_pass = self.passes.epoch is None or (self.passes.has_begun and not self.passes.has_ended)
        return is_in_a_pass and not (self.hidden_gradients() or self.epochs.is_repeating)

    def check(self) -> None:
        """All ranks call it, before training. What only training sets apart is found at the first save."""
        if self._is_elastic:
            shared, agree = self._named.shared().items(), self._group.agree
            self._refuse_to_be_resized([path for path, each in shared if not each.is_held_together(path, agree)])

    def _refuse_to_be_resized(self, own: list[str]) -> None:
        if own and self._is_elastic:
            raise ConfigurationError(
                f"Each worker holds its own {some(path.rpartition('/')[2] for path in own)}, which no other number "
                "of workers could load, and this job is elastic. Give ScalingConfig one number of workers."
            )

    # What the engine asks for.

    def modules(self) -> dict[str, Any]:
        return self._named.modules | self._named.engines

    def optimizers(self) -> dict[str, Any]:
        return self._named.optimizers | self._of_engines("optimizer")

    def schedulers(self) -> dict[str, Any]:
        return self._named.schedulers | self.loaded_schedulers()

    def deepspeed_settings(self) -> list[tuple[dict[str, Any], Any]]:
        return [(deepspeed_api.config_of(each), each.optimizer) for each in self._named.engines.values()]

    def loaded_optimizers(self) -> dict[str, Any]:
        return self._named.shared_optimizers | self._of_engines("optimizer")

    def loaded_schedulers(self) -> dict[str, Any]:
        return self._of_engines("lr_scheduler")

    def _of_engines(self, part: str) -> dict[str, Any]:
        return {f"{name}.{part}": found for name, each in self._named.engines.items() if (found := getattr(each, part))}

    def walk(self, context: graph.Context) -> Nodes:
        named, found = self._named, graph.Walk(context)
        for name, each in self.loaded_optimizers().items():
            found.reserve_optimizer(name, each)
        for name, each in (named.loaders | self.loaded_schedulers()).items():
            found.reserve(name, each)
        for name, each in self.modules().items():
            found.add_model((name,), each)
        for name, each in named.owned.items():
            found.reserve(name, each)
        for name, each in ({f"state[{name!r}]": each for name, each in named.state.items()} | named.scalers).items():
            if (name,) not in found.nodes:
                found.add_named((name,), each)
        for name, each in self.loaded_optimizers().items():
            found.add_optimizer((name,), each)
        for name, each in self.loaded_schedulers().items():
            found.add_scheduler((name,), each)
        return found.finish()

    def replicas(self) -> replicas.Replicas:
        return replicas.of(self._named.engines, {}, only_buffers=True)

    def probe(self) -> StepProbe:
        return StepProbe(self.modules().values(), self.optimizers().values())

    def cause_of(self, kind: str) -> str | None:
        inner = map(torch_api.innermost, self.optimizers().values())
        held = {id(each) for own in inner for each in torch_api.weights_of(own)}
        trained = (
            f"{title}.{name}"
            for title, module in self._named.modules.items()
            for name, each in torch_api.named_tensors(module).items()
            if each.requires_grad and id(each) not in held
        )
        if kind == "data" and not self.passes.is_in_use:
            return "No loader is followed, so it began again. Take its batches from batches(loader)."
        if kind == "learning rate" and not self.schedulers():
            return "No scheduler is in state. Name it there, or whatever else sets the rate."
        if kind == "update" and (outside := next(trained, None)):
            return f"No optimizer in state holds {outside}. Name the one that trains it."
        return None

    # The save.

    def take_metrics(self, metrics: Mapping[str, Any]) -> None:
        if not isinstance(metrics, Mapping):
            raise ConfigurationError(f"metrics={metrics!r:.100} is not a dict. Pass one, such as {{'loss': 0.5}}.")
        self._metrics = scores.copied(metrics)

    def save(self, save: Save) -> None:
        self.step_ended()
        if not self._has_saved:
            self._named.check()
            self._has_saved = True
        if name := self.hidden_gradients():
            raise ConfigurationError(
                f"Step {save.step} was not stored, as {name} is in the midst of accumulating gradients, which no "
                "checkpoint of its shards holds. Save after a batch that ends an optimizer step."
            )
        with save.staging_files(layouts.is_training_state):
            own = {"epochs": self.epochs.record(), "passes": self.passes.record(), **rank_state.random_state()}
            with keeping_random_state():
                for path, shared in self._named.shared().items():
                    own[path], self._folders[path] = shared.save(save.folder / path, self._rank, self._group.agree)
                for name, each in self._named.engines.items():
                    deepspeed_api.save(each, save.folder / self._named.folders[name])
            self._refuse_to_be_resized([path for path, is_shared in self._folders.items() if not is_shared])
            rank_state.write(save.folder, self._rank, own)

    def describe(self, draft: Manifest, name: str) -> Manifest:
        named, orders = self._named, {name: list(buckets.order) for name, buckets in self._buckets.items()}
        state = {"folders": dict(self._folders), "gradient_order": orders, "marks_steps": self.marks_steps}
        if named.engines:
            state["engines"] = {
                named.folders[name]: int(each.zero_optimization_stage()) for name, each in named.engines.items()
            }
        return replace(draft, metrics=self._metrics, metric_steps=dict.fromkeys(self._metrics, draft.step), state=state)

    def require_files(self, draft: Manifest, paths: Collection[str]) -> Manifest:
        return layouts.require_loop(draft, paths)

    # The resume.

    def admit(self, found: StoredCheckpoint) -> None:
        saved, size = found.contents, self.manifest.world_size
        layouts.refuse_another_layout(saved, self.manifest, found.uri)
        paths = {*self._named.folders.values()} ^ {*saved.state["folders"], *saved.state.get("engines", ())}
        names = {path.rpartition("/")[2] for path in paths}
        if different := {*saved.model} ^ {*self.names} or (
            names if "marks_steps" in saved.state else names & {*self.names}
        ):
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
            "are resharded, and the epoch goes on with the rows that it has left. A new rank gets random state of its "
            "own, and rank 0's other state. The result will differ from an uninterrupted run's."
        )

    def load(self, start: Start) -> None:
        """The generators come last, as loading may draw from them."""
        saved, objects = start.manifest, self.objects
        self._named.check()
        objects.open(start.folder, start)
        with objects.loading_optimizers(), objects.loading_weights():
            own = self.reload(start)
        for name, module in self._ddp().items():
            self._buckets[name].stop_watching()
            order = saved.state["gradient_order"].get(name)
            self._buckets[name] = Buckets(module, order, resumed=saved.step > 0, rank=self._rank)
        objects.load(start)
        objects.restore()
        self.marks_steps = saved.state.get("marks_steps", True)
        restore_random_state = partial(rank_state.put_back_random_state, own, self._rank, saved.world_size, saved.step)
        self.epochs.load(own.get("epochs"))
        if "passes" in own:
            ranks = range(saved.world_size if saved.world_size != self._group.size else 0)
            all_ranks = [rank_state.read(start.folder, rank, saved.world_size)["passes"] for rank in ranks]
            self.passes.load(
                own["passes"], restore_random_state, awaits_epochs=own["epochs"] is not None, all_ranks=all_ranks
            )
        else:
            loaders = () if saved.world_size == self._group.size else self._named.loaders
            for name in (name for name in own["objects"] if f"state[{name!r}]" not in loaders):
                first_records.load(self._named.state[name], own["objects"][name], f"state[{name!r}]")
        restore_random_state()

    def reload(self, start: Start) -> Any:
        """Returns this rank's record."""
        own, folders = (
            rank_state.read(start.folder, self._rank, start.manifest.world_size),
            start.manifest.state["folders"],
        )
        for path, shared in self._named.shared().items():
            if path in folders:  # release 0.1.0 pickled those that lie within a dict or a list
                shared.load(start.folder / path, self._rank, own[path], folders[path])
        for name, each in self._named.engines.items():
            self.load_zero(deepspeed_api.load, each, str(start.folder / self._named.folders[name]))
        return own
