"""Every format that Pillow decodes, in all its frames."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
from PIL import GifImagePlugin, Image, ImageFile, ImageSequence

from pyguard_kernels.scanning.readers import tiff
from pyguard_kernels.scanning.readers.mask import (
    DEFLATE,
    Mask,
    Stored,
    from_array,
    from_channels,
    require_room,
)
from pyguard_kernels.scanning.values import Array

JPEG = "JPEG"
GREY_GIF = "grey GIF"

# Pillow only recognises these, or hands them to another program.
_NOT_DECODED = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
_NOT_LABELS = ("A", "a", "X")  # alpha and padding
_STRIP = 1 << 18  # pixels


@cache
def suffixes() -> dict[str, str]:
    """The format of each suffix, with those of any plugin that is loaded."""
    known = Image.registered_extensions()
    decoded = Image.OPEN.keys() - _NOT_DECODED
    return {suffix: name for suffix, name in known.items() if name in decoded or name == "MPO"}


@contextmanager
def strictly() -> Iterator[None]:
    gif = GifImagePlugin
    saved = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, gif.LOADING_STRATEGY
    Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = None, False
    gif.LOADING_STRATEGY = gif.LoadingStrategy.RGB_AFTER_DIFFERENT_PALETTE_ONLY
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, gif.LOADING_STRATEGY = saved


def open_image(path: str) -> Iterator[Stored]:
    with Image.open(path, formats=_formats()) as image:
        if image.format == "TIFF":  # under another suffix
            yield from tiff.open_tiff(path)
        elif (frames := getattr(image, "n_frames", 1)) > 1 and image.format != "MPO":
            yield Stored((frames, image.height, image.width), lambda: _frames(image))
        else:
            yield Stored((image.height, image.width), lambda: [_still(path, image)])


def from_image(image: Image.Image, part: str = "") -> Mask:
    mode = f"{image.mode} {JPEG}" if image.format in ("JPEG", "MPO") else image.mode
    if image.format == "GIF" and image.mode == "P" and _has_grey_palette(image):
        # GIF has no grey mode. A writer numbers the levels that each file happens to use.
        return Mask(image.convert("L"), GREY_GIF, part=part)
    if image.mode in ("L", "P"):
        image.load()
        return Mask(image, mode, part=part)  # a copy can cost as much as the decoding
    pixels = as_array(image)
    mask = from_channels(pixels, mode) if pixels.ndim == 3 else from_array(pixels, mode)
    return Mask(mask.pixels, mode, mask.is_colour, part)


def as_array(pixels: Array | Image.Image) -> Array:
    """Without alpha. It copies in strips, where `np.asarray` would hold the image twice more."""
    if not isinstance(pixels, Image.Image):
        return pixels
    (width, height), bands = pixels.size, pixels.getbands()
    kept = len(bands) - (pixels.mode != "LAB" and len(bands) > 1 and bands[-1] in _NOT_LABELS)
    dtype = np.uint8 if pixels.mode == "1" else np.asarray(pixels.crop((0, 0, 1, 1))).dtype
    array = np.empty((height, width, kept), dtype)
    rows = max(1, _STRIP // max(width, 1))
    for top in range(0, height, rows):
        strip = np.asarray(pixels.crop((0, top, width, min(top + rows, height))))
        array[top : top + rows] = np.atleast_3d(strip)[..., :kept]
    return array if len(bands) > 1 else array[..., 0]


@cache
def _formats() -> tuple[str, ...]:
    return tuple(dict.fromkeys(("PNG", *(n for n in suffixes().values() if n != "MPO"))))


def _frames(image: Image.Image) -> Iterator[Mask]:
    for number, frame in enumerate(ImageSequence.Iterator(image)):
        yield from_image(frame, f"frame {number}")


def _still(path: str, image: Image.Image) -> Mask:
    if image.format == "PNG":
        _load_every_row(path, image)
    mask = from_image(image)
    if mask.pixels is not image:
        image.close()  # frees its pixels
    return mask


def _load_every_row(path: str, image: Image.Image) -> None:
    """Pillow takes a stream that ends early for the image's end, and leaves the rest at 0."""
    bands = len(image.getbands())
    bits = 1 if image.mode in ("1", "L", "P") else 8 * max(bands, 2)  # at the least
    require_room(path, image.width * image.height * min(bits, 16) // 8, DEFLATE)
    # Marks in the corner that is decoded last show it for free. One may be a true value by chance.
    if unchanged := _marks_left(image, 0xA5):
        with Image.open(path, formats=["PNG"]) as again:
            if unchanged & _marks_left(again, 0x5A):
                raise OSError("its data ends before the last row that its header promises")


def _marks_left(image: Image.Image, mark: int) -> set[tuple[int, int]]:
    canvas = Image.new(image.mode, image.size, None)
    right, bottom = image.width - 1, image.height - 1
    corner = {(right, bottom), (max(right - 1, 0), bottom), (right, max(bottom - 1, 0))}
    for point in corner:  # an interlaced file ends on its last odd row or column
        canvas.putpixel(point, mark)
    marked = canvas.getpixel((right, bottom))
    image.im = canvas.im
    image.load()
    return {point for point in corner if image.getpixel(point) == marked}


def _has_grey_palette(image: Image.Image) -> bool:
    palette = image.getpalette() or []
    return bool(palette) and palette[0::3] == palette[1::3] == palette[2::3]
