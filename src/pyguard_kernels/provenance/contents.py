"""What the samples of a batch hold, in few enough bytes to be sent along with it and kept.

This runs where the batch is collated, so it sees the very crop that the model will see.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from pyguard_kernels.diagnosis.evidence import FINITE, Rule
from pyguard_kernels.runtime import torch_private
from pyguard_kernels.runtime.reading import find_offenders

Array: TypeAlias = NDArray[Any]
Path: TypeAlias = tuple[Any, ...]  # the keys that lead to an array in a sample

_IS_FINITE = Rule(FINITE, 0, 0, None, "sample", "input")
_COPIED = 1024  # elements: copying so few is cheaper than counting them
_LOWEST, _HIGHEST = 256, 256  # values kept of an array that has more; bad ones lie at the ends
_MOST_ITEMS = 64  # of a container
_DEEPEST = 4
_PROBED = 64  # elements that tell float labels from an image
_NOTHING = np.empty(0, np.int64)


class Counted(NamedTuple):
    """One array of one sample."""

    size: int
    values: Array = _NOTHING  # the whole numbers in it, in order; none for an image
    counts: Array = _NOTHING
    nonfinite: int = 0

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.counts.nbytes


# One entry for each sample: its array or its counts, or None where it has no such array.
Field: TypeAlias = Array | list[Array | Counted | None]


def of_stacked(batch: Any, count: int) -> dict[Path, Field]:
    """For a batch whose rows are its samples."""
    fields: dict[Path, Field] = {}
    for path, rows in _arrays(batch):
        if rows.shape[:1] == (count,):
            is_small = rows.size <= _COPIED * count and not _is_wide_floats(rows)
            fields[path] = rows.copy() if is_small else _of_rows(rows)
    return fields


def of_samples(samples: Sequence[Any]) -> dict[Path, Field]:
    fields: dict[Path, Any] = {}
    for row, sample in enumerate(samples):
        for path, array in _arrays(sample):
            if path not in fields:
                fields[path] = [None] * len(samples)
            fields[path][row] = array.copy() if array.size <= _COPIED else counted(array)
    return fields


def counted(array: Array, is_finite: bool = False) -> Counted:
    nonfinite = 0 if is_finite else _nonfinite(array)
    if array.size > _COPIED and _is_image(array):
        return Counted(array.size, nonfinite=nonfinite)
    flat = array.ravel("K")
    if flat.dtype.kind == "f":
        flat = flat[(np.floor(flat) == flat) & (np.abs(flat) < np.float64(2**62))]
    values, counts = _count(flat.astype(np.int64, copy=False))
    if len(values) > _LOWEST + _HIGHEST:
        values, counts = (np.r_[each[:_LOWEST], each[-_HIGHEST:]] for each in (values, counts))
    return Counted(array.size, values, counts, nonfinite)


def _of_rows(rows: Array) -> Field:
    is_finite = not _nonfinite(rows)
    if is_finite and _is_image(rows[0]):
        return [Counted(rows[0].size)] * len(rows)
    return [counted(row, is_finite) for row in rows]


def _nonfinite(array: Array) -> int:
    facts = find_offenders(array, _IS_FINITE) if array.dtype.kind == "f" else None
    return facts.count if facts else 0


def _is_wide_floats(rows: Array) -> bool:
    """Features, as opposed to a table of boxes with a class among its columns."""
    return rows.dtype.kind == "f" and rows.ndim > 1 and rows.shape[-1] > 8


def _is_image(array: Array) -> bool:
    if array.dtype.kind != "f":
        return array.dtype == np.uint8 and array.ndim == 3 and 3 in (len(array), array.shape[-1])
    probe = array.flat[:: array.size // _PROBED + 1]
    return array.shape[-1] > 8 and bool((np.floor(probe) < probe).any())


def _count(flat: Array) -> tuple[Array, Array]:
    if flat.size <= _COPIED:
        return np.unique(flat, return_counts=True)
    # A mask is long runs of one value, and counting runs is far quicker than counting elements.
    changes = flat[1:] != flat[:-1]
    lengths = None
    if np.count_nonzero(changes) < flat.size // 8:
        ends = np.append(np.flatnonzero(changes), flat.size - 1)
        flat, lengths = flat[ends], np.diff(ends, prepend=-1)
    low, high = int(flat.min()), int(flat.max())
    if high - low < 4 * flat.size + 512:
        counts = np.bincount(flat - low, lengths)
        places = np.flatnonzero(counts)
        return places + low, counts[places].astype(np.int64)
    values, places = np.unique(flat, return_inverse=True)
    return values, np.bincount(places, lengths).astype(np.int64)


def _arrays(item: Any, path: Path = ()) -> Iterator[tuple[Path, Array]]:
    if (array := _as_array(item)) is not None:
        if array.dtype.kind in "iuf" and array.dtype.itemsize <= 8:
            yield path, array
    elif len(path) < _DEEPEST and (parts := _parts(item)) and len(parts) <= _MOST_ITEMS:
        for key, part in parts.items() if isinstance(parts, Mapping) else enumerate(parts):
            yield from _arrays(part, (*path, key))


def _parts(item: Any) -> Any:
    if isinstance(item, (Mapping, list, tuple)):
        return item
    return vars(item) if hasattr(item, "__dataclass_fields__") and hasattr(item, "__dict__") else ()


def _as_array(item: Any) -> Array | None:
    if isinstance(item, torch.Tensor):
        with torch_private.no_torch_function():
            is_dense = item.layout == torch.strided and not item.is_nested
            if not item.is_cpu or not is_dense or item.is_quantized:
                return None
            return (item.float() if item.dtype == torch.bfloat16 else item).numpy(force=True)
    if isinstance(item, (int, float, np.ndarray, np.number)):
        return np.asarray(item)
    if type(item) is list and item and type(item[0]) is type(item[-1]) in (int, float):
        return np.asarray(item)
    is_pillow_mask = hasattr(item, "getbands") and len(item.getbands()) == 1
    return np.asarray(item) if is_pillow_mask else None
