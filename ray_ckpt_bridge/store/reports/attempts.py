"""A run's attempts, pieced together from its history, and from its checkpoints where the history is silent."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...core import names, scores
from ...core.names import Claim
from ..catalog import StoredCheckpoint
from ..records import claims, heartbeat, journal
from ..records.journal import Event
from ..transfer.remote import Remote

_JOB = "job-"
_CAUSES = {"notice": "preemption notice"}


class Loss(NamedTuple):
    step: int
    value: float
    metric: str


@dataclass
class Span:
    """One stage within one attempt. Its steps are those after `start`, up to `last`."""

    stage: int
    began: float
    start: int | None = None
    last: int | None = None
    source: str | None = None  # the checkpoint that it resumed from
    training: float | None = None  # when its first step began
    stepped: float | None = None  # when its last step ended
    trained: float = 0.0  # seconds
    paused: float = 0.0
    has_ended: bool = False
    check: Event | None = None
    marks: dict[int, float] = field(default_factory=dict)  # `trained` by step
    losses: list[Loss] = field(default_factory=list)

    @property
    def steps(self) -> range:
        return range(0) if self.start is None or self.last is None else range(self.start + 1, self.last + 1)

    def reach(self, step: int | None) -> None:
        if step is not None:
            self.last = max(step, self.last or 0)


@dataclass
class Attempt:
    claim: Claim
    events: list[Event]  # rank 0's, and then other ranks' errors
    began: float | None = None
    ended: float | None = None  # its last sign of life
    start: Event = field(default_factory=dict)  # its workers, nodes and versions
    spans: list[Span] = field(default_factory=list)
    saves: list[Event] = field(default_factory=list)
    outcome: str = "unknown"
    cause: str = "unknown"

    def of_kind(self, *kinds: str) -> list[Event]:
        return [each for each in self.events if each["event"] in kinds]

    @property
    def has_history(self) -> bool:
        return bool(self.of_kind("start"))


class History(NamedTuple):
    attempts: list[Attempt]  # oldest first
    jobs: dict[str, list[Event]]  # what each job's controller saw, by its run id
    beat: heartbeat.Heartbeat | None


def read(run: Remote, *, only_the_last: bool = False) -> History:
    """The heartbeat is read first, so a job that ends meanwhile is never taken for one that died."""
    beat, objects = heartbeat.read(run), journal.listed(run)
    known = [claim for claim in claims.listed(run) if not claim.run_id.startswith(names.ROLLBACK_ID)]
    known = known[-1:] if only_the_last else known
    writers = {claim: [str(claim), f"{claim}-error", f"{claim}-witness"] for claim in known}
    jobs = [writer for writer in objects if writer.startswith(_JOB)]
    events = journal.read(run, objects, [*jobs, *(writer for each in writers.values() for writer in each)])
    attempts = [Attempt(claim, [each for writer in own for each in events[writer]]) for claim, own in writers.items()]
    for attempt in attempts:
        _replay(attempt)
    return History(attempts, {job.removeprefix(_JOB): events[job] for job in jobs if events[job]}, beat)


def _replay(attempt: Attempt) -> None:
    span = Span(0, 0)  # for what comes before the first stage
    for each in attempt.events:
        kind, step = each["event"], each.get("step")
        attempt.began = min(each.get("began") or each["time"], attempt.began or math.inf)
        attempt.ended = max(each["time"], attempt.ended or 0)
        if kind == "start":
            attempt.start = each
        elif kind == "stage":
            attempt.spans.append(span := Span(each.get("stage", 0), each["time"]))
        elif kind == "resumed":
            span.source, span.start, span.last = each.get("checkpoint", ""), step, step
        elif kind == "training":
            span.training, span.start, span.last = each["time"], step, step
        elif kind == "resume_check" and (span.check or {}).get("outcome") != "diverged":
            span.check = each
        elif kind in ("saved", "loss") and step is not None:
            span.reach(step)
            if "trained" in each:
                span.marks[step] = each["trained"]
            if kind == "saved":
                attempt.saves.append({**each, "stage": span.stage})
            elif (value := _number(each.get("value"))) is not None:
                span.losses.append(Loss(step, value, each.get("metric", "loss")))
        elif kind in ("progress", "stage_end", "end") and each.get("stage") == span.stage:
            span.reach(step)
            span.has_ended |= kind == "stage_end"
            if each.get("stepped", 0) > (span.stepped or 0) and span.training:
                span.stepped, span.trained = each["stepped"], each.get("trained", 0)
                span.paused = span.paused if each.get("rank") else each.get("all_paused", 0)
                if each.get("rank"):  # it has counted no pause
                    span.trained = max(0, span.stepped - span.training - span.paused)


def _number(value: Any) -> float | None:
    if value in ("nan", "inf", "-inf") or isinstance(value, float) or (isinstance(value, int) and abs(value) < 1 << 63):
        return float(value)
    return None


def add_checkpoints(history: History, checkpoints: Sequence[StoredCheckpoint], claimed: dict[str, float]) -> None:
    """Commits, oldest first, that the history lacks: an older release's, and those that a kill kept out of it.

    `claimed` is when each claim's object was written, which is of no use once the run has been copied.
    """
    by_claim = {attempt.claim: attempt for attempt in history.attempts}
    by_number = {attempt.claim.attempt: attempt for attempt in history.attempts}
    spans = defaultdict(list, {each.claim: [*each.spans] for each in history.attempts})
    for found in checkpoints:
        saved, ours = found.contents, names.parse(found.name)
        if not (attempt := by_claim.get(ours.claim) if ours else by_number.get(saved.attempt)):
            continue
        time = saved.created.timestamp()
        facts = {"step": saved.step, "stage": saved.stage, "size": saved.size, "checkpoint": found.folder}
        attempt.saves.append({"time": time, **facts})
        attempt.start = attempt.start or {"workers": saved.world_size, "versions": saved.versions}
        attempt.began, attempt.ended = attempt.began or time, max(time, attempt.ended or 0)
        if not (span := next((each for each in spans[attempt.claim][::-1] if each.stage == saved.stage), None)):
            spans[attempt.claim].append(span := Span(saved.stage, time))
            attempt.spans.append(span)
            parent = names.parse(saved.parent or "")
            if saved.parent is None:
                span.start = 0 if "start" not in saved.origin else None
            elif parent and parent.claim != attempt.claim:
                span.start, span.source = parent.step, saved.parent
        span.reach(saved.step)
        if not attempt.has_history:
            span.has_ended = saved.finished
            if (name := scores.name_of_the_loss(saved.metrics)) and (value := _number(saved.metrics[name])) is not None:
                span.losses.append(Loss(saved.metric_steps.get(name, saved.step), value, name))
    for index, attempt in enumerate(history.attempts):
        if not attempt.has_history and (time := claimed.get(str(attempt.claim), 0)):
            later = [each.began for each in history.attempts[index:] if each.began]
            attempt.began = time if time <= min(later, default=0) else attempt.began
            attempt.ended = attempt.ended or attempt.began


def add_names(history: History, folders: Sequence[str]) -> None:
    """Commits of which only the name is known. It also puts each attempt's saves in order."""
    by_claim = {attempt.claim: attempt for attempt in history.attempts}
    for folder in folders:
        if (ours := names.parse(folder)) and ours.claim in by_claim:
            by_claim[ours.claim].saves.append({"step": ours.step, "checkpoint": folder})
    for attempt in history.attempts:
        attempt.saves.sort(key=lambda save: names.order(save.get("checkpoint", "")))


