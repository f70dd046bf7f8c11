"""Keep DDP's sums in the same order across a resume.

Without `find_unused_parameters`, DDP regroups its gradients after the first backward pass, in the order in which
they came. With three ranks or more, the grouping decides how a sum is rounded, so a resumed job's first step
would differ from the same step of a job that never stopped.
"""

from typing import Any

from ..core.log import logger
from ..upstream import torch_api


class Buckets:
    def __init__(self, model: Any, saved: list[int] | None, *, resumed: bool, rank: int) -> None:
        """All ranks call it, before the first step. `saved` is an earlier attempt's `order`."""
        self.order: list[int] = []
        self._hooks: list[Any] = []
        model = torch_api.uncompiled(model)
        if not torch_api.rebuilds_buckets(model) or model.process_group.size() < 3:
            return
        weights = [weight for weight in model.module.parameters() if weight.requires_grad]
        if saved and sorted(saved) == list(range(len(weights))) and not model.static_graph:
            self.order = saved
            torch_api.replay_backward(model, [weights[index] for index in saved])
            return
        if resumed and rank == 0:
            logger.warning(
                "DDP adds up the first step's gradients in another order than an uninterrupted run would, so the "
                "last bits of the weights may differ. ddp_find_unused_parameters=True avoids that."
            )

        def note(index: int) -> None:
            if model.require_backward_grad_sync and len(self.order) < len(weights):
                self.order.append(index)

        for index, weight in enumerate(weights):
            if hasattr(weight, "register_post_accumulate_grad_hook"):
                self._hooks.append(weight.register_post_accumulate_grad_hook(lambda _, index=index: note(index)))

    def stop_watching(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
