"""How a probe sees a loop's steps: through hooks on its modules, which exist only while it does."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch

from ..state.step_probe import StepProbe
from ..upstream import torch_api


class Hooks:
    def __init__(self, modules: Iterable[torch.nn.Module], steps: Callable[[], int]) -> None:
        """`steps` counts the optimizers' steps."""
        # A hook on a module that was compiled in place would become part of its graph.
        self._modules = [module for module in modules if not torch_api.is_compiled_in_place(module)]
        self._steps, self._steps_seen = steps, 0
        self.end_step: Callable[[], None] | None = None  # for a loop that does not say where its steps end
        self._probe: StepProbe | None = None
        self._handles: list[Any] = []
        self._first: Any = None  # the first module to be trained in this step
        self._digest = b""

    def follow(self, probe: StepProbe | None) -> None:
        if probe is self._probe:
            return
        while self._handles:
            self._handles.pop().remove()
        self._probe, self._steps_seen = probe, self._steps()
        for module in self._modules if probe else ():
            self._handles.append(module.register_forward_pre_hook(_Hook(self._before), with_kwargs=True, prepend=True))
            self._handles.append(module.register_forward_hook(_Hook(self._after)))

    def has_stepped(self) -> bool:
        """Since the last call."""
        before, self._steps_seen = self._steps_seen, self._steps()
        if self._probe and before != self._steps_seen:
            self._probe.saw_work = True
        return before != self._steps_seen

    def _before(self, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        """The batch is what the first module to be trained is given: later ones may get what it has computed."""
        if self._probe and module.training and torch.is_grad_enabled():
            if self.end_step and self.has_stepped():
                self.end_step()
            if self._probe:
                self._first = (
                    self._first if self._first is not None and (self._digest or self._probe.saw_work) else module
                )
                self._digest = self._probe.digest([args, kwargs]) if module is self._first else self._digest

    def _after(self, module: torch.nn.Module, args: Any, output: Any) -> None:
        """The loop's loss is out of sight unless the module returns it, so its output stands in."""
        if not (self._probe and module.training and torch.is_grad_enabled()):
            return
        if isinstance(output, Mapping):
            output = output.get("loss", [*output.values()])
        while isinstance(output, list | tuple) and output:
            output = output[0]
        seen = partial(self._see, self._probe, self._digest if module is self._first else b"", _as_a_loss(output))
        if isinstance(output, torch.Tensor) and output.requires_grad:
            output.register_hook(seen)  # a forward pass with no backward pass is no part of the step
        else:
            seen()

    def _see(self, probe: StepProbe, digest: bytes, loss: Any, *gradient: object) -> None:
        if probe is self._probe:
            probe.see_digest(digest)
            probe.see_loss(loss)


def _as_a_loss(output: Any) -> Any:
    if not (isinstance(output, torch.Tensor) and output.is_floating_point()):
        return None
    dtype = torch.promote_types(output.dtype, torch.float32)
    return torch.linalg.vector_norm(output.detach(), dtype=dtype) if output.dim() else output.detach().clone()


class _Hook:
    def __init__(self, call: Callable[..., None] | None) -> None:
        self._call = call

    def __call__(self, *args: Any) -> None:
        if self._call:
            self._call(*args)

    def __reduce__(self) -> tuple[type, tuple[None]]:
        return _Hook, (None,)  # a copy of the module takes its hooks along, and is no part of the step
