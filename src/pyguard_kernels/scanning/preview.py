"""Pictures of a bad mask, in which even one offending pixel among millions can be seen."""

import colorsys
import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from pyguard_kernels.diagnosis.evidence import Facts
from pyguard_kernels.scanning.settings import Settings
from pyguard_kernels.scanning.values import Array, chunks, is_among

MARK = (213, 0, 50)
_SIDE = 320  # of the overview, in pixels
_BAND = 8  # rows of the overview that are marked at a time
_CLOSE_UP_RADIUS = 7
_FEW = 0.01  # the share of an overview below which offenders are enlarged

# Pale blues, against which the mark stands out without telling red from green. Stepping by
# irrational shares keeps neighbouring ids apart.
_SHADES = np.array(
    [
        colorsys.hls_to_rgb(0.5 + i * 0.377 % 1 * 0.2, 0.94 - i * 0.618 % 1 * 0.36, 0.3)
        for i in range(256)
    ]
)
_PALETTE = (255 * _SHADES).astype(np.uint8)


@dataclass(frozen=True)
class Preview:
    overview: bytes  # PNG
    close_up: bytes  # of the first offender, one pixel for each element
    width: int  # of the overview
    height: int


def draw(labels: Array, facts: Facts, settings: Settings) -> Preview | None:
    """Of a volume, it shows the widest slice through the first offender."""
    shape, first = labels.shape, facts.positions[0]
    if len(shape) < 2:
        return None
    dims = sorted(sorted(range(len(shape)), key=lambda dim: shape[dim])[-2:])
    plane = tuple(slice(None) if dim in dims else at for dim, at in enumerate(first))
    labels = labels[plane]
    row, column = (first[dim] for dim in dims)
    near = tuple(
        slice(max(at - _CLOSE_UP_RADIUS, 0), at + _CLOSE_UP_RADIUS + 1) for at in (row, column)
    )
    offenders = partial(_offenders, facts, settings)
    overview = _overview(labels, offenders, row, column)
    close_up = _paint(labels[near], offenders(labels[near]))
    return Preview(_png(overview), _png(close_up), *overview.size)


def _offenders(facts: Facts, settings: Settings, stored: Array) -> Array:
    """Whatever is not among the values that the kernels found to be valid."""
    parts = []
    for labels in map(settings.remap, chunks(stored)):
        good = is_among(labels, settings.let_through)
        if facts.lowest_valid is not None:
            inside = (labels >= facts.lowest_valid) & (labels <= facts.highest_valid)
            good |= inside & (np.floor(labels) == labels) if facts.fractional else inside
        parts.append(~good)
    return np.concatenate(parts).reshape(stored.shape)


def _overview(
    labels: Array, offenders: Callable[[Array], Array], row: int, column: int
) -> Image.Image:
    scale = _SIDE / max(labels.shape)
    rows, columns = (
        np.linspace(0, size, max(round(size * scale), 16), endpoint=False).astype(np.intp)
        for size in labels.shape
    )
    # A cell is marked if any element in it is bad: plain sampling would lose the lone ones.
    marked = np.empty((len(rows), len(columns)), bool)
    ends = np.maximum(np.append(rows[1:], len(labels)), rows + 1)
    for first in range(0, len(rows), _BAND):
        tops = rows[first : first + _BAND]
        bad = offenders(labels[tops[0] : ends[first + len(tops) - 1]])
        by_row = np.logical_or.reduceat(bad, columns, 1)
        marked[first : first + _BAND] = np.logical_or.reduceat(by_row, tops - tops[0], 0)
    are_few = marked.mean() < _FEW
    if are_few:
        marked = (
            np.asarray(Image.fromarray(marked).convert("L").filter(ImageFilter.MaxFilter(5))) > 0
        )
    image = _paint(labels[np.ix_(rows, columns)], marked)
    if are_few:
        x = (column + 0.5) * len(columns) / labels.shape[1]
        y = (row + 0.5) * len(rows) / labels.shape[0]
        ImageDraw.Draw(image).ellipse((x - 13, y - 13, x + 13, y + 13), outline=MARK, width=2)
    return image


def _paint(labels: Array, marked: Array) -> Image.Image:
    with np.errstate(invalid="ignore"):  # NaN gets any shade, and is painted over
        colours = _PALETTE[labels.astype(np.int64) % 256]
    colours[marked] = MARK
    return Image.fromarray(colours)


def _png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()
