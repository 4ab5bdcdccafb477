"""Labels as NumPy holds them, and as Python does."""

import math
from collections.abc import Collection, Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pyguard_kernels.diagnosis.evidence import Number

Array: TypeAlias = NDArray[Any]

# Work on a chunk takes up to 50 bytes an element, which must stay below the mask's own size.
_CHUNKS = 64
_LEAST_CHUNK = 1 << 15  # elements


def as_key(value: Number) -> Number:
    """Whole numbers as ints and NaN as `math.nan`, whatever the dtype."""
    if not isinstance(value, float):
        return value
    return math.nan if math.isnan(value) else int(value) if value.is_integer() else value


def array_of(values: Collection[Number]) -> Array:
    """In the first dtype that holds them all."""
    if all(isinstance(value, int) for value in values):
        for dtype in (np.int64, np.uint64):
            limits = np.iinfo(dtype)
            if limits.min <= min(values, default=0) and max(values, default=0) <= limits.max:
                return np.array(list(values), dtype)
    return np.array(list(values), np.float64)


def is_among(labels: Array, values: Collection[Number]) -> Array:
    """As `np.isin`, for a few values that the dtype need not hold. NaN matches NaN."""
    found = np.zeros(labels.shape, bool)
    for value in values:
        if value is math.nan:
            found |= labels != labels
        elif _holds(labels.dtype, value):
            found |= labels == labels.dtype.type(value)
    return found


def chunks(labels: Array, order: Any = "C", least: int = 0) -> Iterator[Array]:
    """Flat parts of any layout, each valid until the next. Order "K" is that of the memory."""
    size = max(_LEAST_CHUNK, least, labels.nbytes // _CHUNKS)
    is_flat = labels.flags.c_contiguous or (order == "K" and labels.flags.f_contiguous)
    if is_flat:
        flat = labels.ravel(order)
        return (flat[start : start + size] for start in range(0, flat.size, size))
    flags: Any = ["external_loop", "buffered"]
    return map(np.ascontiguousarray, np.nditer(labels, flags, order=order, buffersize=size))


def _holds(dtype: np.dtype[Any], value: Number) -> bool:
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return bool(dtype.type(value).item() == value)
    return isinstance(value, int) and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max
