"""A tracked `DataLoader` goes on from a saved position with the batches that it would have given."""

import json
import random
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from ray_ckpt_bridge.state.data.loader_position import LoaderTracker
from ray_ckpt_bridge.state.generators import HostGenerators, to_json


class Noisy:
    def __init__(self):
        self.noise = random.Random(0)

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return index + self.noise.random() + torch.rand(1).item()


class Stream(Noisy, IterableDataset):
    def __iter__(self):
        return map(self.__getitem__, range(10))


WORKERS = {"num_workers": 2, "multiprocessing_context": "fork"}
LOADERS = {
    "shuffled": lambda: DataLoader(Noisy(), 2, shuffle=True),
    "stream": lambda: DataLoader(Stream(), 2),
    "workers": lambda: DataLoader(Noisy(), 2, shuffle=True, **WORKERS),
    "persistent workers": lambda: DataLoader(Noisy(), 2, shuffle=True, persistent_workers=True, **WORKERS),
}


def tracked(kind, seed, claims=True):
    torch.manual_seed(seed)
    generators = HostGenerators(dataset=(loader := LOADERS[kind]()).dataset)
    return LoaderTracker(loader, generators, lambda is_restart: claims, lambda: None), generators


def values(batches):
    return [batch.tolist() for batch in batches]


@pytest.mark.parametrize("kind", LOADERS)
def test_the_rest_of_the_pass_and_the_next_are_as_without_a_stop(kind):
    torch.manual_seed(0)
    whole = values(plain := LOADERS[kind]()) + values(plain)

    tracker, generators = tracked(kind, 0)
    assert values(islice(tracker.loader, 4)) == whole[:4]  # three are trained on, and one is read ahead
    position, states = json.loads(to_json([tracker.position(3), generators.states()]))
    tracker.close()

    tracker, generators = tracked(kind, 1)
    tracker.resume_at(position)
    rest = iter(tracker.loader)
    generators.restore(states)
    assert values(rest) + values(tracker.loader) == whole[3:]
    tracker.close()


def test_persistent_workers_carry_their_random_state_into_the_next_pass():
    first, generators = tracked("persistent workers", 0)
    values(first.loader)
    carried, states = json.loads(to_json([first.between_passes(), generators.states()]))
    expected = values(first.loader)
    first.close()

    second, generators = tracked("persistent workers", 1)
    second.carried = carried
    generators.restore(states)
    assert values(second.loader) == expected
    second.close()


def test_skipping_leaves_out_the_samplers_first_batches():
    tracker = LoaderTracker(DataLoader(range(6), 2), HostGenerators(), lambda is_restart: True, lambda: None)
    tracker.skip(2)
    assert values(tracker.loader) + values(tracker.loader) == [[4, 5], [0, 1], [2, 3], [4, 5]]


def test_no_position_is_known_of_an_unclaimed_pass_or_too_far_behind_the_reader():
    for claims, batches in ((False, 4), (True, 1)):
        tracker, _ = tracked("shuffled", 0, claims)
        values(islice(tracker.loader, 4))
        assert tracker.position(batches) is None
