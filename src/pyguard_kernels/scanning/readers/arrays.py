"""NumPy's files. Nothing is unpickled."""

import math
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from pyguard_kernels.scanning.names import is_input_name, is_label_name
from pyguard_kernels.scanning.readers.mask import (
    DEFLATE,
    Mask,
    Shape,
    Stored,
    from_array,
    require_room,
)


class _Header(NamedTuple):
    shape: Shape
    is_fortran: bool
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def open_npy(path: str) -> Iterator[Stored]:
    with open(path, "rb") as file:
        header = _header(file)
    require_room(path, header.nbytes)
    yield Stored(header.shape, lambda: [from_array(np.asarray(npy.open_memmap(path, mode="r")))])


def open_npz(path: str) -> Iterator[Stored]:
    def decode(member: str, part: str) -> Iterator[Mask]:
        require_room(path, headers[member].nbytes, DEFLATE)
        with archive.open(member) as file:
            mask = from_array(npy.read_array(file, allow_pickle=False))
        yield replace(mask, part=part, left_out=left_out)

    with zipfile.ZipFile(path) as archive:
        headers = {}
        for member in archive.namelist():
            with archive.open(member) as file:
                headers[member] = _header(file)
        labels = _labels_among(headers)
        left_out = tuple(_key(member) for member in headers if member not in labels)
        for member in labels:
            part = _key(member) if len(headers) > 1 else ""
            yield Stored(headers[member].shape, partial(decode, member, part))


def _header(file: Any) -> _Header:
    is_first = npy.read_magic(file) == (1, 0)
    return _Header(*(npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(file))


def _key(member: str) -> str:
    return member.removesuffix(".npy")


def _labels_among(headers: dict[str, _Header]) -> list[str]:
    """Those named as labels and the integer arrays of their shape; or else all but the inputs."""
    named = [member for member in headers if is_label_name(_key(member))]
    others = [m for m in headers if m not in named and not is_input_name(_key(m))]
    if not named:
        return others or list(headers)
    shapes = {headers[member].shape for member in named}
    return named + [
        m for m in others if headers[m].dtype.kind in "biu" and headers[m].shape in shapes
    ]
