"""Clean means that everything which could be a mask was read in full."""

import json
import math

import numpy as np
import pytest
from PIL import Image

import pyguard_kernels as pg
from tests.scanning.masks import causes, finding, save, save_all, stripes, with_pixel
from tests.scanning.test_command import pyguard_scan

tifffile = pytest.importorskip("tifffile")

GOOD = stripes([0, 1, 2], (32, 48))
BAD = with_pixel(GOOD, (5, 7), 77)
OPAQUE = np.full_like(GOOD, 255)
GREY = {"photometric": "minisblack"}
GDAL = {"metadata": None}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("arrange", "options"),
    [
        (lambda m: np.dstack([GOOD, m]), {**GREY, "planarconfig": "contig"}),
        (lambda m: np.dstack([GOOD, m]), {**GREY, **GDAL, "planarconfig": "contig"}),
        (lambda m: np.stack([GOOD, m]), {**GREY, "planarconfig": "separate"}),
        (lambda m: np.dstack([GOOD, GOOD[:, ::-1], m]), {**GREY, "planarconfig": "contig"}),
        (lambda m: np.stack([GOOD, GOOD, GOOD, m]), {}),
        (lambda m: np.stack([GOOD, GOOD[:, ::-1], m]), {}),
        (lambda m: np.stack([[GOOD] * 4, [GOOD, GOOD, GOOD, m]]), {}),
        (lambda m: np.dstack([m, OPAQUE]), {**GREY, "extrasamples": ["unassalpha"]}),
        (lambda m: np.dstack([GOOD, OPAQUE, m]), {**GREY, "extrasamples": [2, 0]}),
        (lambda m: np.dstack([GOOD] * 3 + [m]), {"photometric": "rgb", "extrasamples": [0]}),
        (lambda m: np.dstack([m] * 3 + [OPAQUE]), {"photometric": "rgb"}),
        (lambda m: np.stack([m] * 3 + [OPAQUE]), {"photometric": "rgb", "planarconfig": 2}),
    ],
)
def test_every_band_of_a_tiff_is_read_but_alpha(tmp_path, arrange, options):
    tifffile.imwrite(tmp_path / "good.tif", arrange(GOOD), **options)
    tifffile.imwrite(tmp_path / "bad.tif", arrange(BAD), **options)
    assert pg.scan(tmp_path / "good.tif", 3).ok
    assert [list(entry.values) for entry in pg.scan(tmp_path, 3).bad] == [[77]]


@pytest.mark.parametrize("options", [GDAL, {}])
@pytest.mark.parametrize("shrink", [2, 5])
@pytest.mark.parametrize(("kind", "is_label"), [(1, False), (0, True)])
def test_only_a_declared_overview_is_left_out(tmp_path, options, shrink, kind, is_label):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        tiff.write(GOOD, tile=(16, 16), **options)
        tiff.write(GOOD[::shrink, ::shrink] + 9, tile=(16, 16), subfiletype=kind, **options)
    result = pg.scan(tmp_path, 3)
    assert not result.unreadable and bool(result.bad) == is_label


@pytest.mark.parametrize(
    ("value", "tag"), [(-9999, "-9999"), (math.nan, "nan"), (-3.4028235e38, "-3.40282346639e+38")]
)
def test_a_declared_no_data_value_is_cited_and_can_be_ignored(tmp_path, value, tag):
    mask = with_pixel(GOOD.astype(np.float32), np.s_[:4], value)
    tifffile.imwrite(tmp_path / "a.tif", mask, extratags=[(42113, "s", 0, tag)])
    result = pg.scan(tmp_path, 3)
    assert causes(result) == ["declared_no_data"] and "GDAL_NODATA" in result.findings[0].text
    assert result.findings[0].discards == 4 * 48
    assert pg.scan(tmp_path, **result.findings[0].settings).ok
    flags = pyguard_scan(tmp_path, "--num-classes", 3).stdout.split("try: ")[1].split()
    assert json.loads(pyguard_scan(tmp_path, *flags, "--json").stdout)["ok"]


def test_nan_in_a_file_is_not_blamed_on_a_model():
    result = pg.scan([with_pixel(GOOD.astype(float), (0, 0), math.nan)], 3)
    assert "watch" not in str(result) and 'ignore_index=float("nan")' in str(result)


@pytest.mark.parametrize("suffix", ["gif", "pgm", "tga", "pcx", "webp", "jp2", "sgi"])
def test_pillows_other_formats(tmp_path, suffix):
    Image.fromarray(BAD).save(tmp_path / f"a.{suffix}", lossless=True)
    (entry,) = pg.scan(save_all(tmp_path, GOOD), 3).bad
    assert (entry.values, entry.report.positions) == ({77: 1}, [(5, 7)])


def test_a_gif_with_a_palette_of_colours_holds_its_indices(tmp_path):
    image = Image.fromarray(GOOD).convert("P")
    image.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    result = pg.scan(save(tmp_path / "a.gif", image), 3)
    assert result.ok and not result.findings


@pytest.mark.parametrize("suffix", ["gif", "png"])
def test_every_frame_is_read(tmp_path, suffix):
    first, *rest = map(Image.fromarray, (GOOD, GOOD[:, ::-1], BAD))
    first.save(tmp_path / f"a.{suffix}", save_all=True, append_images=rest)
    (entry,) = pg.scan(tmp_path, 3).bad
    assert (entry.part, entry.values) == ("frame 2", {77: 1})


def test_the_fourth_band_of_cmyk_is_no_alpha(tmp_path):
    pixels = np.dstack([GOOD * 0] * 3 + [GOOD * 0 + 200])
    image = Image.frombytes("CMYK", (48, 32), pixels.tobytes())
    assert pg.scan([image], 3).histogram[200] == GOOD.size


