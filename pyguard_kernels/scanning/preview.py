"""Pictures of a bad mask, in which even one offending pixel among millions can be seen."""

import colorsys
import io
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from pyguard_kernels.scanning.histogram import Array
from pyguard_kernels.scanning.inspection import Offence

MARK = (213, 0, 50)
_SIDE = 320  # of the overview, in pixels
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


def draw(offence: Offence) -> Preview | None:
    """Of a volume, it shows the widest slice through the first offender."""
    shape, first = offence.labels.shape, offence.facts.positions[0]
    if len(shape) < 2:
        return None
    dims = sorted(sorted(range(len(shape)), key=lambda dim: shape[dim])[-2:])
    plane = tuple(slice(None) if dim in dims else at for dim, at in enumerate(first))
    labels, bad = offence.labels[plane], offence.bad[plane]
    row, column = (first[dim] for dim in dims)
    near = tuple(
        slice(max(at - _CLOSE_UP_RADIUS, 0), at + _CLOSE_UP_RADIUS + 1) for at in (row, column)
    )
    overview = _overview(labels, bad, row, column)
    return Preview(_png(overview), _png(_paint(labels[near], bad[near])), *overview.size)


def _overview(labels: Array, bad: Array, row: int, column: int) -> Image.Image:
    scale = _SIDE / max(labels.shape)
    rows, columns = (
        np.linspace(0, size, max(round(size * scale), 16), endpoint=False).astype(np.intp)
        for size in labels.shape
    )
    # A cell is marked if any element in it is bad: plain sampling would lose the lone ones.
    marked = np.logical_or.reduceat(np.logical_or.reduceat(bad, columns, 1), rows, 0)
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
