"""What one mask holds. This runs on the worker threads, and shares nothing."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import TypeAlias

import numpy as np
from PIL import Image

from pyguard_kernels.diagnosis.evidence import Facts, Number, Position
from pyguard_kernels.scanning import preview
from pyguard_kernels.scanning.histogram import Histogram, count_values
from pyguard_kernels.scanning.readers.images import as_array
from pyguard_kernels.scanning.readers.mask import Mask, Shape
from pyguard_kernels.scanning.settings import Settings
from pyguard_kernels.scanning.sources import Flaw, Source, Unreadable
from pyguard_kernels.scanning.values import Array, array_of, as_key, chunks

Colour: TypeAlias = tuple[int, ...]

MOST_COLOURS = 512  # an image with more is a photograph, or a smoothed mask
_OFFENDERS = 8
_VALUES_KEPT = 256  # for each bad mask
_COLOUR_ROWS = 64


@dataclass
class Culprit:
    source: Source
    part: str
    facts: Facts
    values: dict[Number, int]  # how often each bad value occurs, after the mapping
    picture: preview.Preview | None


@dataclass(frozen=True)
class Inspection:
    """It holds no pixels, so that results which wait for their turn take no room."""

    source: Source
    mode: str
    shape: Shape
    histogram: Histogram = field(default_factory=Histogram)  # after the mapping
    culprit: Culprit | None = None
    colours: Counter[Colour] | None = None  # for a colour image; empty if it has too many
    no_data: Number | None = None
    left_out: tuple[str, ...] = ()


# All that one file or one sample showed.
Outcome: TypeAlias = list[Inspection | Unreadable | Flaw]


def inspect(source: Source, mask: Mask, settings: Settings, pictured_above: int) -> Inspection:
    """A bad mask with more offenders than `pictured_above` is drawn, while it is at hand."""
    pixels = mask.pixels
    shape = pixels.size[::-1] if isinstance(pixels, Image.Image) else pixels.shape
    if mask.is_colour:
        return Inspection(source, mask.mode, shape[:-1], colours=_count_colours(as_array(pixels)))
    histogram = count_values(pixels, settings)
    culprit = None
    if settings.judge(array_of(histogram.counts)):
        labels = as_array(pixels)
        facts = _locate(labels, histogram, settings)
        bad = (item for item in histogram.in_order().items() if settings.rejects(item[0]))
        picture = preview.draw(labels, facts, settings) if facts.count > pictured_above else None
        culprit = Culprit(source, mask.part, facts, dict(islice(bad, _VALUES_KEPT)), picture)
    return Inspection(
        source, mask.mode, shape, histogram, culprit, None, mask.no_data, mask.left_out
    )


def _locate(labels: Array, histogram: Histogram, settings: Settings) -> Facts:
    parts, start = [], 0
    offenders: list[tuple[int, Number]] = []
    for chunk in chunks(labels):
        if part := settings.judge(settings.remap(chunk)):
            parts.append(part)
            found = zip(part.positions, part.values, strict=True)
            offenders += [(start + at, value) for (at,), value in found]
        start += chunk.size
    facts = histogram.facts(settings, labels.shape, parts)
    assert facts is not None
    return replace(
        facts,
        dtype=labels.dtype.name,
        positions=[_position(index, labels.shape) for index, _ in offenders[:_OFFENDERS]],
        values=[as_key(value) for _, value in offenders[:_OFFENDERS]],
    )


def _position(index: int, shape: Shape) -> Position:
    return tuple(index // math.prod(shape[dim + 1 :]) % size for dim, size in enumerate(shape))


def _count_colours(pixels: Array) -> Counter[Colour]:
    colours: Counter[Colour] = Counter()
    if pixels.dtype != np.uint8:
        return colours
    for index in np.ndindex(pixels.shape[:-3]):
        for top in range(0, pixels.shape[-3], _COLOUR_ROWS):
            strip = Image.fromarray(pixels[index][top : top + _COLOUR_ROWS])
            if (found := strip.getcolors(MOST_COLOURS)) is None:
                return Counter()
            colours.update({colour: count for count, colour in found})  # type: ignore[misc]
    return colours
