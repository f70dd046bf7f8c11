"""Metrics as Ray should see them, and which checkpoint scores best."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from .manifest import Manifest, plain


def merge_history(history: Iterable[Mapping[str, Any]]) -> tuple[dict[str, Any], dict[str, int]]:
    """The newest value of every logged key, as Ray's callback reports them, and the step of each."""
    metrics: dict[str, Any] = {}
    steps: dict[str, int] = {}
    for entry in history:
        metrics.update(entry)
        steps.update(dict.fromkeys(entry, entry.get("step", 0)))
    return metrics, steps


def copied(metrics: Mapping[Any, Any]) -> dict[str, Any]:
    """A copy that later changes to the metrics do not affect. A NaN stays a number."""
    numbers = {str(key): each.tolist() if hasattr(each, "tolist") else each for key, each in metrics.items()}
    return {key: each if isinstance(each, float) else plain(each) for key, each in numbers.items()}


def name_of_the_loss(metrics: Mapping[Any, Any]) -> str | None:
    """The metric that is most likely to be the training loss."""
    names = [key for key in metrics if isinstance(key, str) and "loss" in key.lower()]
    return min(names, key=lambda key: (key != "loss", "val" in key.lower(), len(key)), default=None)


def own_score(manifest: Manifest, key: str) -> float | None:
    """A metric that ranks this checkpoint. An evaluation of another step's weights does not."""
    value = manifest.metrics.get(key)
    return value if is_score(value) and not _is_stale(manifest, key) else None


def for_ray(manifest: Manifest) -> dict[str, Any]:
    metrics = dict(manifest.metrics)
    key = manifest.ranking.get("key")
    if not isinstance(key, str) or key not in metrics:
        return metrics
    if _is_stale(manifest, key):
        del metrics[key]
    elif (
        manifest.ranking.get("guards_best")
        and manifest.best_step != manifest.step
        and is_score(metrics[key])
        and metrics[key] == manifest.best_metric
    ):
        # On a tie the Trainer keeps the earlier checkpoint as its best, and Ray would delete that one.
        # The smallest possible step toward "worse" makes them agree.
        worse = math.inf if manifest.ranking.get("mode") == "min" else -math.inf
        metrics[key] = math.nextafter(metrics[key], worse)
    return metrics


def is_score(value: Any) -> bool:
    return not math.isnan(value) if isinstance(value, float) else isinstance(value, int) and abs(value) < 1 << 63


def _is_stale(manifest: Manifest, key: str) -> bool:
    return key.startswith("eval_") and manifest.metric_steps.get(key) != manifest.step
