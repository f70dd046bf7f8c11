"""Ray Train's list of a run's checkpoints. All that we know of that file's schema is here."""

import json
import math
from collections.abc import Collection, Sequence
from typing import Any

from ...core import scores
from ...core.errors import DamagedCheckpointError
from ...core.manifest import Manifest
from ..transfer.remote import Remote

FILE = "checkpoint_manager_snapshot.json"
MAX_BYTES = 256 << 20
_NAME = "checkpoint_dir_name"
_RESULTS, _INDICES, _LATEST = "checkpoint_results", "checkpoint_report_indices", "latest_checkpoint_result"
_PENDING, _SPECS = "pending_training_results", "pending_validation_specs"
_NAME_LISTS = (
    "validated_checkpoint_dir_names",
    "timed_out_validation_checkpoint_dir_names",
    "failed_validation_checkpoint_dir_names",
)


class RayList:
    def __init__(self, body: dict[str, Any]) -> None:
        self._body = body

    @classmethod
    def parse(cls, data: bytes, where: str) -> "RayList":
        try:
            if len(data) > MAX_BYTES:
                raise ValueError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
            body = json.loads(data)
            _validate(body)
        except (ValueError, RecursionError) as problem:
            raise DamagedCheckpointError(
                f"Ray's list of checkpoints, {where}, is unusable: {problem}. `ray-ckpt repair` rebuilds it."
            ) from None
        return cls(body)

    @classmethod
    def of(cls, commits: Sequence[tuple[str, Manifest]]) -> "RayList":
        """The list that Ray would have written, had these been reported in this order."""
        empty = cls({key: [] for key in (_PENDING, _SPECS, *_NAME_LISTS)})
        return empty.holding({name: scores.for_ray(manifest) for name, manifest in commits}, commits[-1][1].ranking)

    def holding(self, reports: dict[str, dict[str, Any]], ranking: dict[str, Any]) -> "RayList":
        """With these reports, oldest first, in the place of its own. They must include those."""
        results: list[Any] = [{"version": 0, _NAME: name, "metrics": metrics} for name, metrics in reports.items()]

        def rank(index: int) -> float:  # Ray keeps the list worst first
            score = results[index]["metrics"].get(str(ranking.get("key")))
            return score * (-1 if ranking.get("mode") == "min" else 1) if scores.is_score(score) else -math.inf

        indices = sorted(range(len(results)), key=rank)
        in_order = {_RESULTS: [results[index] for index in indices], _INDICES: indices, _LATEST: results[-1]}
        return RayList({**self._body, **in_order, "current_report_index": len(results)})

    @property
    def names(self) -> list[str]:
        return [result[_NAME] for result in self._body[_RESULTS]]

    @property
    def reports(self) -> dict[str, dict[str, Any]]:
        """Each folder's metrics, in the order of the reports."""
        results = self._body[_RESULTS]
        pairs = sorted(zip(self._body.get(_INDICES, range(len(results))), results, strict=True), key=lambda p: p[0])
        return {result[_NAME]: result["metrics"] for _, result in pairs}

    def without(self, gone: Collection[str]) -> "RayList":
        body, gone = dict(self._body), set(gone)
        for results, parallel in ((_RESULTS, _INDICES), (_PENDING, _SPECS)):
            kept = [index for index, result in enumerate(body.get(results, ())) if result[_NAME] not in gone]
            for key in {results, parallel} & body.keys():
                body[key] = [body[key][index] for index in kept]
        for key in body.keys() & _NAME_LISTS:
            body[key] = [name for name in body[key] if name not in gone]
        if body.get(_LATEST) and body[_LATEST][_NAME] in gone:
            indices = body.get(_INDICES, range(len(body[_RESULTS])))
            ordered = sorted(zip(indices, body[_RESULTS], strict=True), key=lambda pair: pair[0])
            body[_LATEST] = ordered[-1][1] if ordered else None
        return RayList(body)

    def dumps(self) -> bytes:
        return json.dumps(self._body).encode()


def read(run: Remote) -> RayList | None:
    return run.load(FILE, MAX_BYTES, RayList.parse)


def read_if_intact(run: Remote) -> RayList | None:
    """As `read`, but an unreadable list counts as absent."""
    try:
        return read(run)
    except DamagedCheckpointError:
        return None


def _validate(body: Any) -> None:
    def is_result(value: Any) -> bool:
        return isinstance(value, dict) and isinstance(value.get(_NAME), str) and isinstance(value.get("metrics"), dict)

    if not isinstance(body, dict) or _RESULTS not in body:
        raise ValueError("it lists no checkpoints")
    rules = {
        _RESULTS: is_result,
        _PENDING: is_result,
        _INDICES: lambda value: isinstance(value, int),
        _SPECS: lambda value: True,
        **dict.fromkeys(_NAME_LISTS, lambda value: isinstance(value, str)),
    }
    for key, rule in rules.items():
        if not isinstance(body.get(key, []), list) or not all(map(rule, body.get(key, []))):
            raise ValueError(f"{key} is malformed")
    for results, parallel in ((_RESULTS, _INDICES), (_PENDING, _SPECS)):
        if parallel in body and len(body[parallel]) != len(body.get(results, ())):
            raise ValueError(f"{results} and {parallel} differ in length")
    known = {result[_NAME] for result in body[_RESULTS]}
    mentioned = [*body.get(_PENDING, ()), *([] if body.get(_LATEST) is None else [body[_LATEST]])]
    if not all(is_result(result) and result[_NAME] in known for result in mentioned):
        raise ValueError("it refers to a checkpoint that it does not list")
