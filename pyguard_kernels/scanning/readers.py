"""Reads a file's stored values, as the usual loader would, with one library for each format."""

import importlib
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageFile

from pyguard_kernels.scanning.histogram import Array

MAX_PIXELS = 2**30  # 32,768 squared; aerial masks reach about 20,000 squared
JPEG = "JPEG"


@dataclass(frozen=True)
class Mask:
    pixels: Array | Image.Image  # an image has one band of bytes
    mode: str  # Pillow's mode, or the dtype
    is_colour: bool = False  # then the last dimension holds red, green and blue


def suffix_of(name: str) -> str | None:
    """The suffix in lower case, if there is a reader for it."""
    return next(filter(name.lower().endswith, _READERS), None)


def read(path: str, max_pixels: int) -> Mask:
    return _READERS[suffix_of(path) or ""](path, max_pixels)


def from_image(image: Image.Image) -> Mask:
    mode = f"{image.mode} {JPEG}" if image.format in ("JPEG", "MPO") else image.mode
    if image.mode in ("L", "P"):
        image.load()
        return Mask(image, mode)  # the copy into an array can cost as much as the decoding
    pixels = np.asarray(image)
    return _from_channels(pixels, mode) if pixels.ndim == 3 else from_array(pixels, mode)


def from_array(pixels: Array, mode: str = "") -> Mask:
    if pixels.dtype.kind not in "biuf":
        raise TypeError(f"labels must be real numbers, and these have dtype {pixels.dtype}")
    mode = mode or pixels.dtype.name
    return Mask(pixels.astype(np.uint8) if pixels.dtype == bool else pixels, mode)


@contextmanager
def strict_decoders() -> Iterator[None]:
    """Our pixel limit stands in for Pillow's, and no decoder may pass over a damaged file."""

    def fail(record: logging.LogRecord) -> bool:
        # tifffile only logs a broken chain of pages, and returns those before the break.
        if record.levelno >= logging.ERROR:
            raise OSError(f"damaged TIFF: {record.getMessage()}")
        return True

    saved = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
    Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = None, False
    logging.getLogger("tifffile").addFilter(fail)
    try:
        yield
    finally:
        logging.getLogger("tifffile").removeFilter(fail)
        Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = saved


def _from_channels(pixels: Array, mode: str) -> Mask:
    """Alpha is left out, and equal channels are one."""
    first = pixels[..., 0]
    if pixels.shape[-1] < 3 or all(np.array_equal(first, pixels[..., c]) for c in (1, 2)):
        return from_array(first, mode)
    return Mask(pixels[..., :3], mode, is_colour=True)


def _require_at_most(max_pixels: int, pixels: int) -> None:
    if pixels > max_pixels:
        raise ValueError(
            f"its {pixels:,} pixels exceed the limit of {max_pixels:,}, which --max-pixels sets"
        )


def _extra(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ImportError(f"reading this format needs {module}: pip install {module}") from None


def _read_image(path: str, max_pixels: int) -> Mask:
    with Image.open(path, formats=("PNG", "BMP", "JPEG")) as image:
        _require_at_most(max_pixels, image.width * image.height)
        return from_image(image)


def _read_npy(path: str, max_pixels: int) -> Mask:
    mapped = np.lib.format.open_memmap(path, mode="r")  # reads the header only, and never a pickle
    _require_at_most(max_pixels, mapped.size)
    return from_array(np.asarray(mapped))


def _read_tiff(path: str, max_pixels: int) -> Mask:
    with _extra("tifffile").TiffFile(path) as tiff:
        stacks = tiff.series  # one, or one for each page if they were appended singly
        _require_at_most(max_pixels, sum(s.size // s.sizes.get("sample", 1) for s in stacks))
        pixels = np.stack([s.asarray() for s in stacks]) if stacks[1:] else stacks[0].asarray()
        axes = stacks[0].axes
    if "S" in axes and pixels.shape[channels := axes.index("S") - len(axes)] <= 4:
        return _from_channels(np.moveaxis(pixels, channels, -1), f"{pixels.dtype.name} RGB")
    return from_array(pixels)


def _read_nifti(path: str, max_pixels: int) -> Mask:
    volume = _extra("nibabel").load(path)
    _require_at_most(max_pixels, math.prod(volume.shape))
    return from_array(np.asarray(volume.dataobj))


_READERS: dict[str, Callable[[str, int], Mask]] = {
    **dict.fromkeys((".png", ".bmp", ".jpg", ".jpeg"), _read_image),
    ".npy": _read_npy,
    **dict.fromkeys((".tif", ".tiff"), _read_tiff),
    **dict.fromkeys((".nii", ".nii.gz"), _read_nifti),
}
