"""The IDs that a checkpoint holds of a Ray Data shard."""

from types import SimpleNamespace

import pyarrow as pa
import pytest

from ray_ckpt_bridge.cluster.ray import shards

GENERATED = pa.struct([("file", pa.dictionary(pa.int32(), pa.int32())), ("row", pa.int32())])
KINDS = {
    "numbers": lambda number: pa.array([number]),
    "text": lambda number: pa.array([str(number)]),
    "generated": lambda number: pa.array([{"file": number, "row": number}], GENERATED),
}


def shard(rank, size):
    made = shards.Shard(SimpleNamespace(rank=rank, size=size), "../train", "id")
    made.is_used = True
    return made


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("size", [1, 2, 4])
def test_any_number_of_ranks_share_out_the_ids_of_the_latest_pass_and_add_to_them(tmp_path, kind, size):
    for rank in range(3):
        before = shard(rank, 3)
        before._note(0, pa.chunked_array([kind(100)]))
        before._note(1, pa.chunked_array([kind(rank)]))
        before.save(tmp_path)
    assert shards.are_recorded_in(tmp_path)

    held = []
    for rank in range(size):
        after = shard(rank, size)
        assert after.load(tmp_path, first_stage=True)
        after._note(1, pa.chunked_array([kind(3 + rank)]))
        held += after._table()["id"].to_pylist()

    assert sorted(held, key=str) == [kind(number)[0].as_py() for number in range(3 + size)]


def test_a_shard_that_has_given_nothing_is_recorded_as_such(tmp_path):
    assert not shard(0, 1).load(tmp_path, first_stage=True)
    shard(0, 1).save(tmp_path)
    after = shard(0, 1)
    assert after.load(tmp_path, first_stage=True)
    assert len(after._table()) == 0
