"""Trainers whose data draws random numbers or streams. A pass is 6 steps on two workers, and 11 or 12 on one."""

import random

import datasets
import numpy
import torch
from transformers import DataCollatorForLanguageModeling

from harness.jobs.recipes import LENGTH, VOCABULARY, build, rows, tokenizer

WORKERS = {"dataloader_num_workers": 2}
PERSISTENT = {**WORKERS, "dataloader_persistent_workers": True}


def masking(seed=None):
    words = tokenizer()
    words.mask_token = "[BOS]"
    return {"data_collator": DataCollatorForLanguageModeling(words, mlm_probability=0.5, seed=seed)}


class Augmenting(torch.utils.data.Dataset):
    """Draws from each global generator, from one of its own, and from one that it makes on first use."""

    def __init__(self):
        self.rows, self.own, self.late = rows(), random.Random(0), None

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        if self.late is None:
            self.late = numpy.random.default_rng(getattr(torch.utils.data.get_worker_info(), "seed", 0))
        draws = [random.random(), numpy.random.rand(), torch.rand(()).item(), self.own.random(), self.late.random()]
        ids = self.rows[index]["input_ids"].clone()
        ids[: len(draws)] = torch.tensor([3 + int(draw * (VOCABULARY - 3)) for draw in draws])
        return {"input_ids": ids, "labels": ids}


def stream(count=43, shard_rows=12, on_read=None):
    """Its last batch is short. `on_read` hears of each row that is read from a shard."""

    def read(starts):
        for start in starts:
            for number in range(start, min(start + shard_rows, count)):
                if on_read:
                    on_read()
                yield {"number": number}

    def tokenize(row):
        ids = numpy.random.default_rng(row["number"]).integers(3, VOCABULARY, LENGTH).tolist()
        return {"input_ids": ids, "labels": ids}

    source = datasets.IterableDataset.from_generator(read, gen_kwargs={"starts": list(range(0, count, shard_rows))})
    return source.map(tokenize, remove_columns="number")


def recipe(data=rows, extras=dict, **settings):
    def make(max_steps=12, save_steps=4, **changes):
        steps = {"max_steps": max_steps, "save_steps": save_steps}
        return build(data=data(), extras=extras(), **steps, **settings | changes)

    return make


def shuffled_stream():
    return stream().shuffle(seed=0, buffer_size=8)


RECIPES = {
    "masking": recipe(extras=masking),
    "masking with a seed": recipe(extras=lambda: masking(seed=1)),
    "augmenting": recipe(Augmenting),
    "masking with a seed in workers": recipe(extras=lambda: masking(seed=1), **WORKERS),
    "augmenting in workers": recipe(Augmenting, masking, **WORKERS),
    "augmenting in persistent workers": recipe(Augmenting, lambda: masking(seed=1), **PERSISTENT),
    "stream": recipe(stream, masking),
    "stream in workers": recipe(lambda: stream(44), masking, **WORKERS),
    "stream in persistent workers": recipe(lambda: stream(44), masking, **PERSISTENT),
    "shuffled stream": recipe(shuffled_stream, masking),
}
