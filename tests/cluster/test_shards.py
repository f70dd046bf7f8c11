"""The digests of a Ray Data shard's rows, their record, and how the remaining rows are divided."""

import datetime
import decimal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy
import pandas
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ray.data.block import BlockAccessor

from ray_ckpt_bridge.cluster.ray import shards
from ray_ckpt_bridge.cluster.ray.rows import balancing, digests, record
from ray_ckpt_bridge.upstream import ray_data_api
from ray_ckpt_bridge.upstream.patching import patched

GENERATED = pa.struct([("file", pa.dictionary(pa.int32(), pa.string())), ("row", pa.int32())])
COLUMNS = {
    "numbers": pa.array([0, -1, 2**62, 2**62 + 1, None]),
    "floats": pa.array([0.0, 0.5, float("inf"), None], pa.float32()),
    "flags": pa.array([True, None, False]),
    "text": pa.array(["", "a", "ab", None, "é"]),
    "lists": pa.array([[], [0], [None], [1, 2], [2, 1], None]),
    "lists of flags": pa.array([[], [True], [False], [False, None]]),
    "nested lists": pa.array([[[1], [2, 3]], [[1, 2], [3]], [[]], []]),
    "fixed lists": pa.array([[1, 2], None, [2, 1]], pa.list_(pa.int8(), 2)),
    "messages": pa.array([[{"role": "a", "text": "b"}], [{"role": "b", "text": "a"}], [{"role": "a"}]]),
    "maps": pa.array([[("a", 1)], [("a", 2)], []], pa.map_(pa.string(), pa.int8())),
    "times": pa.array([datetime.datetime(2020, 1, 1), None, datetime.datetime(2020, 1, 2)]),
    "dates": pa.array([datetime.date(2020, 1, 1), datetime.date(2020, 1, 2)]),
    "decimals": pa.array([decimal.Decimal("1.5"), None, decimal.Decimal("2.5")]),
    "generated": pa.array([{"file": "a", "row": 0}, {"file": "b", "row": 0}, {"file": "a", "row": 1}], GENERATED),
}


def of(block):
    return digests.of_block(block).tolist()


def block_of(**columns):
    return BlockAccessor.batch_to_block(columns)


@pytest.mark.parametrize("column", COLUMNS.values(), ids=COLUMNS)
def test_rows_that_differ_have_other_digests_wherever_they_lie(column):
    table = pa.table({"x": column})
    whole = of(table)
    assert len(set(whole)) == len(column)
    assert [of(table.slice(at, 1))[0] for at in range(len(table))] == whole
    assert of(pa.concat_tables([table.slice(1), table.take([0])])) == [*whole[1:], whole[0]]


def test_a_digest_does_not_depend_on_the_format_or_the_order_of_the_columns():
    columns = {"n": [1, None], "text": ["a", "b"], "tokens": [numpy.arange(2), numpy.arange(3)]}
    assert of(pandas.DataFrame(columns)) == of(pa.table(dict(reversed(columns.items())))) == of(block_of(**columns))
    assert of(pa.table({"a": [1], "b": [2]})) != of(pa.table({"a": [2], "b": [1]}))


def test_a_digest_stays_when_ray_joins_blocks_of_other_types_and_shapes():
    blocks = [
        block_of(n=numpy.array([1, 2]), image=numpy.arange(8).reshape(2, 2, 2)),
        block_of(n=numpy.array([0.5]), image=numpy.arange(6).reshape(1, 2, 3), extra=["x"]),
    ]
    assert of(ray_data_api.joined((block, 0, len(block)) for block in blocks)) == of(blocks[0]) + of(blocks[1])


def test_digests_are_those_that_checkpoints_hold():
    assert of(pa.table({"n": [1], "text": ["a"], "tokens": [[1, 2]]})) == [0x79A0667D8F01BC4B]


def numbers(*values):
    return numpy.array(values, digests.DIGEST)


def save(folder, size, untrained=0, **facts):
    for rank in range(size):
        now = record.Pass(**{"number": 2, "is_open": True, **facts})
        now.add(numbers(rank, rank))
        now.add(numbers(10 + rank))
        now.save(folder, rank, size, untrained)


