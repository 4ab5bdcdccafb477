import gzip
import math
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import pyguard_kernels as pg
from tests.scanning.masks import save, stripes, with_pixel
from tests.scanning.test_page import marked


def png(path, width, height, rows, colour=0, interlaced=0):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = struct.pack(">IIBBBBB", width, height, 8, colour, 0, 0, interlaced)
    body = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + body)


def hollow_nifti(path):
    header = pytest.importorskip("nibabel").Nifti1Header()
    header.set_data_shape((1000, 1000, 1000))
    header.set_data_dtype("f8")
    header["vox_offset"] = 352
    path.write_bytes(gzip.compress(header.binaryblock + bytes(100)))


def hollow_npy(path):
    with open(path, "wb") as file:
        header = {"descr": "<i8", "fortran_order": False, "shape": (30_000, 30_000)}
        np.lib.format.write_array_header_1_0(file, header)


def hollow_tiff(path):
    tifffile = pytest.importorskip("tifffile")
    tifffile.imwrite(path, stripes([0, 1]), metadata=None, compression="zlib")
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for tag in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            tiff.pages[0].tags[tag].overwrite(30_000)


def stretched(depth):
    def write(path):
        itk = pytest.importorskip("SimpleITK")
        itk.WriteImage(itk.GetImageFromArray(stripes([0, 1], (3, 8, 12))), path, True)
        path.write_bytes(path.read_bytes().replace(b"12 8 3", b"12 8 %d" % depth))

    return write


HOLLOW = {
    "a.png": lambda path: png(path, 32768, 32768, bytes(100), colour=6),
    "a.nii.gz": hollow_nifti,
    "a.npy": hollow_npy,
    "a.tif": hollow_tiff,
    "a.mha": stretched(4),
    "b.mha": stretched(10**7),
    "a.mhd": stretched(4),
    "a.nrrd": stretched(10**7),
}


def peak_of(scan):
    scan()  # imports its readers
    tracemalloc.start()
    try:
        return scan(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", HOLLOW)
def test_a_header_that_promises_too_much_is_refused(tmp_path, name):
    HOLLOW[name](tmp_path / name)
    result, peak = peak_of(lambda: pg.scan(tmp_path, 3))
    assert len(result.unreadable) == 1 and not result.histogram and peak < 2**21
    assert ("Size of the data" if "nrrd" in name else "promises") in result.unreadable[0].cause


@pytest.mark.parametrize(("colour", "bands"), [(0, 1), (2, 3), (4, 2), (6, 4)])
@pytest.mark.parametrize("rows", [1, 8, 63])
def test_a_png_whose_stream_ends_early_is_not_filled_with_zeros(tmp_path, colour, bands, rows):
    png(tmp_path / "a.png", 64, 64, (b"\0" + b"\1" * 64 * bands) * rows, colour)
    assert "ends before" in pg.scan(tmp_path, 3).unreadable[0].cause


@pytest.mark.parametrize("missing", [0, 1])
def test_an_interlaced_png_ends_on_an_odd_row(tmp_path, missing):
    widths = [1, 1, 2, 1, 1, 3, 2, 2, 2, 5, 5]  # the rows of the seven passes over 5 x 5
    rows = b"".join(b"\0" + b"\1" * width for width in widths[: len(widths) - missing])
    png(tmp_path / "a.png", 5, 5, rows, interlaced=1)
    assert len(pg.scan(tmp_path, 3).unreadable) == missing


@pytest.mark.parametrize("mode", ["1", "L", "P", "LA", "RGB", "RGBA", "I;16"])
@pytest.mark.parametrize("value", [0, 0x5A, 0xA5, 255])
@pytest.mark.parametrize("size", [(1, 1), (5, 3)])
def test_no_value_in_the_last_corner_is_taken_for_an_early_end(tmp_path, mode, value, size):
    result = pg.scan(save(tmp_path / "a.png", Image.new(mode, size, value)), 256)
    assert not result.unreadable


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (lambda n: np.arange(n, dtype=np.int32), {"num_classes": 19}),
        (lambda n: np.arange(n, dtype=np.int32), {}),
        (lambda n: np.random.default_rng(0).random(n, np.float32), {"num_classes": 19}),
        (lambda n: np.arange(n).astype(np.uint8), {"num_classes": 19, "mapping": {7: -1}}),
    ],
)
def test_memory_follows_the_mask_and_not_its_values(make, settings):
    mask = make(2**22).reshape(2048, -1)
    result, peak = peak_of(lambda: pg.scan([mask], limit=1, **settings))
    assert peak < 2 * mask.nbytes  # the mask itself makes it three times
    assert sum(result.histogram.values()) + result.unlisted == mask.size


def test_counts_stay_exact_where_the_values_are_too_many_to_list():
    mask = np.arange(-10_000, 30_000).reshape(200, -1)
    result = pg.scan([mask, mask[::-1]], 20_000, ignore_index=25_000)
    assert [entry.report.count for entry in result.bad] == [19_999] * 2
    assert set(result.histogram.values()) == {2} and not result.missing_classes
    assert {-10_000, 25_000, 29_999} <= result.histogram.keys()


@given(
    st.lists(st.integers(0, 12) | st.just(255), min_size=1, max_size=20),
    st.sampled_from(["u1", "i2", "u8", "f2", ">i4"]),
    st.lists(st.sampled_from([0, 3, 255, -1, math.nan]), max_size=3),
    st.booleans(),
    st.dictionaries(st.integers(-1, 12), st.integers(-2, 300), max_size=3),
)
def test_the_kernels_see_what_the_settings_make_of_a_mask(stored, dtype, ignored, reduce, mapping):
    def seen(value):
        if reduce and value != 255:
            value = 255 if value == 0 else value if value in ignored else value - 1
        return mapping.get(value, value)

    settings = {"ignore_index": ignored, "reduce_zero_label": reduce, "mapping": mapping}
    result = pg.scan([np.array(stored, dtype)], 8, **settings)
    passes = {*range(8), *(ignored or [255] * reduce)}
    bad = [((at,), v) for at, v in enumerate(map(seen, stored)) if v not in passes]
    reports = [entry.report for entry in result.bad]
    assert [found for r in reports for found in zip(r.positions, r.values, strict=True)] == bad[:8]
    assert sum(report.count for report in reports) == len(bad) and not result.unreadable


def test_a_picture_marks_what_the_kernels_reject():
    mask = stripes([0, 1, 2, 255], (9, 9), np.float32)
    for position, value in {(4, 4): 1.5, (4, 5): math.nan, (5, 4): -1, (8, 8): 3}.items():
        mask = with_pixel(mask, position, value)
    (entry,) = pg.scan([mask], 3, ignore_index=255).bad
    assert marked(entry.picture.close_up).tolist() == [[4, 4], [4, 5], [5, 4], [8, 8]]
