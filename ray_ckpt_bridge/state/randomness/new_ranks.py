"""Random state for a rank that a checkpoint does not have."""

import random

import numpy
import torch

from ...upstream import torch_api
from .. import devices


def reseed(rank: int, step: int) -> None:
    """No other rank has it, nor had this one when it was last there."""
    seeds = numpy.random.SeedSequence([torch.initial_seed(), rank, step]).generate_state(4).tolist()
    random.seed(seeds[0])
    numpy.random.seed(seeds[1])
    torch_api.reseed_quietly(seeds[2])
    for _, module in devices.available():
        module.manual_seed_all(seeds[3])
