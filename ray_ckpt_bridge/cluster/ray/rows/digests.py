"""A 64-bit digest of each row. Checkpoints hold them, so they must stay as they are from release to release.

Ray joins blocks into batches, and so widens numbers and fills missing columns with nulls. Neither changes a digest.
"""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy
import pyarrow as pa
from pyarrow import types
from xxhash import xxh3_64_intdigest

from ....upstream import ray_data_api

DIGEST = numpy.dtype("<u8")


def of_table(table: pa.Table) -> numpy.ndarray:
    parts = [_of_fields(batch.schema.names, batch.columns, len(batch)) for batch in table.to_batches() if len(batch)]
    return concatenated(parts)


def of_block(block: Any, column: str | None = None) -> numpy.ndarray:
    table = ray_data_api.as_table(block)
    return of_table(table.select([column]) if column else table)


def concatenated(parts: Iterable[numpy.ndarray]) -> numpy.ndarray:
    return numpy.concatenate([numpy.empty(0, DIGEST), *parts])


def _of_fields(names: list[str], arrays: list[pa.Array], length: int) -> numpy.ndarray:
    total = numpy.zeros(length, DIGEST)
    for name, array in zip(names, arrays, strict=True):
        values = _of_array(array)
        total += _mixed(values ^ numpy.uint64(xxh3_64_intdigest(name.encode()))) * (values != 0)
    return total


def _of_array(array: pa.Array) -> numpy.ndarray:
    """Zero for a null."""
    if isinstance(array, pa.ExtensionArray):
        return _of_array(ray_data_api.storage_of(array))
    if types.is_dictionary(array.type):
        return _of_array(array.dictionary_decode())
    if types.is_struct(array.type):
        return _of_fields([field.name for field in array.type], array.flatten(), len(array))
    if array.null_count == len(array):
        return numpy.zeros(len(array), DIGEST)
    values = _of_values(array)
    return values * array.is_valid().to_numpy(zero_copy_only=False) if array.null_count else values


def _of_values(array: pa.Array) -> numpy.ndarray:
    kind = array.type
    if _is_number(kind):
        return _of_numbers(_numbers(array))
    if types.is_temporal(kind) and kind.bit_width <= 64:
        return _of_values(array.view(pa.int64() if kind.bit_width == 64 else pa.int32()))
    if types.is_fixed_size_list(kind):
        return _of_lists(array.values, (numpy.arange(len(array) + 1) + array.offset) * kind.list_size)
    if isinstance(array, pa.ListArray | pa.LargeListArray):
        return _of_lists(array.values, array.offsets.to_numpy())
    if kind not in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        array = pa.array([repr(value) for value in array.to_pylist()])
    array = array.cast(pa.large_binary())
    _, offsets, data = array.buffers()
    return _of_ranges(data or b"", numpy.frombuffer(offsets, numpy.int64, len(array) + 1, array.offset * 8))


def _is_number(kind: pa.DataType) -> bool:
    return types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)


def _numbers(array: pa.Array) -> numpy.ndarray:
    if array.null_count:  # any value would do that rows seldom hold
        array = array.fill_null(pa.array(numpy.array([113]).astype(array.type.to_pandas_dtype()))[0])
    return array.to_numpy(zero_copy_only=False)


def _of_numbers(numbers: numpy.ndarray) -> numpy.ndarray:
    """By value, whatever the type. NaN is how pandas holds a null."""
    floats = numbers.astype(numpy.float64)
    bits = floats.view(DIGEST)
    if numbers.dtype.kind != "f":
        bits = numpy.where(abs(floats) < 2**53, bits, _mixed(numbers.astype(DIGEST)))
    return _mixed(~bits) * (floats == floats)


def _of_lists(values: pa.Array, offsets: numpy.ndarray) -> numpy.ndarray:
    values = values[int(offsets[0]) : int(offsets[-1])]
    items = _numbers(values) if _is_number(values.type) else _of_array(values)
    return _of_ranges(items.view(numpy.uint8), (offsets - offsets[0]).astype(numpy.int64) * items.itemsize)


def _of_ranges(data: Any, offsets: numpy.ndarray) -> numpy.ndarray:
    """A call for each row is far faster on long rows, such as images, than NumPy is on each of their values."""
    view = memoryview(data)
    return numpy.array([xxh3_64_intdigest(view[start:stop]) for start, stop in pairwise(offsets.tolist())], DIGEST)


def _mixed(values: numpy.ndarray) -> numpy.ndarray:
    """SplitMix64's last step."""
    values = (values ^ (values >> numpy.uint64(30))) * numpy.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> numpy.uint64(27))) * numpy.uint64(0x94D049BB133111EB)
    return values ^ (values >> numpy.uint64(31))
