"""TIFF: every page and every band, but for overviews and what the file declares to be alpha."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from pyguard_kernels.diagnosis.evidence import Number
from pyguard_kernels.scanning.readers.mask import (
    DEFLATE,
    Mask,
    Shape,
    Stored,
    extra,
    from_array,
    from_channels,
    require_room,
)
from pyguard_kernels.scanning.values import Array, as_key

_GDAL_NODATA = 42113
_ALPHA = (1, 2)  # of ExtraSamples
_COLOUR = (2, 6)  # of PhotometricInterpretation: RGB and YCbCr
_SEPARATE = 2  # of PlanarConfiguration
_MOST_COMPRESSION = {1: 1, 5: 4096, 8: DEFLATE, 32946: DEFLATE, 32773: 128}
_DECODING = {"maxworkers": 1, "buffersize": 1 << 20}


@contextmanager
def strictly() -> Iterator[None]:
    def fail(record: logging.LogRecord) -> bool:
        # tifffile only logs a broken chain of pages, and returns those before the break.
        if record.levelno >= logging.ERROR:
            raise OSError(f"damaged TIFF: {record.getMessage()}")
        return "GDAL_NODATA" not in record.getMessage()  # that tag is parsed here

    logging.getLogger("tifffile").addFilter(fail)
    try:
        yield
    finally:
        logging.getLogger("tifffile").removeFilter(fail)


def open_tiff(path: str) -> Iterator[Stored]:
    with extra("tifffile").TiffFile(path) as tiff:
        # tifffile takes any page of half the size for a level, whether it says so or not.
        levels = [level for series in tiff.series for level in series.levels]
        stacks = [level for level in levels if not _is_aside(level.keyframe)] or levels
        layouts = {(s.shape, s.dtype, s.axes, _bands(s.keyframe)) for s in stacks}
        if len(layouts) == 1:  # one stack, or pages that were appended singly
            shape = (len(stacks),) * (len(stacks) > 1) + _shape(stacks[0])
            yield Stored(shape, partial(_decode, path, stacks, ""))
            return
        for number, stack in enumerate(stacks):
            yield Stored(_shape(stack), partial(_decode, path, [stack], f"image {number}"))


def _is_aside(page: Any) -> bool:
    return bool(page.is_reduced or page.is_mask)


def _bands(page: Any) -> tuple[bool, tuple[int, ...]]:
    """Whether the first three bands are a colour, and which bands are alpha."""
    first_extra = page.samplesperpixel - len(page.extrasamples)
    alpha = tuple(first_extra + at for at, kind in enumerate(page.extrasamples) if kind in _ALPHA)
    return page.photometric in _COLOUR and not _are_slices(page), alpha


def _are_slices(page: Any) -> bool:
    """tifffile stores a stack of three or four slices as planes of RGB or RGBA."""
    return bool(page.is_shaped and page.planarconfig == _SEPARATE and page.photometric in _COLOUR)


def _shape(stack: Any) -> Shape:
    sizes = zip(stack.axes, stack.shape, strict=True)
    return tuple(size for axis, size in sizes if axis != "S" or _are_slices(stack.keyframe))


def _decode(path: str, stacks: list[Any], part: str) -> Iterator[Mask]:
    first, page = stacks[0], stacks[0].keyframe
    for stack in stacks:
        _require_data(path, stack)
    if len(stacks) == 1:
        pixels = first.asarray(**_DECODING)
    else:
        pixels = np.empty((len(stacks), *first.shape), first.dtype)
        for place, stack in enumerate(stacks):
            pixels[place] = stack.asarray(**_DECODING)
    axis = first.axes.find("S") - len(first.axes) if "S" in first.axes else None
    if axis is None and page.samplesperpixel > 1:  # axes that the writer named itself
        axis = -3 if page.planarconfig == _SEPARATE else -1
    for mask in [from_array(pixels)] if axis is None else _of_bands(pixels, axis, page):
        name = ", ".join(filter(None, (part, mask.part)))
        yield replace(mask, part=name, no_data=_no_data(page))


def _of_bands(pixels: Array, axis: int, page: Any) -> Iterator[Mask]:
    bands = np.moveaxis(pixels, axis, -1)
    is_colour, alpha = _bands(page)
    if alpha and _are_slices(page):
        pixels = np.moveaxis(bands[..., :-1], -1, axis) if _is_opaque(bands[..., -1]) else pixels
        alpha = ()
    if is_colour:
        yield from_channels(bands[..., :3], f"{pixels.dtype.name} RGB")
    elif not alpha:
        yield from_array(pixels)
        return
    others = [band for band in range(3 * is_colour, bands.shape[-1]) if band not in alpha]
    for band in others:
        is_alone = others == [0]
        yield replace(from_array(bands[..., band]), part="" if is_alone else f"band {band}")


def _is_opaque(band: Array) -> bool:
    return band.dtype.kind == "u" and bool(band.min() == np.iinfo(band.dtype).max)


def _require_data(path: str, stack: Any) -> None:
    """tifffile fills in for pages and strips that are missing."""
    key, promised = stack.keyframe, 0
    for page in stack.pages:
        if page is None or len(page.dataoffsets) < math.prod(key.chunked):
            raise OSError("its header promises pages, strips or tiles that the file does not have")
        if all(page.databytecounts):  # a sparse file leaves out its empty tiles, and may
            promised += key.size * key.bitspersample // 8 if not key.is_subsampled else 0
    if compression := _MOST_COMPRESSION.get(key.compression):
        require_room(path, promised, compression)


def _no_data(page: Any) -> Number | None:
    try:
        declared = float(page.tags.valueof(_GDAL_NODATA, ""))
    except ValueError:
        return None
    with np.errstate(over="ignore"):  # the tag has more digits than a float32, or fewer
        return as_key(page.dtype.type(declared).item() if page.dtype.kind == "f" else declared)
