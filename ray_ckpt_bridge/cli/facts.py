"""A checkpoint's facts, as JSON and as people read them."""

from collections.abc import Mapping
from datetime import datetime, timezone
from typing import Any

from ..store.catalog import StoredCheckpoint
from .output import Styled

_STYLES = {
    **dict.fromkeys(["ok", "committed", "finished", "running", "exact"], "green"),
    **dict.fromkeys(["unverified", "incomplete", "deleted", "warning", "unknown"], "yellow"),
    **dict.fromkeys(["damaged", "error", "failed", "diverged"], "bold red"),
}


def summary(found: StoredCheckpoint) -> dict[str, Any]:
    manifest = found.manifest
    return {
        "step": found.step,
        "stage": found.stage,
        "kept": found.kept,
        "name": found.name,
        "uri": found.uri,
        "status": found.status,
        "problem": found.problem,
        "time": manifest.time if manifest else None,
        "size": found.size,
        "layout": manifest.layout if manifest else None,
        "resumable": found.usable and found.contents.resumable,
        "metrics": found.metrics,
        "metric_steps": manifest.metric_steps if manifest else {},
    }


def sizes(by_path: Mapping[str, int]) -> list[dict[str, Any]]:
    return [{"path": path, "size": size} for path, size in by_path.items()]


def status(word: str) -> Styled:
    return Styled(word, _STYLES.get(word, ""))


def age(time: str | None) -> str:
    if time is None:
        return "-"
    seconds = max(0, (datetime.now(timezone.utc) - datetime.fromisoformat(time)).total_seconds())
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f}{unit}"
    return f"{seconds:.0f}s"


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f}s" if seconds >= 0.995 or not seconds else f"{seconds:.2f}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    return f"{days}d {hours}h" if days else f"{hours}h {minutes}min" if hours else f"{minutes}min {rest}s"


def value(item: Any, digits: int = 6) -> str:
    return "-" if item is None else f"{item:.{digits}g}" if isinstance(item, float) else str(item)
