"""Loaders of 4 batches for each rank. Each row draws noise, from the generators of whichever process reads it."""

import random

import torch
import torch.distributed as dist
from ray.train.torch.train_loop_utils import _WrappedDataLoader
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
    WeightedRandomSampler,
)
from torchdata.stateful_dataloader import StatefulDataLoader

from harness.device import ON_GPU
from tests.table.kinds import rank

WORKERS = {"num_workers": 2, "multiprocessing_context": "fork"}


def size():
    return dist.get_world_size() if dist.is_initialized() else 1


class Rows(Dataset):
    def __init__(self, count=12):
        self.rows, self.own = torch.randn(count, 5, generator=torch.Generator().manual_seed(1)), random.Random(rank())

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + torch.randn(5) / 9 + self.own.random() / 9


class Stream(IterableDataset):
    def __init__(self):
        self.rows = Rows()

    def __iter__(self):
        return map(self.rows.__getitem__, range(12))


class Counting(Sampler):
    """It counts its passes, and shuffles its list in place."""

    def __init__(self):
        self.passes, self.order = 0, list(range(12))

    def __len__(self):
        return 12

    def __iter__(self):
        self.passes += 1
        random.Random(self.passes).shuffle(self.order)
        yield from self.order


class Prefetcher:
    """A class of the user's own, which reads one batch ahead."""

    def __init__(self, loader):
        self.loader = loader

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        batches = iter(self.loader)
        held = next(batches)
        for batch in batches:
            yield held
            held = batch
        yield held


class Subclass(DataLoader):
    pass


def distributed(kind=DataLoader, **options):
    return kind(rows := Rows(12 * size()), 3, sampler=DistributedSampler(rows, size(), rank()), **options)


def accelerated(**options):
    from accelerate import Accelerator
    from accelerate.data_loader import prepare_data_loader

    Accelerator(cpu=not ON_GPU)
    loader = DataLoader(Rows(12 * size()), 3, shuffle=True)
    return prepare_data_loader(loader, torch.device("cpu"), size(), rank(), rng_types=["generator"], **options)


LOADERS = {
    "shuffled": lambda: DataLoader(Rows(), 3, shuffle=True),
    "workers": lambda: distributed(**WORKERS),
    "persistent workers": lambda: Subclass(Rows(), 3, shuffle=True, persistent_workers=True, **WORKERS),
    "Ray's": lambda: _WrappedDataLoader(distributed(), torch.device("cpu"), False),
    "Ray's around torchdata's": lambda: _WrappedDataLoader(
        StatefulDataLoader(Rows(), 3, shuffle=True), torch.device("cpu"), False
    ),
    "Accelerate's": accelerated,
    "Accelerate's, seedable": lambda: accelerated(use_seedable_sampler=True),
    "Accelerate's, stateful": lambda: accelerated(use_stateful_dataloader=True),
    "torchdata's, weighted": lambda: StatefulDataLoader(Rows(), 3, sampler=WeightedRandomSampler(range(1, 13), 12)),
    "torchdata's with workers": lambda: StatefulDataLoader(rows := Rows(), 3, sampler=RandomSampler(rows), **WORKERS),
    "counting sampler": lambda: DataLoader(Rows(), 3, sampler=Counting()),
    "stream": lambda: DataLoader(Stream(), 3),
    "own class": lambda: Prefetcher(DataLoader(Rows(), 3, shuffle=True)),
}
