"""Counts how often each value occurs, which is all that a clean mask needs.

Classes, ignored values, NaN and Inf are always listed. Of the rest, which an image has by the
million, only the lowest and the highest are, so that every listed count is exact.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np
from PIL import Image

from pyguard_kernels.diagnosis.evidence import Facts, Number
from pyguard_kernels.scanning.settings import Settings
from pyguard_kernels.scanning.values import Array, array_of, as_key, chunks, is_among

MOST_CLASSES = 1 << 20  # that are always listed
_MOST_WHOLES = 4096
_MOST_FRACTIONS = 256


@dataclass
class Histogram:
    """Of the values after the mapping, keyed by `as_key`."""

    counts: Counter[Number] = field(default_factory=Counter)
    unlisted: int = 0  # elements whose value was counted, but not kept
    stored_zeros: int = 0  # before the mapping
    # The listed values that may have to give way to lower ones.
    wholes: set[Number] = field(default_factory=set)
    fractions: set[Number] = field(default_factory=set)

    @property
    def total(self) -> int:
        return self.counts.total() + self.unlisted

    def add(self, other: "Histogram") -> None:
        self.counts.update(other.counts)
        self.unlisted += other.unlisted
        self.stored_zeros += other.stored_zeros
        for own, new, most in (
            (self.wholes, other.wholes, _MOST_WHOLES),
            (self.fractions, other.fractions, _MOST_FRACTIONS),
        ):
            own |= new
            if len(own) > most + 1:
                surplus = sorted(own)[most:-1]
                own.difference_update(surplus)
                self.unlisted += sum(map(self.counts.pop, surplus))

    def in_order(self) -> dict[Number, int]:
        return dict(sorted(self.counts.items(), key=lambda item: (item[0] is math.nan, item[0])))

    def facts(self, settings: Settings, shape: tuple[int, ...], parts: list[Facts]) -> Facts | None:
        """As if the counted labels were one tensor. `parts` cover its offenders."""
        values = [value for value in self.counts if value not in settings.let_through]
        facts = settings.judge(array_of(values))
        if facts is None:
            return None

        def as_counted(value: Number | None) -> Number | None:
            return None if value is None else as_key(value)

        return replace(
            facts,
            shape=shape,
            count=sum(part.count for part in parts),
            positions=[],
            values=[],
            last_position=None,
            distinct=list(map(as_key, facts.distinct)),
            ignored=sum(self.counts[value] for value in settings.ignore_index),
            nan=sum(part.nan for part in parts),
            positive_inf=self.counts[math.inf],
            negative_inf=self.counts[-math.inf],
            fractional=sum(part.fractional for part in parts),
            lowest=as_counted(facts.lowest),
            highest=as_counted(facts.highest),
            lowest_valid=as_counted(facts.lowest_valid),
            highest_valid=as_counted(facts.highest_valid),
        )


def total_of(histograms: Iterable[Histogram]) -> Histogram:
    total = Histogram()
    for histogram in histograms:
        total.add(histogram)
    return total


def count_values(labels: Array | Image.Image, settings: Settings) -> Histogram:
    if isinstance(labels, Image.Image):
        counts = np.array(labels.histogram())
    elif labels.dtype == np.uint8:
        parts = chunks(labels, "K", least=1 << 20)  # counting bytes takes no room
        counts = sum(map(_count_bytes, parts), np.zeros(256, np.int64))
    else:
        return total_of(_listing(*_count_runs(chunk), settings) for chunk in chunks(labels, "K"))
    values = np.flatnonzero(counts)
    return _listing(values, counts[values], settings)


def _count_bytes(flat: Array) -> Array:
    # Pillow counts the bands of an RGBA image in separate tables, so a run of equal bytes does not
    # wait on one counter: five times the speed of np.bincount, and without the GIL.
    pixels = flat.size // 4
    image = Image.frombuffer("RGBA", (pixels, 1), flat.data, "raw", "RGBA", 0, 1)  # type: ignore[arg-type]
    counts = np.bincount(flat[4 * pixels :], minlength=256)
    if pixels:
        counts += np.array(image.histogram()).reshape(4, 256).sum(0)
    return counts


def _count_runs(flat: Array) -> tuple[Array, Array]:
    # Masks are long runs of one value, so there are far fewer runs to sort than elements.
    ends = np.append(np.flatnonzero(flat[1:] != flat[:-1]), flat.size - 1)
    return _merged(flat[ends], np.diff(ends, prepend=-1))


def _merged(values: Array, counts: Array) -> tuple[Array, Array]:
    distinct, places = np.unique(values, return_inverse=True)
    return distinct, np.bincount(places, counts).astype(np.int64)


def _listing(values: Array, counts: Array, settings: Settings) -> Histogram:
    """`values` are as stored, distinct and in order."""
    histogram = Histogram(stored_zeros=int(counts[values == 0].sum()))
    if settings.remaps:
        values, counts = _merged(settings.remap(values), counts)
    if values.dtype.kind == "f":
        values = values.astype(np.float64)
    always = max(256, min(settings.num_classes or 0, MOST_CLASSES))
    if values.dtype.kind == "f" or (
        values.size and not 0 <= values[0] <= values[-1].item() < always
    ):
        is_spare = np.isfinite(values) & ~is_among(values, settings.let_through)
        is_whole = np.floor(values) == values
        is_class = is_whole & (values >= 0) & (values < np.int64(always))
        is_listed = np.ones(values.size, bool)
        for listed, among, most in (
            (histogram.wholes, is_spare & is_whole & ~is_class, _MOST_WHOLES),
            (histogram.fractions, is_spare & ~is_whole, _MOST_FRACTIONS),
        ):
            is_listed[np.flatnonzero(among)[most:-1]] = False
            listed.update(map(as_key, values[among & is_listed].tolist()))
        histogram.unlisted = int(counts[~is_listed].sum())
        values, counts = values[is_listed], counts[is_listed]
    histogram.counts.update(dict(zip(map(as_key, values.tolist()), counts.tolist(), strict=True)))
    return histogram
