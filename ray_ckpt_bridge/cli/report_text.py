"""A report's words and tables, which the terminal and the page share."""

import math
from datetime import datetime
from typing import Any

from ..store.reports.report import Report
from . import facts, output

PARTS = {
    "kept_steps": "Steps that were kept",
    "repeated_steps": "Steps repeated or lost",
    "pauses": "Pauses for saves",
    "restores": "Restores",
    "restarts": "Restarts",
    "other": "The rest",
}
ATTEMPTS = ["ATTEMPT", "BEGAN (UTC)", "LASTED", "WORKERS", "RESUMED", "CHECK", "STEPS", "SAVES", "ENDED BY"]


def headline(report: Report) -> str:
    words = [f"{report.status.capitalize()}: {output.count(len(report.attempts), 'attempt')}"]
    words += [f" in {facts.duration(report.wall_time)}"] * bool(report.wall_time)
    words += [f", {output.count(report.steps_kept, 'step')} kept"]
    words += [
        f" and {report.steps_repeated} repeated." if any(each["has_history"] for each in report.attempts) else "."
    ]
    if report.goodput is not None:
        words += [f" Goodput {report.goodput:.0%}."]
    return "".join(words)


def attempt_row(attempt: dict[str, Any]) -> list[str]:
    began, ended, resumed = attempt["began"], attempt["ended"], attempt["resumed_from"]
    lasted = began and ended and (datetime.fromisoformat(ended) - datetime.fromisoformat(began)).total_seconds()
    stages = [each for each in attempt["stages"] if each["last_step"] is not None]
    stages = [each for each in stages if each["first_step"] or not attempt["has_history"]]
    steps = ", ".join(f"{each['first_step'] or '?'}-{each['last_step']}" for each in stages)
    return [
        str(attempt["attempt"]),
        moment(began),
        facts.duration(lasted) if lasted else "-",
        facts.value(attempt["workers"]),
        facts.value(resumed and resumed["step"]),
        facts.value(attempt["check"]),
        steps + "+" * (not attempt["last_step_is_exact"]) if steps else "-",
        str(len(attempt["saves"])),
        attempt["cause"],
    ]


def time_rows(report: Report) -> list[list[str]]:
    """None for a run whose history is not known at all."""
    if not (report.wall_time and any(each["has_history"] for each in report.attempts)):
        return []
    parts = [*((PARTS[part], seconds) for part, seconds in report.time.items()), ("Wall time", report.wall_time)]
    return [[name, facts.duration(seconds), f"{seconds / report.wall_time:.1%}"] for name, seconds in parts]


def remarks(report: Report) -> list[str]:
    found = []
    if report.cause and not (report.attempts and report.attempts[-1]["cause"] == report.cause):
        found.append(f"The job ended with: {report.cause}")
    for attempt in report.attempts:
        notes = [each["message"] for each in attempt["events"] if each["event"] == "fallback" and each["message"]]
        notes += [attempt["check_message"]] * (attempt["check"] == "diverged")
        losses = [loss for stage in attempt["stages"] for loss in stage["losses"]]
        notes += [
            f"{each['metric']} was {each['value']} at step {each['step']}."
            for each in losses
            if not math.isfinite(each["value"])
        ][:1]
        found += [f"Attempt {attempt['attempt']}: {note}" for note in notes]
    for each in report.rollbacks:
        what = "A rollback was undone, back" if each["undo"] else "Rolled back"
        found.append(f"{moment(each['time'])}: {what} to step {each['step']}.")
    if not all(each["has_history"] for each in report.attempts):
        found.append("Attempts with no history, such as an older release's, are known only by their checkpoints.")
    if any(attempt_row(each)[6].endswith("+") for each in report.attempts):
        found.append("A + marks the last step that is known. That attempt may have gone a little further.")
    return found


def moment(time: str | None) -> str:
    return time[:19].replace("T", " ") if time else "-"