@pytest.mark.parametrize(
    ("arrays", "parts"),
    [
        ({"arr_0": BAD}, [""]),
        ({"arr_0": GOOD, "arr_1": BAD[:9]}, ["arr_1"]),
        ({"image": GOOD + 0.5, "label": BAD, "spacing": np.array([0.5, 0.5])}, ["label"]),
        ({"data": GOOD + 100, "seg": GOOD, "rater2": BAD}, ["rater2"]),
        ({"image": GOOD + 0.5, "organs": BAD, "lesions": BAD}, ["organs", "lesions"]),
    ],
)
def test_npz(tmp_path, arrays, parts):
    np.savez_compressed(tmp_path / "a.npz", **arrays)
    result = pg.scan(tmp_path, 3)
    assert [entry.part for entry in result.bad] == parts and "1 of 1 file has" in str(result)
    assert ("arrays_left_out" in causes(result)) == bool({"image", "data"} & arrays.keys())


@pytest.mark.parametrize("suffix", ["nrrd", "nhdr", "mha", "mhd", "nii.gz", "hdr"])
@pytest.mark.parametrize("compressed", [False, True])
def test_medical_formats_agree_on_positions(tmp_path, suffix, compressed):
    itk = pytest.importorskip("SimpleITK")
    image = itk.GetImageFromArray(np.stack([GOOD, BAD]).astype(np.int16))
    itk.WriteImage(image, tmp_path / f"a.{suffix}", compressed)
    result = pg.scan(tmp_path, 3)
    assert [entry.report.positions for entry in result.bad] == [[(7, 5, 1)]]
    assert pg.scan(tmp_path, 78).ok


@pytest.mark.parametrize(
    ("name", "save_as"),
    [("a.mhd", bytes.rstrip), ("a.mhd", lambda h: h.replace(b"\n", b"\r\n")), ("a.MHD", bytes)],
)
def test_a_header_that_was_saved_by_an_editor(tmp_path, name, save_as):
    itk, header = pytest.importorskip("SimpleITK"), tmp_path / "a.mhd"
    itk.WriteImage(itk.GetImageFromArray(GOOD), header, True)
    header.rename(tmp_path / name).write_bytes(save_as((tmp_path / name).read_bytes()))
    assert pg.scan(tmp_path, 3).ok


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.h5", b"\x89HDF\r\n\x1a\n\0\0"),
        ("a.pt", b"PK\3\4\0\0"),
        ("no_suffix", b"\1\0\2"),
        ("a.txt", b"3 0.5 0.5 0.1 0.2\n"),
        ("a.csv", "a,b,c,d,e\r\n0,1,2,1,0\r\n".encode("utf-16")),
    ],
)
def test_a_file_that_may_hold_labels_and_was_not_read_is_no_pass(tmp_path, name, content):
    (save_all(tmp_path, GOOD) / name).write_bytes(content)
    result = pg.scan(tmp_path, 3)
    assert not result.ok and finding(result, "not_read").sources == [str(tmp_path / name)]
    assert "no bad labels" not in str(result) and pg.scan(tmp_path, 3, glob="*.png").ok


def test_documents_beside_the_masks_are_no_obstacle(tmp_path):
    texts = {"train.txt": "0001\n0002\n", "LICENSE": "Free.", "a.tfw": "0.5\n0\n0\n-0.5\n1\n2\n"}
    for name, text in {**texts, "Thumbs.db": "\0", "a_polygons.json": "{}"}.items():
        (tmp_path / name).write_text(text)
    assert pg.scan(save_all(tmp_path, GOOD), 3).ok


@pytest.mark.parametrize(("name", "text"), [("a.txt", "3 .5 .5 .1 .2"), ("coco.json", "{}")])
def test_annotations_in_text_are_pointed_to_the_data_sets_scan(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(FileNotFoundError, match=r"pg\.scan\(dataset\)"):
        pg.scan(tmp_path, 3)


def test_long_doubles_reach_the_json(tmp_path):
    np.save(tmp_path / "a.npy", BAD.astype(np.longdouble))
    assert json.loads(json.dumps(pg.scan(tmp_path, 3).to_dict()))["bad"][0]["values"] == {"77": 1}


@pytest.mark.parametrize(
    "names",
    [
        [f"0006R0_f{frame:05}" for frame in range(960, 2160, 30)],
        [f"tile_r{row}c{column}" for row in range(2) for column in range(3)],
        [f"scene_{a}{b}" for a in "abc" for b in "wxyz"],
    ],
)
def test_numbered_frames_are_one_kind(tmp_path, names):
    for name in names:
        save(tmp_path / f"{name}.png", stripes([0, 1, 255]))
    result = pg.scan(tmp_path, 2)
    assert len(result.groups) == 1 and causes(result) == ["void_label"]


@pytest.mark.parametrize(("images", "labels"), [("imagesTr", "labelsTr"), ("t1", "gt")])
def test_a_root_with_images_and_labels_is_told_where_the_labels_are(tmp_path, images, labels):
    for folder, pixels in ((images, np.arange(1536).reshape(32, 48) - 500), (labels, GOOD)):
        (tmp_path / folder).mkdir()
        np.save(tmp_path / folder / "a.npy", pixels.astype(np.int16))
    result = pg.scan(tmp_path, 3)
    assert not result.ok and not result.bad
    assert str(tmp_path / labels) in finding(result, "mixed").text
    assert pg.scan(tmp_path, **finding(result, "mixed").settings).ok


def test_smoothed_masks_in_one_folder_are_not_taken_for_images(tmp_path):
    save(tmp_path / "train" / "a.png", GOOD)
    save(tmp_path / "val" / "a.png", stripes(range(256), (4, 256)))
    assert len(pg.scan(tmp_path, 3).bad) == 1
