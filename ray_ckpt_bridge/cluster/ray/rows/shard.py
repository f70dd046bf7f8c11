"""Record each pass over a shard, and after a resume give what the saved pass had left."""

import threading
import time
from collections.abc import Iterator
from contextlib import closing, nullcontext
from functools import partial
from itertools import chain, count, islice
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy
import ray

from ....core import layouts
from ....core.errors import ConfigurationError
from ....core.log import logger
from ....upstream import ray_data_api
from ....upstream.ray_data_api import Batches
from ...group import Group
from ...run import Run, keeping_random_state
from . import balancing, digests, record
from .record import Pass

MAX_ROWS = 20_000_000  # that all ranks record of a pass, unless the job has named a column of IDs
SAMPLE_ROWS = 256
_HARM = "In this pass some rows may be trained on twice and others never"
_NAME_IDS = "name a column of IDs in DataConfig(dataset_checkpoint_configs={name: DatasetCheckpointConfig(id_column)})"


class Shard:
    def __init__(self, run: Run, name: str) -> None:
        self._run, self._host, self._name = run, run.host, name
        self.untrained = 0  # the latest batches that a save is not to count as given
        self._pass = Pass()
        self._is_loaded = False  # whether `_pass` is a checkpoint's, and has not been read since
        self._is_lost = False  # whether that checkpoint had no record
        self._was_peeked_at = False
        self._resumes = count()
        self._balancer: Any = None

    @property
    def is_in_a_pass(self) -> bool:
        return self._pass.is_open and not self._is_loaded

    def _within(self, folder: Path) -> Path:
        return folder / layouts.ROW_IDS / quote(self._name, safe="").replace(".", "%2E")

    def save(self, folder: Path) -> None:
        self._pass.save(self._within(folder), self._host.rank, self._host.size, self.untrained)

    def load(self, folder: Path | None) -> bool:
        """Whether the checkpoint has a record of this shard."""
        saved = folder and record.load(self._within(folder), self._host.rank, self._host.size)
        if saved or self._is_loaded:
            self._pass = saved or Pass()
        self._is_loaded, self._is_lost, self._was_peeked_at = bool(saved), bool(folder and not saved), False
        return bool(saved)

    def skip(self, batches: int) -> None:
        """After a `load` that found no record: the next pass skips that many batches."""
        self._pass = Pass(is_open=batches > 0, batches=batches, obstacle="the checkpoint has no record of them")
        self._is_loaded, self._is_lost = True, False

    def forget_pass(self) -> None:
        """The next pass is a whole one, also after a resume from a save that comes before it."""
        self._pass = Pass(self._pass.number + self._pass.is_open, is_ordered=self._pass.is_ordered)
        self.untrained, self._is_lost, self._was_peeked_at = 0, False, False

    def read(self, iterable: Any) -> Iterator[Any]:
        """One pass."""
        is_resumed = self._is_loaded and self._pass.is_open
        with keeping_random_state():
            now = self._begin(iterable)
        try:
            with keeping_random_state():
                batches = self._resume(iterable, now) if is_resumed else self._batches(iterable, now)
            with closing(batches):
                for batch, rows in batches:
                    now.add(rows)
                    self._was_peeked_at = is_resumed and len(now.sizes) == 1
                    yield batch
                    if self._is_loaded:
                        raise ConfigurationError(
                            f"A pass over the shard {self._name!r} began before the resume, and cannot be moved. "
                            "Begin it after train() or resume()."
                        )
            self._was_peeked_at = False
        finally:
            now.is_open, now.number = False, now.number + 1

    def _begin(self, iterable: Any) -> Pass:
        iterator, is_loaded = ray_data_api.iterator_of(iterable), self._is_loaded
        is_split, column = ray_data_api.is_split(iterator), self._host.id_columns().get(self._name)
        if self._is_lost:
            self._warn(f"The checkpoint has no record of the rows that the shard {self._name!r} had given. {_HARM}.")
        if self._was_peeked_at:
            self._warn(
                f"The resumed pass over the shard {self._name!r} was left after one batch, and a whole one begins. "
                "If that was only a look at the data, rows are repeated: take it before train() or resume()."
            )
        if not (is_loaded and self._pass.is_open):
            self.forget_pass()
            self._pass.is_open, self._pass.is_ordered = True, True
            self._pass.is_split, self._pass.column = is_split, column
        now, self._is_loaded, self.untrained = self._pass, False, 0
        if not ray_data_api.shows_rows(iterator):
            now.obstacle = "recording them needs Ray 2.61 or newer, and a shard of its own DataConfig"
            return now
        if (now.is_split, now.column) != (is_split, column):
            now.obstacle = now.obstacle or "the job's DataConfig has changed"
        now.is_ordered = now.is_ordered and ray_data_api.has_a_fixed_order(iterable)
        if is_loaded:
            self._set_number(iterator, now)
        return now

    def _set_number(self, iterator: Any, now: Pass) -> None:
        if self._host.rank == 0 or not ray_data_api.is_split(iterator):
            ray_data_api.set_pass_number(iterator, now.number)

    def _batches(self, iterable: Any, now: Pass, block_filter: Any = None) -> Batches:
        def digest(block: Any) -> numpy.ndarray | None:
            if not (now.obstacle or now.column) and len(now.rows) > MAX_ROWS // self._host.size:
                now.obstacle = f"a pass records at most {MAX_ROWS:,} rows, unless you {_NAME_IDS}"
            try:
                return None if now.obstacle else digests.of_block(block)
            except Exception as error:  # no reason to stop training
                now.obstacle = f"they have no form in Arrow ({type(error).__name__}), unless you {_NAME_IDS}"
                return None

        return ray_data_api.batches(iterable, digest, block_filter)

    # The rest of a saved pass.

    def _resume(self, iterable: Any, now: Pass) -> Batches:
        iterator = ray_data_api.iterator_of(iterable)
        if not now.obstacle:
            group, done = self._run.group(name=f"rows/{self._name}/{next(self._resumes)}"), threading.Event()
            group.keep_alive_while_changing(time.monotonic, done)
            try:
                with group.together():
                    if group.agree("compare the order of the rows", now.is_ordered, all):
                        if batches := self._replay(group, iterable, now):
                            return batches
                        self._set_number(iterator, now)
                    now.is_ordered = False
                    if now.column or group.decide("sample the dataset", partial(_gives_the_same_rows, iterator)):
                        return self._leave_out(
                            iterable, now, group.decide("start the balancer", partial(self._start_balancer, now))
                        )
            finally:
                done.set()
            now.obstacle = f"the dataset gives other rows on each run, as after a random transform. You can {_NAME_IDS}"
        self._warn(
            f"The shard {self._name!r} skips {now.batches} batches by count. {_HARM}, unless every shuffle is seeded "
            f"and preserve_order is set. The rows that it had given cannot be recognised: {now.obstacle}."
        )
        batches = self._batches(iterable, now)
        for _ in islice(batches, now.batches):
            pass
        return batches

    def _replay(self, group: Group, iterable: Any, now: Pass) -> Batches | None:
        """Read the given batches again, for as long as all ranks get the same rows as they did."""
        batches, given = self._batches(iterable, now), numpy.array(now.rows, digests.DIGEST)
        stride, is_same = 1, True
        while True:
            for _ in range(stride):
                if is_same and len(given):
                    rows = next(batches, (None, None))[1]
                    is_same = rows is not None and numpy.array_equal(rows, given[: len(rows)])
                    given = given[0 if rows is None else len(rows) :]
            all_same, all_there = group.agree("read the pass again", [is_same, not len(given)], _each_for_all)
            if not all_same:
                batches.close()
                return None
            if all_there:
                return batches
            stride = min(2 * stride, 64)

    def _start_balancer(self, now: Pass) -> str:
        name, self._balancer = balancing.start(self._host.size, now.is_split)
        return name

    def _leave_out(self, iterable: Any, now: Pass, name: str) -> Batches:
        balancer, rank, iterator = ray.get_actor(name), self._host.rank, ray_data_api.iterator_of(iterable)

        def ask(method: str, *args: Any) -> Any:
            return ray.get(getattr(balancer, method).remote(rank, *args))

        def block_filter(blocks: Iterator[Any]) -> Iterator[Any]:
            with ray_data_api.keeping_the_remainder(iterator) if now.is_split and rank == 0 else nullcontext():
                blocks = chain([*islice(blocks, 1)], blocks)
            yield from reader.filter(blocks)

        ask("join", numpy.array(now.rows, digests.DIGEST))
        reader = balancing.BalancedReader(ask, now.column)
        yield from self._batches(iterable, now, block_filter)
        if reader.unmet:
            self._warn(
                f"{reader.unmet:,} rows that the shard {self._name!r} had given before the resume did not come again. "
                "If they came in another form, as after a random transform, this pass has trained on them twice. To "
                f"have them recognised, {_NAME_IDS}."
            )

    def _warn(self, message: str) -> None:
        if self._host.rank == 0:
            logger.warning(message)


def _each_for_all(answers: list[list[bool]]) -> list[bool]:
    return [*map(all, zip(*answers, strict=True))]


def _gives_the_same_rows(iterator: Any) -> bool:
    try:
        samples = ray_data_api.sample_twice(iterator, SAMPLE_ROWS)
    except Exception as error:  # a transform may need all rows; the end of the pass then tells
        logger.info(f"Could not run the dataset on a sample ({type(error).__name__}), to see if its rows are random.")
        return True
    return len({numpy.sort(digests.concatenated(map(digests.of_block, blocks))).tobytes() for blocks in samples}) <= 1
