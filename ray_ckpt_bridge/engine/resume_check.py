"""Every resume checks itself: what was loaded against what was saved, and the next steps against their first run."""

import gzip
import json
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy

from ..cluster.group import Group
from ..cluster.run import Run
from ..core import divergence
from ..core.divergence import Difference, Step
from ..core.errors import BridgeError, DamagedCheckpointError, ResumeError
from ..core.log import logger
from ..core.manifest import MIB
from ..core.units import some
from ..state.step_probe import StepProbe
from ..store.transfer.remote import Remote
from ..store.transfer.retry import Retrier
from .background import Background
from .parts import Job

STEPS = 3  # a wrong update shows in the next loss, and a wrong buffer of batches may take one more
Record = Callable[[str, Callable[[], bytes | None]], None]  # adds a small file to a save, in the background


class ResumeCheck:
    """All ranks call each method. A framework shows `probe` each batch and loss, for as long as there is one."""

    def __init__(self, run: Run, group: Group, background: Background, job: Job, *, raises: bool) -> None:
        self._run, self._group, self._background = run, group, background
        self._make_probe, self._cause_of, self._raises = job.probe, job.cause_of, raises
        self.probe: StepProbe | None = None
        self._key = f".next-steps-{group.rank}.json.gz"
        self._recording: tuple[Record, list[Step]] | None = None  # for the latest save, with the steps since
        self._is_for_a_checkpoint = False
        self._resumed_at = 0
        self._expected: list[Step | None] = []  # still to come; None where only other ranks have a record
        self._repeated: list[Step] = []  # and not yet compared
        self._equal: list[str] = []  # the objects that were loaded as they were saved
        self._compared, self._was_loaded_wrongly = 0, False
        self._rounding: str | None = None

    def saved(self, name: str) -> None:
        def record(file: str, content: Callable[[], bytes | None]) -> None:
            self._background.after_the_commit(partial(self._write, name, file, content))

        self._recording, self._is_for_a_checkpoint, self.probe = (record, []), True, self._make_probe()

    def took_a_snapshot(self, record: Record) -> None:
        """A checkpoint's record and a comparison go on, and this snapshot then has none."""
        if not (self._expected or (self._recording and self._is_for_a_checkpoint)):
            self._recording, self._is_for_a_checkpoint, self.probe = (record, []), False, self._make_probe()

    def loaded(self, found: dict[str, str | None]) -> None:
        """`found` is from `Part.differences`."""

        def decide(answers: list[dict[str, str]]) -> str | None:
            self._equal += [name for name in found if not any(name in each for each in answers)]
            if not (places := sorted({place for each in answers for place in each.values()})):
                return None
            ranks = [rank for rank, each in enumerate(answers) if each]
            problem = (
                f"The resumed run diverged before its first step: on rank {some(ranks)}, {some(places)} was loaded "
                "with other values than were saved. Check that its load_state_dict takes all that its state_dict "
                "gives, and that nothing changes it while it loads."
            )
            self._conclude("diverged", problem)
            return problem

        different = {name: place for name, place in found.items() if place}
        if problem := self._group.agree("compare what was loaded", different, decide):
            self._was_loaded_wrongly = True
            self._raise_if_asked(problem)

    def _raise_if_asked(self, problem: str) -> None:
        if self._raises:
            raise ResumeError(f'{problem} To go on regardless, set on_divergence="warn".')

    def resumed(self, folder: Remote, step: int, obstacle: str | None) -> None:
        """Just before the first step. `obstacle` is rank 0's reason why the steps are bound to differ, if any."""
        if self._equal and not self._was_loaded_wrongly:
            logger.info(f"Loaded as saved: {some([*dict.fromkeys(self._equal)], 12)}.")
        with self._group.together():
            mine: list[Step | None] = [*_read(folder, self._key)]

        def decide(answers: list[Any]) -> int:
            count = 0 if obstacle else max(answers)
            if not count:
                why = obstacle or "no step after it was recorded"
                self._conclude("unchecked", f"The resume from step {step} has nothing to be compared with: {why}.")
            return count

        if count := self._group.agree("read the record of the next steps", len(mine), decide):
            self._resumed_at, self._expected = step, [*mine, *[None] * (count - len(mine))]
            self.probe = self._make_probe()

    def step_ended(self) -> None:
        """Any rank may call it alone."""
        if not (self.probe and self.probe.saw_work):
            return
        step = self.probe.end_step()
        if self._recording:
            record, steps = self._recording
            steps.append(step)
            record(self._key, partial(_packed_if_latest, steps, len(steps)))
            if len(steps) == STEPS:
                self._recording = None
        if len(self._repeated) < len(self._expected):
            self._repeated.append(step)
        if not self._recording and len(self._repeated) == len(self._expected):
            self.probe = None

    def compare(self) -> None:
        """The steps that have been repeated since the last call."""
        if self._expected:
            for _ in range(self._group.agree("count the repeated steps", len(self._repeated), min)):
                if self._expected:
                    self._compare(self._expected.pop(0), self._repeated.pop(0))
            if not (self._expected or self._recording):
                self.probe, self._repeated = None, []

    def close(self) -> None:
        self.compare()
        if self._expected:
            self._expected = []
            self._say_they_repeated()

    def _write(self, name: str, file: str, content: Callable[[], bytes | None]) -> None:
        if data := content():
            remote = self._run.store(None).remote.below(name)
            with suppress(BridgeError):
                Remote(remote.backend, Retrier(2)).write(file, data)

    def _compare(self, first: Step | None, again: Step) -> None:
        self._compared += 1
        step = self._resumed_at + self._compared

        def first_cause(found: list[Any]) -> str | None:
            by_rank = {rank: Difference(*each) for rank, each in enumerate(found) if each}
            if not by_rank:
                return None
            worst = min(by_rank.values(), key=lambda each: (each.is_rounding, divergence.KINDS.index(each.kind)))
            ranks = [rank for rank, each in by_rank.items() if each[::2] == worst[::2]]
            what = f"step {step}, on rank {some(ranks)}, first in its {worst.kind} ({worst.detail})"
            if worst.is_rounding:
                self._rounding = self._rounding or what
                return None
            cause = self._cause_of(worst.kind) or f"{divergence.CAUSES[worst.kind]} docs/state.md says more."
            cause = "What was loaded had differed already." if self._was_loaded_wrongly else cause
            problem = f"The resumed run diverged from the first at {what}. {cause}"
            self._conclude("diverged", problem)
            return problem

        if problem := self._group.agree(
            f"compare step {step}", first and divergence.compare(first, again), first_cause
        ):
            self._expected = []
            self._raise_if_asked(problem)
        elif not self._expected:
            self._say_they_repeated()

    def _say_they_repeated(self) -> None:
        first, last = self._resumed_at + 1, self._resumed_at + self._compared
        steps = f"Steps {first} to {last}" if last > first else f"Step {first}"
        if self._was_loaded_wrongly:
            return
        if not self._compared:
            self._conclude("unchecked", f"The resume from step {last} was not compared, as no step was seen after it.")
        elif self._rounding:
            self._conclude("close", f"{steps} repeated up to rounding, which began at {self._rounding}.")
        else:
            self._conclude(
                "exact", f"{steps} repeated exactly in their batches, losses, rates and a sample of weights."
            )

    def _conclude(self, outcome: str, message: str) -> None:
        if self._group.rank == 0:
            self._run.events.emit("resume_check", message, warning=outcome == "diverged", outcome=outcome)


def _packed_if_latest(steps: list[Step], count: int) -> bytes | None:
    """None if a later write, with more steps, is waiting."""
    return _packed(steps[:count]) if count == len(steps) else None


def _packed(steps: list[Step]) -> bytes:
    """Printing the weights as decimals would hold the interpreter for longer than sampling them does."""
    rows = [{**step._asdict(), "weights": numpy.array(step.weights, "<f8").tobytes().hex()} for step in steps]
    return gzip.compress(json.dumps(rows).encode(), 1)


def _read(folder: Remote, key: str) -> list[Step]:
    """A damaged record costs only the comparison."""

    def parse(data: bytes, where: str) -> list[Step]:
        try:
            return [
                Step(**{**row, "weights": numpy.frombuffer(bytes.fromhex(row["weights"]), "<f8").tolist()})
                for row in json.loads(gzip.decompress(data))
                if "tensors" in row  # release 0.1.0 digested batches and chose weights in another way
            ]
        except (OSError, EOFError, zlib.error, ValueError, TypeError, KeyError):
            raise DamagedCheckpointError(where) from None

    with suppress(DamagedCheckpointError):
        return folder.load(key, MIB, parse) or []
    return []
