"""What the readers give, and what they share."""

import importlib
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from PIL import Image

from pyguard_kernels.diagnosis.evidence import Number
from pyguard_kernels.scanning.values import Array

Shape: TypeAlias = tuple[int, ...]

DEFLATE = 1032  # the most bytes that one byte of a zlib or gzip stream can stand for


@dataclass(frozen=True)
class Mask:
    pixels: Array | Image.Image  # an image has one band of bytes
    mode: str  # Pillow's mode, or the dtype
    is_colour: bool = False  # then the last dimension holds red, green and blue
    part: str = ""  # which array of its file, where there are several
    no_data: Number | None = None  # the value that the file declares to mean "nothing here"
    left_out: tuple[str, ...] = ()  # arrays of the file that were not taken for labels


class Stored(NamedTuple):
    """An array as its header describes it. It can be decoded until the reader moves on."""

    shape: Shape
    decode: Callable[[], Iterable[Mask]]


def from_array(pixels: Array, mode: str = "") -> Mask:
    if pixels.dtype.kind not in "biuf":
        raise TypeError(f"labels must be real numbers, and these have dtype {pixels.dtype}")
    mode = mode or pixels.dtype.name
    if pixels.dtype.itemsize > 8:
        pixels = pixels.astype(np.float64)  # no tensor holds a long double
    return Mask(pixels.astype(np.uint8) if pixels.dtype == bool else pixels, mode)


def from_channels(pixels: Array, mode: str) -> Mask:
    """Equal channels are one, and three that differ are a colour."""
    first = pixels[..., 0]
    if all(np.array_equal(first, pixels[..., c]) for c in range(1, pixels.shape[-1])):
        return from_array(first, mode)
    return Mask(pixels, mode, is_colour=True) if pixels.shape[-1] == 3 else from_array(pixels, mode)


def require_room(path: str, promised: int, compression: int = 1) -> None:
    """Refuses a header that promises more bytes than a file of this size can hold."""
    if promised > compression * (size := os.path.getsize(path)):
        raise OSError(
            f"its header promises {promised:,} bytes, which a file of {size:,} cannot hold"
        )


def extra(module: str, package: str = "") -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        package = package or module
        raise ImportError(f"reading this format needs {package}: pip install {package}") from None
