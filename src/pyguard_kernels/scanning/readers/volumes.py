"""Medical formats. Whatever the library, the axes come as (x, y, z), as the headers list them."""

import math
import os
import re
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from pyguard_kernels.scanning.readers.mask import (
    DEFLATE,
    Mask,
    Stored,
    extra,
    from_array,
    require_room,
)

_SLAB = 1 << 18  # elements, or bytes
_DATA_FILE = re.compile(rb"^\s*ElementDataFile\s*[=:]\s*(.*?)\s*?(?:\n|\Z)", re.MULTILINE)
_COMPRESSED = re.compile(rb"^\s*CompressedData\s*[=:]\s*[Tt1]", re.MULTILINE)


def open_nifti(path: str) -> Iterator[Stored]:
    nibabel = extra("nibabel")
    proxy = nibabel.load(path).dataobj
    shape = tuple(map(int, proxy.shape))

    def decode() -> Iterator[Mask]:
        size, data_path = math.prod(shape), proxy.file_like
        is_compressed = data_path.lower().endswith(("gz", "bz2", "zst"))
        require_room(data_path, size * proxy.dtype.itemsize, DEFLATE if is_compressed else 1)
        # In slabs, since nibabel would first fill as much memory as the header asks for.
        with nibabel.openers.ImageOpener(data_path) as file:
            layout = (size,), proxy.dtype, proxy.offset, proxy.slope, proxy.inter
            stream = nibabel.arrayproxy.ArrayProxy(file, layout, mmap=False)
            flat = np.empty(size, stream[:1].dtype)
            for start in range(0, size, _SLAB):
                flat[start : start + _SLAB] = stream[start : start + _SLAB]
        yield from_array(flat.reshape(shape, order="F"))

    yield Stored(shape, decode)


def open_nrrd(path: str) -> Iterator[Stored]:
    nrrd = extra("nrrd", "pynrrd")
    if not os.path.getsize(path):
        raise OSError("the file is empty")
    with open(path, "rb") as file:
        header = nrrd.read_header(file)
        shape = tuple(map(int, header["sizes"]))
        yield Stored(shape, lambda: [from_array(nrrd.read_data(header, file, path))])


def open_meta_image(path: str) -> Iterator[Stored]:
    itk = extra("SimpleITK")
    reader = itk.ImageFileReader()
    reader.SetImageIO("MetaImageIO")
    reader.SetFileName(path)
    reader.ReadImageInformation()

    def decode() -> Iterator[Mask]:
        image = reader.Execute()
        _require_whole_stream(path, itk.GetArrayViewFromImage(image).nbytes)
        yield from_array(itk.GetArrayFromImage(image).T)

    yield Stored(tuple(reader.GetSize()), decode)


def _require_whole_stream(path: str, promised: int) -> None:
    """Where compressed data ends early or is damaged, ITK leaves the rest as it found it."""
    with open(path, "rb") as file:
        header = file.read(_SLAB)
    entry: Any = _DATA_FILE.search(header)  # the last line of a header
    if not _COMPRESSED.search(header, 0, entry.start()):
        return
    if entry[1].upper() == b"LOCAL":
        start = entry.end()
    else:
        path, start = os.path.join(os.path.dirname(path), os.fsdecode(entry[1])), 0
    require_room(path, promised, DEFLATE)
    stream, held = zlib.decompressobj(zlib.MAX_WBITS | 32), 0
    with open(path, "rb") as file:
        file.seek(start)
        while held < promised and not stream.eof:
            block = stream.unconsumed_tail or file.read(_SLAB)
            held += (gained := len(stream.decompress(block, _SLAB)))
            if not block and not gained:
                break
    if held < promised:
        raise OSError(f"its header promises {promised:,} bytes, and its data holds {held:,}")
