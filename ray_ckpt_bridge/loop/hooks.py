"""How a probe sees a loop's steps: through hooks on its modules and optimizers, which exist only while it does."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ..state.step_probe import StepProbe


class Hooks:
    def __init__(self, modules: Iterable[torch.nn.Module], optimizers: Iterable[torch.optim.Optimizer]) -> None:
        # A hook on a module that was compiled in place would become part of its graph.
        self._modules = [module for module in modules if not getattr(module, "_compiled_call_impl", None)]
        self._optimizers = list(optimizers)
        self._probe: StepProbe | None = None
        self._handles: list[Any] = []

    def follow(self, probe: StepProbe | None) -> None:
        if probe is self._probe:
            return
        while self._handles:
            self._handles.pop().remove()
        self._probe = probe
        if probe:
            watch = _Watch(probe)
            for module in self._modules:
                self._handles.append(module.register_forward_pre_hook(watch.before, with_kwargs=True, prepend=True))
                self._handles.append(module.register_forward_hook(watch.after))
            self._handles += [optimizer.register_step_post_hook(watch.stepped) for optimizer in self._optimizers]


class _Watch:
    """The batch is what the first module to be trained is given: later ones may get what it has computed."""

    def __init__(self, probe: StepProbe | None) -> None:
        self._probe = probe
        self._first: torch.nn.Module | None = None

    def __reduce__(self) -> tuple[type, tuple[None]]:
        return _Watch, (None,)  # a copy of the module takes its hooks along, and is no part of the step

    def before(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        if self._probe and module.training and torch.is_grad_enabled():
            self._first = module if self._first is None or not self._probe.saw_work else self._first
            if module is self._first:
                self._probe.see_batch([args, kwargs])

    def after(self, module: torch.nn.Module, args: Any, output: Any) -> None:
        """The loop's loss is out of sight unless the module returns it, so its output stands in."""
        if self._probe and module.training and torch.is_grad_enabled():
            if isinstance(output, Mapping):
                output = output.get("loss", [*output.values()])
            while isinstance(output, list | tuple) and output:
                output = output[0]
            if isinstance(output, torch.Tensor) and output.is_floating_point() and output.dim():
                output = torch.linalg.vector_norm(
                    output.detach(), dtype=torch.promote_types(output.dtype, torch.float32)
                )
            self._probe.see_loss(output)

    def stepped(self, *_: object) -> None:
        if self._probe:
            self._probe.saw_work = True
