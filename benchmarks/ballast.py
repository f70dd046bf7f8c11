"""Tensors that make a tiny model's checkpoint large, for the parts that need quick steps."""

import torch

from ray_ckpt_bridge.upstream.fsdp_api import own_shard
from ray_ckpt_bridge.upstream.torch_api import innermost


class Ballast(torch.nn.Module):
    """Weights that are saved but not trained: two cores could not train a model of this size in useful time."""

    def __init__(self, size):
        super().__init__()
        self.weights = torch.nn.ParameterList(
            torch.nn.Parameter(torch.rand(size // 40_000, 1000), False) for _ in range(10)
        )


def weigh_down(optimizer, size):
    weight, state = next(iter(innermost(optimizer).state.items()))
    state["ballast"] = torch.rand(size // 4, device=weight.device)


def ballast_of(optimizer):
    return [state["ballast"] for state in innermost(optimizer).state.values() if "ballast" in state]


def stir(tensors):
    """Change every block, as training would, so that all of them must be sent."""
    for tensor in tensors:
        own_shard(tensor).view(-1)[::100_000] += 1
