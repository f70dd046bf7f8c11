"""What became of a run: its attempts, which of their steps were kept, and where the time went."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timezone
from itertools import chain
from typing import Any

from ...core import names
from ..catalog import StoredCheckpoint
from ..records import rollbacks
from ..run_folder import RunFolder
from ..selection import history
from . import attempts
from .attempts import Attempt, Span

PARTS = ("kept_steps", "repeated_steps", "pauses", "restores", "restarts", "other")
_MAX_READ = 200  # manifests
_CHECKS = ("diverged", "unchecked", "close", "exact")
_SHOWN = ("notice", "resize", "fallback", "exported")


@dataclass(frozen=True)
class Report:
    """The fields of `ray-ckpt report --json`, which docs/cli.md describes."""

    uri: str
    status: str
    cause: str | None
    began: str | None
    ended: str | None
    wall_time: float
    time: dict[str, float]
    goodput: float | None
    steps_kept: int
    steps_repeated: int
    attempts: list[dict[str, Any]]
    rollbacks: list[dict[str, Any]]


def status(run: RunFolder) -> tuple[str, str | None]:
    """Whether the run is "running", "finished", "failed" or "unknown", and why it failed. It reads few objects."""
    found = attempts.read(run.remote, only_the_last=True)
    if not any(each.has_history for each in found.attempts):
        newest = next((each for each in run.newest_first() if each.status == "committed"), None)
        attempts.add_checkpoints(found, [newest] if newest else [], {})
    word, cause = attempts.conclude(found)
    return word, cause or None


def of(run: RunFolder) -> Report:
    found = attempts.read(run.remote)
    reported = {save.get("checkpoint", "") for attempt in found.attempts for save in attempt.saves}
    unread = _left_unread(run, reported)
    skip = reported.union(unread)
    commits = history.merged([*run.newest_first(skip=skip)][::-1], run.kept(skip=skip))
    claimed = {
        name: stat.modified.timestamp() for name, stat in run.remote.walk(names.ATTEMPTS).items() if stat.modified
    }
    attempts.add_checkpoints(found, [each for each in commits if each.status == "committed"], claimed)
    attempts.add_names(found, unread)
    word, cause = attempts.conclude(found)
    records = rollbacks.read_all(run.remote)
    kept = _kept_up_to(run, found.attempts, records[-1].set_aside if records else {})

    timed = [each for each in found.attempts if each.began and each.ended]
    times = [_times(attempt, after, kept) for attempt, after in zip(timed, [*timed[1:], None], strict=False)]
    total = {part: round(sum(each[part] for each in times), 3) for part in PARTS}
    wall_time = round(sum(total.values()), 3)
    is_known = wall_time and all(each.has_history for each in found.attempts if each.spans)
    spans = [span for attempt in found.attempts for span in attempt.spans]
    trained = [(span.stage, span.steps.start, span.steps.stop) for span in spans if span.steps]
    return Report(
        uri=run.uri,
        status=word,
        cause=cause or None,
        began=_iso(timed[0].began) if timed else None,
        ended=_iso(timed[-1].ended) if timed else None,
        wall_time=wall_time,
        time=total,
        goodput=total["kept_steps"] / wall_time if is_known else None,
        steps_kept=_count_once([(span.stage, span.start or 0, kept[id(span)]) for span in spans]),
        steps_repeated=sum(last - start for _, start, last in trained) - _count_once(trained),
        attempts=[_describe(attempt, kept) for attempt in found.attempts],
        rollbacks=[{"time": each.time, "step": each.step, "stage": each.stage, "undo": each.undo} for each in records],
    )


def _left_unread(run: RunFolder, reported: set[str]) -> list[str]:
    """Of many commits that the history lacks, a sample is read, with the first and last of each attempt and stage."""
    listed = set(run.listed_by_ray() or ()) - reported
    saves = sorted(filter(None, map(names.parse, listed)))
    stride = 1 + len(saves) // _MAX_READ
    return [
        str(save)
        for index, (before, save, after) in enumerate(zip(saves, saves[1:], saves[2:], strict=False))
        if index % stride and before.claim == after.claim and before.step < save.step < after.step
    ]


def _kept_up_to(run: RunFolder, found: list[Attempt], set_aside: dict[str, Any]) -> dict[int, int]:
    """By each span's `id`, its last step that the run's present state descends from. It goes back from resume to
    resume, and begins at the checkpoint that a resume would take, unless training goes on or came to its end.
    """
    by_stage = defaultdict(list)
    for attempt in found:
        for span in attempt.spans:
            by_stage[span.stage].append((attempt, span))
    kept = {}
    for stage, spans in by_stage.items():
        step: int | None = None
        source: str | None = None
        attempt, span = next((each for each in spans[::-1] if each[1].last is not None), spans[-1])
        saves = [span.source, *(save.get("checkpoint") for save in attempt.saves if save.get("stage") == stage)]
        if not (span.has_ended or attempt.outcome in ("running", "finished")) or not set_aside.keys().isdisjoint(saves):
            stored = chain(run.newest_first(), _kept_copies(run))
            newest = next((each for each in stored if each.usable and (each.stage or 0) <= stage), None)
            step, source = (newest.step, newest.folder) if newest and newest.stage == stage else (0, None)
        for attempt, span in spans[::-1]:
            owner, start = names.parse(source or ""), span.start or 0
            kept[id(span)] = start
            if span.last is None or (owner and attempt.claim > owner.claim):
                continue
            if step is None or start < step:
                span.reach(step)  # a resume proves that it came so far, whatever it lived to write
                kept[id(span)] = span.last if step is None else step
                step, source = kept[id(span)] if span.start is None else start, span.source
            elif owner and attempt.claim == owner.claim:  # it has only committed an earlier attempt's step anew
                source = span.source
    return kept


def _kept_copies(run: RunFolder) -> Iterator[StoredCheckpoint]:
    yield from run.kept()[::-1]


def _count_once(ranges: list[tuple[int, int, int]]) -> int:
    """The steps that are in any of these, each a stage, a start and a stop."""
    count, reached = 0, defaultdict[int, int](int)
    for stage, start, stop in sorted(ranges):
        count += max(0, stop - max(start, reached[stage]))
        reached[stage] = max(reached[stage], stop)
    return count


def _seconds_up_to(span: Span, step: int, is_whole: bool) -> float:
    """Of training. Between two steps whose time is known, each step counts the same."""
    marks = {(span.last or 0): span.trained, **span.marks, (span.start or 0): 0.0}
    steps = sorted(marks)
    if is_whole or (at := bisect_left(steps, step)) == len(steps):
        return span.trained
    before, after = steps[max(0, at - 1)], steps[at]
    share = (step - before) / (after - before) if after > before else 1
    return min(span.trained, marks[before] + share * (marks[after] - marks[before]))


def _kept_seconds(attempt: Attempt, span: Span, kept: dict[int, int]) -> float:
    is_whole = kept[id(span)] == span.last and (span.has_ended or attempt.outcome in ("running", "finished"))
    return _seconds_up_to(span, kept[id(span)], is_whole)


def _times(attempt: Attempt, following: Attempt | None, kept: dict[int, int]) -> dict[str, float]:
    """From its start to that of the next. Only what is left over is `other`, so the parts add up."""
    assert attempt.began and attempt.ended
    end = max(attempt.began, (following and following.began) or attempt.ended)
    time = dict.fromkeys(PARTS, 0.0)
    for span in attempt.spans:
        time["kept_steps"] += (useful := _kept_seconds(attempt, span, kept))
        time["repeated_steps"] += span.trained - useful
        time["pauses"] += span.paused
        time["restores"] += _restoring(span)
    if following and attempt.has_history and attempt.outcome != "finished":
        last = attempt.spans[-1] if attempt.spans else None
        time["restarts"] = max(0, end - ((last and not last.has_ended and last.stepped) or attempt.ended))
    # Two attempts overlap if one took the run from another, or if their nodes' clocks differ.
    scale = min(1, (end - attempt.began) / (sum(time.values()) or 1))
    time = {part: seconds * scale for part, seconds in time.items()}
    return {**time, "other": max(0, end - attempt.began - sum(time.values()))}


def _restoring(span: Span) -> float:
    return max(0, span.training - span.began) if span.training and span.source is not None else 0


def _describe(attempt: Attempt, kept: dict[int, int]) -> dict[str, Any]:
    trained = [span for span in attempt.spans if span.steps]
    resumed = [span for span in attempt.spans if span.source is not None]
    resumed = [span for span in resumed if span.steps] or resumed[-1:]
    checks = [span.check for span in attempt.spans if span.check and span.check.get("outcome") in _CHECKS]
    check = min(checks, key=lambda each: _CHECKS.index(each["outcome"]), default={})
    last = next((span for span in attempt.spans[::-1] if span.last is not None), None)
    has_said = any(each.get("counts_steps") for each in attempt.of_kind("end")) or attempt.outcome in (
        "finished",
        "resize",
    )
    return {
        "attempt": attempt.claim.attempt,
        "job": attempt.claim.run_id,
        "began": _iso(attempt.began),
        "ended": _iso(attempt.ended),
        "workers": attempt.start.get("workers"),
        "nodes": attempt.start.get("nodes"),
        "versions": attempt.start.get("versions"),
        "resumed_from": {"step": resumed[0].start, "checkpoint": resumed[0].source or None} if resumed else None,
        "check": check.get("outcome"),
        "check_message": check.get("message"),
        "first_step": trained[0].steps.start if trained else None,
        "last_step": last and last.last,
        "last_step_is_exact": bool(has_said and last),
        "outcome": attempt.outcome,
        "cause": attempt.cause,
        "has_history": attempt.has_history,
        "snapshots": max((each.get("snapshots", 0) for each in attempt.events), default=0),
        "saves": [
            {"time": _iso(save.get("time"))}
            | {key: save.get(key) for key in ("stage", "step", "checkpoint", "size", "paused", "uploading")}
            for save in attempt.saves
        ],
        "events": [
            {"time": _iso(each["time"]), "event": each["event"], "message": each.get("message")}
            for each in attempt.of_kind(*_SHOWN)
        ],
        "stages": [_describe_span(attempt, span, kept) for span in attempt.spans],
    }


def _describe_span(attempt: Attempt, span: Span, kept: dict[int, int]) -> dict[str, Any]:
    share = _kept_seconds(attempt, span, kept) / span.trained if span.trained else 1
    training, stepped = span.training, span.stepped
    return {
        "stage": span.stage,
        "first_step": span.steps.start if span.steps else None,
        "last_step": span.last,
        "last_kept_step": kept[id(span)],
        "began": _iso(span.began),
        "restoring": round(_restoring(span), 3),
        "training_began": _iso(training),
        "kept_until": _iso(training + share * (stepped - training)) if training and stepped else None,
        "training_ended": _iso(stepped),
        "losses": [loss._asdict() for loss in span.losses],
    }


def _iso(time: float | None) -> str | None:
    return datetime.fromtimestamp(time, timezone.utc).isoformat(timespec="milliseconds") if time else None
