"""Reads a file's stored values, with one library for each format.

A reader yields a `Stored` for each array in the file, from its header alone. To add a format, write
one and give it its suffixes in `_readers`.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import cache

from pyguard_kernels.scanning.readers import arrays, images, tiff, volumes
from pyguard_kernels.scanning.readers.mask import Mask, Shape, Stored

MAX_PIXELS = 2**30  # 32,768 squared; aerial masks reach about 20,000 squared


def suffix_of(name: str) -> str | None:
    """The suffix in lower case, if there is a reader for it."""
    parts = name.lower().rsplit(".", 2)
    suffixes = ("." + ".".join(parts[start:]) for start in range(1, len(parts)))
    return next(filter(_readers().__contains__, suffixes), None)


def read(path: str, max_pixels: int) -> Iterator[Mask]:
    """Every array in the file that could be labels, decoded one at a time."""
    is_empty = True
    for stored in _open(path):
        if (pixels := math.prod(stored.shape)) > max_pixels:
            raise ValueError(
                f"its {pixels:,} pixels exceed the limit of {max_pixels:,}, which --max-pixels sets"
            )
        is_empty = False
        yield from stored.decode()
    if is_empty:
        raise ValueError("it holds no array")


def shape_of(path: str) -> Shape:
    """Of the first array, without its colour channels. Only the header is read."""
    with closing(_open(path)) as contents:  # type: ignore[type-var]
        for stored in contents:
            return stored.shape
    raise ValueError("it holds no array")


@contextmanager
def strict_decoders() -> Iterator[None]:
    """Our pixel limit stands in for Pillow's, and no decoder may pass over a damaged file."""
    with images.strictly(), tiff.strictly():
        yield


def _open(path: str) -> Iterator[Stored]:
    return _readers()[suffix_of(path) or ""](path)


@cache
def _readers() -> dict[str, Callable[[str], Iterator[Stored]]]:
    return {
        **dict.fromkeys(images.suffixes(), images.open_image),
        **dict.fromkeys((".tif", ".tiff", ".btf"), tiff.open_tiff),
        ".npy": arrays.open_npy,
        ".npz": arrays.open_npz,
        **dict.fromkeys((".nii", ".nii.gz", ".hdr", ".mgh", ".mgz"), volumes.open_nifti),
        **dict.fromkeys((".nrrd", ".nhdr"), volumes.open_nrrd),
        **dict.fromkeys((".mha", ".mhd"), volumes.open_meta_image),
    }
