import os
import pickle
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile

import pyguard_kernels as pg
from tests.scanning.masks import causes, finding, save, save_all, stripes, with_pixel

MASK = with_pixel(stripes([0, 1, 2]), (5, 7), 9)


def palette(mask):
    image = Image.fromarray(mask).convert("P")
    image.putpalette(np.random.default_rng(0).integers(0, 256, 768).tolist())
    return image


def npy(convert):
    return lambda path, mask: np.save(path, convert(mask))


def image(convert):
    return lambda path, mask: save(path, convert(mask))


def tiff(convert):
    return lambda path, mask: pytest.importorskip("tifffile").imwrite(path, convert(mask))


def nifti(path, mask):
    nibabel = pytest.importorskip("nibabel")
    nibabel.save(nibabel.Nifti1Image(mask.astype(np.float32), np.eye(4)), path)


WRITERS = {
    "grey.png": save,
    "UPPER CASE 掩码.PNG": save,
    "palette.png": image(palette),
    "16-bit.png": image(lambda mask: mask.astype(np.uint16)),
    "rgb.png": image(lambda mask: np.dstack([mask] * 3)),
    "rgba.png": image(lambda mask: np.dstack([mask] * 3 + [255 - mask])),
    "alpha.png": image(lambda mask: np.dstack([mask, 255 - mask])),
    "grey.bmp": save,
    "palette.bmp": image(palette),
    "int64.npy": npy(lambda mask: mask.astype(np.int64)),
    "big-endian.npy": npy(lambda mask: mask.astype(">i2")),
    "fortran.npy": npy(np.asfortranarray),
    "half.npy": npy(lambda mask: mask.astype(np.float16)),
    "int64.tif": tiff(lambda mask: mask.astype(np.int64)),
    "rgb.tiff": tiff(lambda mask: np.dstack([mask] * 3)),
    "float.nii": nifti,
    "float.nii.gz": nifti,
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_stored_ids(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path, MASK)
    before = path.read_bytes()
    result = pg.scan(tmp_path, 3)
    assert result.histogram == {0: 32, 1: 31, 2: 32, 9: 1}
    (entry,) = result.bad
    assert (entry.source, entry.values, entry.report.positions) == (str(path), {9: 1}, [(5, 7)])
    assert path.read_bytes() == before


def test_one_bit_is_0_and_1(tmp_path):
    result = pg.scan(save(tmp_path / "a.png", stripes([0, 1]) > 0), 2)
    assert result.ok and result.histogram == {0: 48, 1: 48}


def test_modes_may_differ_within_one_set(tmp_path):
    save_all(tmp_path, stripes([0, 1]), palette(stripes([2])), stripes([0], dtype=np.uint16))
    result = pg.scan(tmp_path, 3)
    assert result.ok and not result.findings and len(result.groups) == 3


@pytest.mark.parametrize("page_by_page", [False, True])
def test_every_page_of_a_tiff_stack_is_read(tmp_path, page_by_page):
    tifffile = pytest.importorskip("tifffile")
    stack = with_pixel(stripes([0, 1, -1], (6, 8, 12), np.int8), (5, 2, 3), 7)
    for part in stack if page_by_page else [stack]:
        tifffile.imwrite(tmp_path / "a.tif", part, append=True)
    assert pg.scan(tmp_path, 2, ignore_index=-1).bad[0].report.positions == [(5, 2, 3)]


def test_a_tiff_stack_that_lost_its_last_pages_is_not_passed_as_shorter(tmp_path):
    tifffile = pytest.importorskip("tifffile")
    path = tmp_path / "a.tif"
    for page in stripes([0, 1], (6, 64, 64)):
        tifffile.imwrite(path, page, append=True, metadata=None)
    with tifffile.TiffFile(path) as stack:
        cut = stack.pages[3].offset
    path.write_bytes(path.read_bytes()[:cut])
    assert len(pg.scan(path, 2).unreadable) == 1


def test_scaled_labels_are_told_to_round(tmp_path):
    nifti(tmp_path / "a.nii.gz", stripes([0, 1, 2], (4, 5, 6), np.float32) * 0.99999)
    assert causes(pg.scan(tmp_path, 3))[-1] == "nearly_whole"


def test_jpeg_is_named_as_lossy(tmp_path):
    save(tmp_path / "a.jpg", with_pixel(stripes([0], (32, 32)), np.s_[5:20, 5:20], 255))
    result = pg.scan(tmp_path, 2)
    assert not result.ok and "lossy" in finding(result, "lossy").text


@pytest.mark.parametrize("name", ["grey.png", "grey.bmp", "int64.npy", "int64.tif", "float.nii.gz"])
@pytest.mark.parametrize("kept", [0, 0.6])
def test_a_truncated_file_is_listed_and_the_scan_goes_on(tmp_path, name, kept, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)  # as training scripts do
    path = tmp_path / name
    WRITERS[name](path, np.random.default_rng(0).integers(0, 3, (64, 64), dtype=np.uint8))
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    result = pg.scan(save_all(tmp_path, MASK), 3)
    assert [entry.source for entry in result.unreadable] == [str(path)]
    assert len(result.bad) == 1 and result.scanned == 2
    assert ImageFile.LOAD_TRUNCATED_IMAGES


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_nothing_is_unpickled(tmp_path):
    payload = MakesAFolder(str(tmp_path / "unpickled"))
    np.save(tmp_path / "objects.npy", np.array([payload]), allow_pickle=True)
    (tmp_path / "pickle.npy").write_bytes(pickle.dumps(payload))
    assert len(pg.scan(tmp_path, 2).unreadable) == 2
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize("name", ["grey.png", "int64.npy", "rgb.tiff", "float.nii"])
def test_the_pixel_limit_is_adjustable(tmp_path, name):
    WRITERS[name](tmp_path / name, MASK)
    assert "limit of 95" in pg.scan(tmp_path, 10, max_pixels=95).unreadable[0].cause
    assert pg.scan(tmp_path, 10, max_pixels=96).ok


def test_a_huge_image_is_refused_from_its_header(tmp_path):
    path = save(tmp_path / "a.png", MASK)
    data = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", 100_000, 100_000) + data[24:29]
    path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    assert "10,000,000,000 pixels" in pg.scan(path, 3).unreadable[0].cause


def test_pillows_lower_limit_does_not_apply_and_is_put_back(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert pg.scan(save_all(tmp_path, MASK), 10).ok
    assert Image.MAX_IMAGE_PIXELS == 10