def conclude(history: History) -> tuple[str, str]:
    """Say of each attempt why it ended. Returns the run's status, and why it failed if it did."""
    attempts, beat = history.attempts, history.beat
    for attempt, following in zip(attempts, [*attempts[1:], None], strict=False):
        seen = [
            each
            for each in history.jobs.get(attempt.claim.run_id, ())
            if (attempt.began or math.inf) < each["time"] < ((following and following.began) or math.inf)
        ]
        attempt.outcome, cause = _why(attempt, seen[0] if seen else {}, following)
        attempt.cause = cause or _CAUSES.get(attempt.outcome, attempt.outcome)

    last = attempts[-1] if attempts else None
    job = max(history.jobs.values(), key=lambda events: events[0]["time"], default=None)
    if job and last and job is not history.jobs.get(last.claim.run_id) and job[0]["time"] < (last.began or 0):
        job = None  # a later job did not call prepare_run
    if job and job[-1].get("state") in ("finished", "failed", "stopped"):
        if job[-1]["state"] == "finished":
            return "finished", ""
        is_own = last and job is history.jobs.get(last.claim.run_id) and job[-2:][0]["time"] < (last.began or 0)
        return "failed", last.cause if last and is_own else str(job[-1].get("error", job[-1]["state"]))

    ends = last.of_kind("end", "stage") if last else []
    has_ended = bool(ends) and ends[-1]["event"] == "end"
    is_alive = beat and beat.is_fresh and (job or not has_ended or beat.time > ends[-1]["time"] + heartbeat.PERIOD)
    if is_alive and (job or not (last and last.outcome == "finished")):
        if last and not has_ended and not (job and job[-1]["time"] > (last.began or 0)):
            last.outcome = last.cause = "running"
        return "running", ""
    if last and last.outcome == "finished":
        return "finished", ""
    if job or (last and (last.has_history or (beat and beat.state == "running"))):
        return "failed", last.cause if last else "unknown"
    return "unknown", ""


def _why(attempt: Attempt, seen: Event, following: Attempt | None) -> tuple[str, str | None]:
    """`seen` is what the controller made of its end. An error from before its last stage was caught by the script."""
    since = attempt.spans[-1].began if attempt.spans else 0
    ends = sorted((each for each in attempt.of_kind("end") if each["time"] >= since), key=lambda each: each["time"])
    errors = [each for each in [*ends, seen] if "error" in each]
    if raised := [each["error"] for each in errors if not each.get("echo")]:
        return "error", raised[0]
    if seen.get("state") == "finished" or (ends and not errors and not seen):
        return "finished", None
    if not attempt.has_history and attempt.spans and attempt.spans[-1].has_ended:
        return "finished", None
    if attempt.of_kind("notice") or seen.get("outcome") == "notice":
        return "notice", None
    if seen.get("state") == "resizing" or (attempt.of_kind("resize") and not seen):
        return "resize", None
    reports = [seen, *(following.of_kind("lost_nodes") if following else ())]
    if {node for each in reports for node in each.get("node_ids", ())}.intersection(attempt.start.get("node_ids", ())):
        return "lost node", None
    if seen.get("outcome") == "lost worker":
        return "lost worker", None
    if seen.get("state") == "stopped":
        return "stopped", None
    return ("lost worker", f"lost worker: {errors[0]['error']}") if errors else ("unknown", None)