@pytest.mark.parametrize("size", [1, 2, 3, 6])
def test_any_number_of_ranks_share_out_a_record(tmp_path, size):
    save(tmp_path, 3, is_ordered=True)
    loaded = [record.load(tmp_path, rank, size) for rank in range(size)]
    assert sorted(row for each in loaded for row in each.rows) == [0, 0, 1, 1, 2, 2, 10, 11, 12]
    assert {(each.number, each.batches, each.is_ordered) for each in loaded} == {(2, 6 // size, size == 3)}


def test_each_rank_of_an_unsplit_dataset_goes_on_from_one_ranks_record(tmp_path):
    save(tmp_path, 2, is_split=False)
    assert [[*record.load(tmp_path, rank, 3).rows] for rank in range(3)] == [[0, 0, 10], [1, 1, 11], [0, 0, 10]]


@pytest.mark.parametrize(("untrained", "expected"), [(0, (False, 2, 0, [])), (1, (True, 1, 1, [0, 0]))])
def test_a_pass_that_ran_out_is_open_only_while_it_has_untrained_batches(tmp_path, untrained, expected):
    save(tmp_path, 1, untrained, is_open=False)
    loaded = record.load(tmp_path, 0, 1)
    assert (loaded.is_open, loaded.number, loaded.batches, [*loaded.rows]) == expected


def test_what_one_rank_lacks_holds_for_all(tmp_path):
    save(tmp_path, 2)
    record.Pass(2, is_open=True, obstacle="too many").save(tmp_path, 1, 2, 0)
    assert record.load(tmp_path, 0, 2).obstacle == "too many"
    record.Pass(3).save(tmp_path, 1, 2, 0)
    assert record.load(tmp_path, 0, 2) is None
    (tmp_path / "1.digests").unlink()
    assert record.load(tmp_path, 0, 2) is None


@pytest.mark.parametrize("ids", [COLUMNS["generated"], COLUMNS["text"], pa.nulls(0)], ids=["generated", "text", "none"])
def test_the_ids_that_release_bf25e56_stored_are_read_as_digests(tmp_path, ids):
    (folder := tmp_path / "_state/rows/train").mkdir(parents=True)
    table = pa.table({"id": ids})
    for rank, part in enumerate([table.slice(0, 1), table.slice(1)]):
        with pa.ipc.new_file(str(folder / f"4-{rank}.arrow"), table.schema) as file:
            file.write(part)
    loaded = record.load(folder, 0, 1)
    assert (loaded.number, loaded.is_open, loaded.column, [*loaded.rows]) == (4, len(ids) > 0, "id", of(table))
    assert shards.are_recorded_in(tmp_path)


def balance(blocks, given, is_split):
    """Each rank's blocks, and how many given rows were not met."""
    balancer = balancing.Balancer(len(blocks), is_split)

    def table(rows):
        return pa.table({"x": pa.array(rows, pa.int64())})

    def read(rank):
        reader = balancing.BalancedReader(lambda method, *args: getattr(balancer, method)(rank, *args), None)
        balancer.join(rank, digests.of_table(table(given[rank])))
        return [block["x"].to_pylist() for block in reader.filter(map(table, blocks[rank]))], reader.unmet

    with patched(balancing, ray=Objects), ThreadPoolExecutor(len(blocks)) as threads:
        shares, unmet = zip(*threads.map(read, range(len(blocks))), strict=True)
    assert len({tuple(map(len, share)) for share in shares}) == len(set(unmet)) == 1
    return shares, unmet[0]


class Objects:
    put = get = staticmethod(lambda block: block)


def counted(lists):
    return Counter(row for rows in lists for row in rows)


SOME = st.lists(st.integers(0, 9), max_size=8)
RANKS = st.lists(st.tuples(st.lists(SOME, max_size=4), SOME), min_size=1, max_size=4)


@settings(deadline=None, max_examples=60)
@given(RANKS)
def test_the_ranks_share_the_rows_that_are_left_evenly(ranks):
    blocks, taken = zip(*ranks, strict=True)
    shares, unmet = balance(blocks, taken, is_split=True)
    rows, assigned = (sum(map(counted, each), Counter()) for each in (blocks, shares))
    left = rows - counted(taken)
    assert assigned <= left
    assert left.total() - assigned.total() < len(ranks)
    assert unmet == (counted(taken) - rows).total()


@settings(deadline=None, max_examples=60)
@given(RANKS)
def test_ranks_that_read_the_whole_dataset_keep_their_own_rows_and_end_together(ranks):
    blocks, taken = zip(*ranks, strict=True)
    shares, _ = balance(blocks, taken, is_split=False)
    left = [counted(own) - Counter(rows) for own, rows in ranks]
    assert all(counted(share) <= own for share, own in zip(shares, left, strict=True))
    assert counted(shares[0]).total() == min(own.total() for own in left)
