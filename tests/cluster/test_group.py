"""The coordinator, with threads as ranks on a real TCPStore."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from torch.distributed import TCPStore

from ray_ckpt_bridge import CoordinationError, StorageError
from ray_ckpt_bridge.cluster.group import Group
from ray_ckpt_bridge.upstream.tcpstore_api import OlderStore


@pytest.fixture
def server():
    return TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


@pytest.fixture(params=[lambda client: client, OlderStore], ids=["torch", "older"])
def on_ranks(server, request):
    def run_all(size, work, timeout=30):
        def run(rank):
            client = TCPStore("127.0.0.1", server.port, is_master=False, timeout=timedelta(seconds=30))
            try:
                return work(Group(request.param(client), "test", rank, size, timeout))
            except Exception as error:
                return error

        with ThreadPoolExecutor(size) as pool:
            return list(pool.map(run, range(size)))

    return run_all


def test_each_rank_gets_its_own_answer_and_no_key_stays(server, on_ranks):
    def work(group):
        mine = group.scatter("square", group.rank, lambda values: [value**2 for value in values])
        firsts = tuple(group.first_answer(str(step), group.rank) for step in range(100))
        return mine, group.agree("add", mine, sum), firsts

    # Where the count of beats and the place for a failure are made.
    on_ranks(1, lambda group: group.keep_alive())
    before = server.num_keys()
    answers = on_ranks(4, work)

    assert [answer[:2] for answer in answers] == [(0, 14), (1, 14), (4, 14), (9, 14)]
    assert len({answer[2] for answer in answers}) == 1
    assert server.num_keys() == before


def test_an_error_on_one_rank_is_raised_on_all_with_its_type_and_origin(on_ranks):
    def work(group):
        with group.together():
            if group.rank == 2:
                raise StorageError("no bucket")
        group.agree("go on")

    errors = on_ranks(3, work)
    assert [type(error) for error in errors] == [StorageError] * 3
    assert str(errors[0]) == str(errors[1]) == "no bucket [rank 2]"


def test_a_deadline_names_who_is_missing_on_every_rank_that_came(on_ranks):
    errors = on_ranks(4, lambda group: group.rank in (1, 3) or group.agree("save"), timeout=0.5)
    assert all("Rank 1, 3 did not come to save" in str(errors[rank]) for rank in (0, 2))


def test_a_rank_that_is_at_work_is_waited_for_past_the_deadline(on_ranks):
    def work(group):
        for _ in range(60 * group.rank):
            time.sleep(0.05)
            group.keep_alive()
        return group.agree("commit", "done")

    assert on_ranks(2, work, timeout=1.5) == ["done", "done"]


def test_ranks_that_come_for_different_things_are_told_so(on_ranks):
    errors = on_ranks(2, lambda group: group.agree(["save", "export"][group.rank]))
    assert all("Rank 0 came to save, but rank 1 came to export" in str(error) for error in errors)


def test_the_death_of_rank_0_ends_the_wait():
    server = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    group = Group(TCPStore("127.0.0.1", server.port, is_master=False), "test", 1, 2, 600)
    del server
    with pytest.raises(CoordinationError, match="lost its connection to rank 0"):
        group.agree("save")
