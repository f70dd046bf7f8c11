"""A report as one HTML page. It has no script and loads nothing, and the charts are Matplotlib's SVG."""

import io
import math
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from html import escape
from statistics import median
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..core.units import human_size, some
from ..store.reports.report import Report
from . import facts, output, report_text
from .report_text import PARTS

_COLORS = dict(zip(PARTS, ["#2a9d8f", "#e9a23b", "#7b61c4", "#4a90d9", "#d1495b", "#c5cbd3"], strict=True))
_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#98a1ad",
    "legend.frameon": False,
}
_MAX_MARKS = 400  # saves that are drawn for one attempt
_PAGE = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{name}: ray-ckpt report</title>
<style>
body {{ font: 15px/1.45 system-ui, sans-serif; color: #1d2733; background: #fff; max-width: 1000px; margin: 2em auto;
  padding: 0 1em; overflow-wrap: anywhere }}
h1 {{ margin: 0 }} h2 {{ font-size: 1.1em; margin: 1.5em 0 .4em }} p {{ margin: .3em 0 }} .faint {{ color: #5d6877 }}
svg {{ width: 100%; height: auto }} section {{ overflow-x: auto }}
table {{ border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }}
th, td {{ text-align: left; vertical-align: top; padding: .25em 1em .25em 0; border-bottom: 1px solid #e3e7ec;
  white-space: nowrap }}
th {{ font-size: 11px; color: #5d6877 }} td:last-child {{ white-space: pre-wrap; min-width: 14em }}
.bar {{ display: flex; height: 22px; margin: .5em 0 }} .key {{ margin-right: 1.2em; display: inline-block }}
.key i {{ display: inline-block; width: .75em; height: .75em; margin-right: .35em }}
</style></head><body>
<h1>{name}</h1><p class="faint">{uri}</p><p><strong>{headline}</strong></p>
{sections}
</body></html>
"""


def render(report: Report) -> str:
    with matplotlib.rc_context(_STYLE):
        sections = {
            "Where the time went": _shares(report),
            "Timeline": _timeline(report),
            "Loss": _loss(report),
            "Attempts": _table(report_text.ATTEMPTS, [report_text.attempt_row(each) for each in report.attempts]),
            "Remarks": "".join(f"<p>{_text(each)}</p>" for each in report_text.remarks(report)),
            "Saves, nodes and versions": _table(
                ["ATTEMPT", "MEDIAN PAUSE", "MEDIAN UPLOAD", "SIZE", "NODES AND VERSIONS"],
                [_details(each) for each in report.attempts],
            ),
        }
    return _PAGE.format(
        name=_text(report.uri.rstrip("/").rpartition("/")[2]),
        uri=_text(report.uri),
        headline=_text(report_text.headline(report)),
        sections="\n".join(f"<h2>{title}</h2><section>{body}</section>" for title, body in sections.items() if body),
    )


def _text(text: str) -> str:
    return "\n".join(escape(output.as_text(line)) for line in text.split("\n"))


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{_text(cell)}</{tag}>' for cell in cells)}</tr>"

    return f"<table>{row('th', header)}{''.join(row('td', each) for each in rows)}</table>" if rows else ""


def _details(attempt: dict[str, Any]) -> list[str]:
    def typical(key: str, shown: Any) -> str:
        values = [save[key] for save in attempt["saves"] if save[key] is not None]
        return shown(median(values)) if values else "-"

    versions = ", ".join(f"{name} {version}" for name, version in (attempt["versions"] or {}).items())
    where = "\n".join(filter(None, [some(attempt["nodes"] or ()), versions]))
    times = [typical(key, facts.duration) for key in ("paused", "uploading")]
    return [str(attempt["attempt"]), *times, typical("size", human_size), where or "-"]


def _shares(report: Report) -> str:
    bar = keys = ""
    for (part, seconds), (name, time, share) in zip(report.time.items(), report_text.time_rows(report), strict=False):
        bar += f'<span style="flex: {seconds / report.wall_time * 100:.4f}; background: {_COLORS[part]}"></span>'
        keys += f'<span class="key"><i style="background: {_COLORS[part]}"></i>{name}: {time} ({share})</span>'
    return bar and f'<div class="bar">{bar}</div>{keys}'


def _timeline(report: Report) -> str:
    attempts = [each for each in report.attempts if each["began"] and each["ended"]]
    if not (attempts and report.began):
        return ""
    units = [("days", 86400), ("hours", 3600), ("minutes", 60)]
    unit, length = next((each for each in units if report.wall_time >= 3 * each[1]), ("seconds", 1))
    zero = datetime.fromisoformat(report.began)

    def at(time: str) -> float:
        return (datetime.fromisoformat(time) - zero).total_seconds() / length

    bars: dict[str, list[tuple[int, float, float]]] = {part: [] for part in ("restarts", "other", *PARTS)}
    marks: dict[str, list[tuple[float, int]]] = defaultdict(list)
    for attempt, following in zip(attempts, [*attempts[1:], None], strict=True):
        row, ended = attempt["attempt"], at(attempt["ended"])
        bars["other"].append((row, at(attempt["began"]), ended))
        if following and attempt["has_history"] and attempt["outcome"] != "finished":
            bars["restarts"].append((row, ended, max(ended, at(following["began"]))))
        for stage in (each for each in attempt["stages"] if each["training_ended"]):
            began, cut = at(stage["training_began"]), at(stage["kept_until"])
            bars["restores"].append((row, began - stage["restoring"] / length, began))
            bars["kept_steps"].append((row, began, cut))
            bars["repeated_steps"].append((row, cut, at(stage["training_ended"])))
        saves = [save for save in attempt["saves"] if save["time"]]
        marks["Save"] += [(at(save["time"]), row) for save in saves[:: 1 + len(saves) // _MAX_MARKS]]
        if attempt["outcome"] in ("notice", "resize"):
            marks["Notice or resize"].append((ended, row))
        elif attempt["outcome"] not in ("finished", "running") and attempt["has_history"]:
            marks["Failure"].append((ended, row))

    figure = Figure(figsize=(10, min(7, 1.2 + 0.3 * len(attempts))), layout="constrained")
    axes = figure.add_subplot(xlabel=f"{unit} since {report_text.moment(report.began)} UTC", ylabel="attempt")
    for part, found in bars.items():
        if found := [each for each in found if each[2] > each[1]]:
            rows, starts, widths = zip(*((row, start, end - start) for row, start, end in found), strict=True)
            axes.barh(rows, widths, 0.15 if part == "restarts" else 0.6, starts, color=_COLORS[part], label=PARTS[part])
    for name, marker, color in (
        ("Save", "|", "#1d2733"),
        ("Notice or resize", "D", "#7b61c4"),
        ("Failure", "X", "#b3202f"),
    ):
        if marks[name]:
            axes.plot(*zip(*marks[name], strict=True), marker, color=color, markersize=8, label=name, clip_on=False)
    axes.set_ylim(attempts[-1]["attempt"] + 0.6, attempts[0]["attempt"] - 0.6)
    axes.yaxis.set_major_locator(MaxNLocator(20, integer=True, min_n_ticks=1))
    figure.legend(loc="outside upper center", ncols=8, columnspacing=1.2, handlelength=1.2)
    return _svg(figure, "timeline", "Attempts, saves and failures over time")


def _loss(report: Report) -> str:
    stages = defaultdict(list)
    for stage in (stage for attempt in report.attempts for stage in attempt["stages"] if stage["losses"]):
        stages[stage["stage"]].append(stage)
    if not stages:
        return ""
    shown = sorted(stages)[-4:]
    figure = Figure(figsize=(10, 2.7), layout="constrained")
    for axes, number in zip(figure.subplots(1, len(shown), squeeze=False)[0], shown, strict=True):
        kept: list[dict[str, Any]] = []
        branch: list[dict[str, Any]] = []  # the losses that led to the latest attempt's end
        for stage in stages[number]:
            branch = [each for each in branch if each["step"] < stage["losses"][0]["step"]] + stage["losses"]
            kept += [each for each in stage["losses"] if each["step"] <= stage["last_kept_step"]]
            if given_up := [each for each in stage["losses"] if each["step"] > stage["last_kept_step"]]:
                _curve(axes, branch[-len(given_up) - 1 :], "repeated_steps")
        _curve(axes, kept, "kept_steps")
        losses = [each for stage in stages[number] for each in stage["losses"]]
        if steps := [each["step"] for each in losses if not math.isfinite(each["value"])]:
            top = axes.get_xaxis_transform()
            axes.plot(steps, [1] * len(steps), "X", color="#b3202f", transform=top, clip_on=False, label="Not finite")
        axes.set_xlabel("step" if len(stages) == 1 else f"step of stage {number}")
        axes.set_ylabel(output.as_text(losses[-1]["metric"])[:40])
        axes.xaxis.set_major_locator(MaxNLocator(10 // len(shown), integer=True))
    lines = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    figure.legend(lines.values(), [str(name) for name in lines], loc="outside upper center", ncols=3)
    return _svg(figure, "loss", "The loss at each step")


def _curve(axes: Any, losses: list[dict[str, Any]], part: str) -> None:
    if losses:
        values = [each["value"] if abs(each["value"]) < 1e100 else math.nan for each in losses]
        marker = "." if len(losses) < 50 else ""
        axes.plot(
            [each["step"] for each in losses],
            values,
            marker=marker,
            color=_COLORS[part],
            label=PARTS[part],
            linewidth=1.2,
        )


def _svg(figure: Figure, name: str, description: str) -> str:
    figure.savefig(text := io.StringIO(), format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return f'<div id="{name}" role="img" aria-label="{description}"><svg{text.getvalue().partition("<svg")[2]}</div>'
