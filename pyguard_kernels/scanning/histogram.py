"""Counts how often each value occurs, which is all that a clean mask needs."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pyguard_kernels.diagnosis.evidence import Facts, Number
from pyguard_kernels.scanning.settings import Settings

Array: TypeAlias = NDArray[Any]

_CHUNK = 1 << 22  # elements; bounds the temporaries of a huge mask
_MOST_FRACTIONS = 256  # a float image has millions of different ones


@dataclass
class Histogram:
    """Whole numbers are keyed as ints and NaN as `math.nan`, whatever the dtype."""

    counts: Counter[Number] = field(default_factory=Counter)
    unlisted: int = 0  # elements whose fraction was counted, but not kept

    @property
    def total(self) -> int:
        return self.counts.total() + self.unlisted

    def add(self, other: "Histogram") -> None:
        self.counts.update(other.counts)
        self.unlisted += other.unlisted
        if any(_is_fraction(value) for value in other.counts):
            fractions = sorted(filter(_is_fraction, self.counts))
            self.unlisted += sum(map(self.counts.pop, fractions[_MOST_FRACTIONS:-1]))

    def remapped(self, settings: Settings) -> "Histogram":
        if not settings.reduce_zero_label and not settings.mapping:
            return self
        counts: Counter[Number] = Counter()
        for value, count in self.counts.items():
            counts[value if value is math.nan else settings.remap(value)] += count
        return Histogram(counts, self.unlisted)

    def in_order(self) -> dict[Number, int]:
        return dict(sorted(self.counts.items(), key=lambda item: (item[0] is math.nan, item[0])))

    def facts(self, settings: Settings, shape: tuple[int, ...], dtype: str) -> Facts:
        """What the kernels would have found, but for the positions."""
        counts = self.counts
        values = sorted(v for v in counts if v is not math.nan and v not in settings.ignore_index)
        bad = [value for value in values if settings.rejects(value)]
        valid = [value for value in values if not settings.rejects(value)]
        return Facts(
            shape,
            dtype,
            "cpu",
            count=sum(counts[value] for value in bad) + counts[math.nan] + self.unlisted,
            positions=[],
            values=[],
            distinct=bad[:16],
            more_distinct=len(bad) > 16,
            ignored=sum(counts[value] for value in settings.ignore_index),
            nan=counts[math.nan],
            positive_inf=counts[math.inf],
            negative_inf=counts[-math.inf],
            fractional=sum(counts[value] for value in bad if _is_fraction(value)) + self.unlisted,
            lowest=min(values, default=None),
            highest=max(values, default=None),
            lowest_valid=min(valid, default=None),
            highest_valid=max(valid, default=None),
            seen=frozenset(v for v in values if isinstance(v, int) and 0 <= v < 256),
        )


def as_key(value: Number) -> Number:
    if not isinstance(value, float):
        return value
    return math.nan if math.isnan(value) else int(value) if value.is_integer() else value


def chunks(flat: Array) -> Iterator[tuple[int, Array]]:
    return ((start, flat[start : start + _CHUNK]) for start in range(0, flat.size, _CHUNK))


def count_values(labels: Array | Image.Image) -> Histogram:
    if isinstance(labels, Image.Image):
        return _of_byte_counts(np.array(labels.histogram()))
    count = _count_bytes if labels.dtype == np.uint8 else _count_runs
    parts = (count(chunk) for _, chunk in chunks(labels.ravel("K")))
    histogram = next(parts, Histogram())
    for part in parts:
        histogram.add(part)
    return histogram


def _count_bytes(flat: Array) -> Histogram:
    # Pillow counts the bands of an RGBA image in separate tables, so a run of equal bytes does not
    # wait on one counter: five times the speed of np.bincount, and without the GIL.
    pixels = flat.size // 4
    image = Image.frombuffer("RGBA", (pixels, 1), flat.data, "raw", "RGBA", 0, 1)  # type: ignore[arg-type]
    counts = np.bincount(flat[4 * pixels :], minlength=256)
    if pixels:
        counts += np.array(image.histogram()).reshape(4, 256).sum(0)
    return _of_byte_counts(counts)


def _of_byte_counts(counts: Array) -> Histogram:
    values = np.flatnonzero(counts)
    return Histogram(Counter(dict(zip(values.tolist(), counts[values].tolist(), strict=True))))


def _count_runs(flat: Array) -> Histogram:
    # Masks are long runs of one value, so there are far fewer runs to sort than elements.
    ends = np.append(np.flatnonzero(flat[1:] != flat[:-1]), flat.size - 1)
    values, value_of_run = np.unique(flat[ends], return_inverse=True)
    counts = np.bincount(value_of_run, np.diff(ends, prepend=-1)).astype(np.int64)
    unlisted = 0
    if flat.dtype.kind == "f":
        surplus = np.flatnonzero(np.floor(values) < values)[_MOST_FRACTIONS:-1]
        unlisted = int(counts[surplus].sum())
        values, counts = np.delete(values, surplus), np.delete(counts, surplus)
    keys = map(as_key, values.tolist())
    return Histogram(Counter(dict(zip(keys, counts.tolist(), strict=True))), unlisted)


def _is_fraction(value: Number) -> bool:
    return isinstance(value, float) and math.isfinite(value)
