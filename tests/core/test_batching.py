import json
from dataclasses import asdict

from hypothesis import given, settings
from hypothesis import strategies as st

from ray_ckpt_bridge.core.batching import Batching, ElasticBatchSampler, Position, Split

SPLITS = st.builds(Split, st.integers(1, 4), st.integers(1, 4), st.integers(1, 5))


@settings(derandomize=True, max_examples=300, deadline=None)
@given(SPLITS, st.integers(20, 90), st.lists(st.tuples(SPLITS, st.integers(1, 7)), min_size=1, max_size=6))
def test_any_series_of_splits_trains_each_row_once_an_epoch_and_ends_with_the_data(first, rows, jobs):
    length = first.epoch_rows(rows, drop_last=False)
    batching, step, trained = Batching.of(first), 0, {0: [], 1: []}
    for given_split, steps in [*jobs, (first, 1000)]:
        batching = batching.for_job(given_split, step, length, new_max_steps=False)
        batching = Batching.from_json(json.loads(json.dumps(asdict(batching))))
        now, last = batching.now, batching.step_at(batching.goal(-1, 2, length), length)
        for step in range(step + 1, min(step + steps, last) + 1):  # noqa: B020
            epoch, at = batching.position(step - 1, length)
            samplers = [
                ElasticBatchSampler(range(rows), length, now.rows, rank, now.replicas) for rank in range(now.replicas)
            ]
            for sampler in samplers:
                sampler.start = batching.begins_at(epoch)
            rounds = list(zip(*samplers, strict=True))
            assert len(rounds) == len(samplers[0])
            mine = rounds[(at - samplers[0].start) // (now.rows * now.replicas) :][: now.accumulation]
            assert all(len({*map(len, batches)}) == 1 and batches[0] for batches in mine)
            trained[epoch] += [row for batches in mine for batch in batches for row in batch]
    assert batching.position(step, length) == Position(2, 0)
    for seen in trained.values():
        assert seen[:rows] == list(range(rows))
        assert length <= len(seen) < length + 5


def test_the_batch_that_was_meant_comes_back_with_its_workers():
    start = Batching.of(Split(2, 2, 2))
    on_three = start.for_job(Split(2, 2, 3), 3, None, new_max_steps=False)
    assert on_three.now == Split(2, 1, 3)
    assert on_three.for_job(Split(2, 2, 1), 6, None, new_max_steps=False).now == Split(2, 4, 1)


def test_max_steps_counts_the_batch_that_it_was_set_with():
    start, doubled = Batching.of(Split(2, 2, 2)), Split(4, 2, 2)
    for max_steps, is_new in ((1000, False), (500, True)):
        batching = start.for_job(doubled, 500, None, new_max_steps=is_new)
        assert batching.step_at(batching.goal(max_steps, 3, None), None) == 750
