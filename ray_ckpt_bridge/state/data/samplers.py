"""What a loader's samplers have changed in themselves, such as a count of passes or a list that they shuffle."""

import copy
from collections.abc import Collection, Iterable
from typing import Any

import numpy
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from .. import generators
from ..tracking import arrays, plain_data, tensors

Values = dict[tuple[int, str], Any]  # by a sampler's place and an attribute's name; `weights_only` can load them
_SCALARS = (type(None), bool, int, float, str)


class Samplers:
    def __init__(self, loaders: Iterable[Any]) -> None:
        parts = [part for loader in loaders for part in generators.loader_and_samplers(loader)]
        self._datasets = {id(getattr(part, "dataset", None)) for part in parts if isinstance(part, DataLoader)}
        self.holders = [*{id(part): part for part in parts if hasattr(part, "__dict__")}.values()]
        self._first = self.fingerprints()

    def _attributes(self) -> Values:
        """Of a loader only Accelerate's count of passes."""
        return {
            (place, name): value
            for place, holder in enumerate(self.holders)
            for name, value in vars(holder).items()
            if name == "iteration"
            or not (isinstance(holder, DataLoader) or hasattr(holder, "flattened") or self._is_foreign(value))
        }

    def _is_foreign(self, value: Any) -> bool:
        is_data = value is not None and id(value) in self._datasets
        return is_data or isinstance(value, Dataset | Sampler | DataLoader) or generators.is_generator(value)

    def fingerprints(self) -> Values:
        return {key: _fingerprint(value) for key, value in self._attributes().items()}

    def changed(self, without: Collection[tuple[int, str]] = ()) -> Values:
        """A sampler that has changed what cannot be stored, such as an iterator, is left as it is built."""
        now, values = self.fingerprints(), self._attributes()
        keys = [key for key in now if now[key] != self._first.get(key) and key not in without]
        lost = {place for place, name in keys if isinstance(now[place, name], _Unknown)}
        return {key: _stored(values[key]) for key in keys if key[0] not in lost}

    def restore(self, values: Values) -> None:
        for (place, name), (kind, value) in values.items():
            if place < len(self.holders):
                own = vars(self.holders[place])
                own[name] = _restored(own.get(name), kind, value)
                self._first[place, name] = None  # so that it is stored again


class _Unknown(int):
    """The id of a value that cannot be stored."""


def _fingerprint(value: Any) -> Any:
    if isinstance(value, _SCALARS):
        return repr(value)
    if isinstance(value, torch.Tensor):
        return tensors.fingerprint(value.detach())
    if isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biuf":
        return arrays.fingerprint(value)
    is_a_container = isinstance(value, dict | list | tuple | set)
    return (is_a_container and plain_data.digest(_plain(value))) or _Unknown(id(value))


def _plain(value: Any) -> Any:
    is_numpys = type(value) is list and value and isinstance(value[0], numpy.generic)
    return numpy.asarray(value).tolist() if is_numpys else value


def _stored(value: Any) -> tuple[str, Any]:
    if isinstance(value, numpy.ndarray):
        return "array", torch.tensor(value)
    if isinstance(value, torch.Tensor):
        return "tensor", value.detach().to("cpu", copy=True)
    return "plain", value.item() if isinstance(value, numpy.generic) else copy.deepcopy(_plain(value))


def _restored(live: Any, kind: str, saved: Any) -> Any:
    """In place where it fits, as the user may hold it too."""
    if kind == "tensor":
        is_live = isinstance(live, torch.Tensor)
        return (
            live
            if is_live and tensors.copy_into(live, saved)
            else saved.to(live.device if is_live else "cpu", copy=True)
        )
    saved = saved.numpy().copy() if kind == "array" else copy.deepcopy(saved)
    if type(live) is type(saved) is list or (kind == "array" and getattr(live, "shape", None) == saved.shape):
        live[:] = saved
        return live
    return saved
