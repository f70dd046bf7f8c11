"""Fails when a stream that is taken to seek no longer does, or when `datasets` renames its iterables."""

from itertools import islice

import datasets
import datasets.distributed
import pytest

from ray_ckpt_bridge.upstream import datasets_api


def generated(first=0):
    def read(starts):
        for start in starts:
            yield from ({"n": number, "other": 0} for number in range(start, start + 7))

    return datasets.IterableDataset.from_generator(read, gen_kwargs={"starts": [first, first + 7, first + 14]})


def arrow(first=0):
    return datasets.Dataset.from_dict({"n": range(first, first + 21), "other": [0] * 21}).to_iterable_dataset(3)


def packed(rows):
    return {"n": rows["n"][::2], "other": rows["other"][::2]}


TRANSFORMS = {
    "source": lambda make: make(),
    "map": lambda make: make().map(lambda row, index: {"n": row["n"] + index}, with_indices=True),
    "batched map": lambda make: make().map(packed, batched=True, batch_size=5),
    "arrow map": lambda make: (
        make().with_format("arrow").map(lambda rows: rows, batched=True, batch_size=5).with_format(None)
    ),
    "filter": lambda make: make().filter(lambda row: row["n"] % 3),
    "batched filter": lambda make: make().filter(
        lambda rows: [n % 3 > 0 for n in rows["n"]], batched=True, batch_size=5
    ),
    "columns": lambda make: make().select_columns("n"),
    "format": lambda make: make().with_format("numpy"),
    "skip": lambda make: make().skip(4),
    "take": lambda make: make().take(15),
    "node": lambda make: datasets.distributed.split_dataset_by_node(make(), 1, 2),
    "concatenate": lambda make: datasets.concatenate_datasets([make(), make(100)]),
    "interleave": lambda make: datasets.interleave_datasets([make(), make(100)]),
    "mix": lambda make: datasets.interleave_datasets([make(), make(100)], [0.3, 0.7], seed=0),
}


def numbers(rows):
    return [int(row["n"]) for row in rows]


@pytest.mark.parametrize("source", [generated, arrow])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_stream_goes_on_from_every_row(transform, source):
    stream = TRANSFORMS[transform](source)
    whole = numbers(stream)
    assert datasets_api.can_seek(stream)
    for taken in range(1, len(whole) + 1):
        list(islice(iter(stream), taken))
        stream.load_state_dict(stream.state_dict())
        assert numbers(stream) == whole[taken:]
        datasets_api.forget_seek(stream)
    assert numbers(stream) == whole


def test_a_shuffle_anywhere_in_a_stream_is_replayed():
    shuffled = generated().shuffle(seed=0, buffer_size=4)
    assert not datasets_api.can_seek(shuffled.map(lambda row: row))
    assert not datasets_api.can_seek(datasets.interleave_datasets([generated(), shuffled]))
    assert not datasets_api.can_seek(iter([]))
