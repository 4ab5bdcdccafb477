"""What one mask holds. This runs on the worker threads, and shares nothing."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

import numpy as np
from PIL import Image

from pyguard_kernels.diagnosis.evidence import Facts, Number, Position
from pyguard_kernels.scanning.histogram import Array, Histogram, as_key, chunks, count_values
from pyguard_kernels.scanning.readers import Mask
from pyguard_kernels.scanning.settings import Settings

# A path, a sample's index, or the indices of a batch that cannot be taken apart.
Source: TypeAlias = str | int | tuple[int, ...]
Colour: TypeAlias = tuple[int, ...]

MOST_COLOURS = 512  # an image with more is a photograph, or a smoothed mask
_OFFENDERS = 8


class Unreadable(NamedTuple):
    source: Source
    cause: str

    @classmethod
    def because_of(cls, source: Source, error: BaseException) -> "Unreadable":
        return cls(source, f"{type(error).__name__}: {error}")


@dataclass(frozen=True)
class Offence:
    facts: Facts
    values: dict[Number, int]  # how often each bad value occurs, after the mapping
    labels: Array  # as stored
    bad: Array  # true at each offender


@dataclass(frozen=True)
class Inspection:
    source: Source
    mode: str
    histogram: Histogram = field(default_factory=Histogram)  # after the mapping
    is_spatial: bool = True
    offence: Offence | None = None
    colours: Counter[Colour] | None = None  # for a colour image; empty if it has too many


def inspect(source: Source, mask: Mask, settings: Settings) -> Inspection:
    if mask.is_colour:
        return Inspection(source, mask.mode, colours=_count_colours(np.asarray(mask.pixels)))
    stored = count_values(mask.pixels)
    histogram = stored.remapped(settings)
    is_bad = any(map(settings.rejects, histogram.counts))
    offence = _locate(np.asarray(mask.pixels), stored, histogram, settings) if is_bad else None
    is_spatial = isinstance(mask.pixels, Image.Image) or mask.pixels.ndim >= 2
    return Inspection(source, mask.mode, histogram, is_spatial, offence)


def _locate(labels: Array, stored: Histogram, histogram: Histogram, settings: Settings) -> Offence:
    good = [value for value in stored.counts if not settings.rejects(settings.remap(value))]
    flat = labels.reshape(-1)
    bad = np.empty(flat.size, bool)
    first: list[int] = []
    for start, chunk in chunks(flat):
        part = bad[start : start + chunk.size] = _is_not_in(chunk, good)
        if len(first) < _OFFENDERS:
            first += (start + np.flatnonzero(part)[: _OFFENDERS - len(first)]).tolist()
    facts = replace(
        histogram.facts(settings, labels.shape, labels.dtype.name),
        positions=[_position(index, labels.shape) for index in first],
        values=[settings.remap(as_key(flat[index].item())) for index in first],
    )
    values = {v: count for v, count in histogram.in_order().items() if settings.rejects(v)}
    return Offence(facts, values, labels, bad.reshape(labels.shape))


def _is_not_in(chunk: Array, good: list[Number]) -> Array:
    if chunk.dtype != np.uint8:
        return np.isin(chunk, np.array(good, chunk.dtype), invert=True)
    # A table look-up in bytes.translate: NumPy would first widen every byte to an index.
    table = bytes(value not in good for value in range(256))
    return np.frombuffer(chunk.tobytes().translate(table), bool)


def _position(index: int, shape: tuple[int, ...]) -> Position:
    return tuple(index // math.prod(shape[dim + 1 :]) % size for dim, size in enumerate(shape))


def _count_colours(pixels: Array) -> Counter[Colour]:
    if pixels.dtype != np.uint8:
        return Counter()
    image = Image.fromarray(pixels.reshape(-1, pixels.shape[-2], 3))
    return Counter({colour: count for count, colour in image.getcolors(MOST_COLOURS) or ()})  # type: ignore[misc]
