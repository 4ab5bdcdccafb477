import json

import numpy as np
import pytest

import pyguard_kernels as pg
from tests.scanning.masks import causes, finding, save, stripes
from tests.scanning.test_command import pyguard_scan

MASK = stripes([0, 1, 2])
PHOTO = np.random.default_rng(0).integers(0, 256, (8, 12, 3), dtype=np.uint8)


def scan(root, **options):
    return pg.scan(root / "masks", 3, images=root / "images", **options)


@pytest.mark.parametrize(
    ("mask", "images"),
    [
        ("a.png", ["a.jpg"]),
        ("case_0001.png", ["case_0001.png"]),
        ("case_0001.png", ["case_0001_0000.png", "case_0001_0001.png"]),
        ("ulm/ulm_000001_gtFine_labelTrainIds.png", ["ulm/ulm_000001_leftImg8bit.png"]),
        ("a_mask.png", ["deep/a_sat.jpg"]),
        ("0006R0_f00960_L.png", ["0006R0_f00960.png"]),
    ],
)
def test_partners_are_found_and_measured(tmp_path, mask, images):
    mask = save(tmp_path / "masks" / mask, MASK)
    paths = [save(tmp_path / "images" / name, PHOTO) for name in images]
    assert scan(tmp_path).ok
    save(paths[-1], PHOTO.transpose(1, 0, 2))
    result = scan(tmp_path)
    assert not result.ok and causes(result) == ["different_sizes"]
    assert f"{mask}: 8 x 12, but {paths[-1]} is 12 x 8" in str(result)


def test_missing_partners_on_both_sides(tmp_path):
    masks = [save(tmp_path / "masks" / f"{n}.png", MASK) for n in ("train/1", "val/1", "val/2")]
    images = [save(tmp_path / "images" / f"{n}.jpg", PHOTO) for n in ("val/1", "val/2", "val/3")]
    result = scan(tmp_path)
    assert finding(result, "mask_without_image").sources == [str(masks[0])]
    assert finding(result, "image_without_mask").sources == [str(images[2])]
    run = pyguard_scan(tmp_path / "masks", "--images", tmp_path / "images", "--json")
    assert run.exit_code == 1 and not json.loads(run.stdout)["ok"]


def test_a_limit_leaves_no_image_without_its_mask(tmp_path):
    for name in "abc":
        save(tmp_path / "masks" / f"{name}.png", MASK)
        save(tmp_path / "images" / f"{name}.png", PHOTO)
    assert scan(tmp_path, limit=1).ok
    assert pg.scan(tmp_path, 3, images=tmp_path / "images").ok  # the images are no masks
    assert pg.scan(tmp_path / "masks", 3, images=tmp_path).ok  # nor the masks images


def test_one_folder_for_both(tmp_path):
    save(tmp_path / "a_mask.png", MASK), save(tmp_path / "a.png", PHOTO)
    assert pg.scan(tmp_path, 3, images=tmp_path, glob="*_mask.png").ok
    with pytest.raises(FileNotFoundError, match="glob"):
        pg.scan(tmp_path, 3, images=tmp_path)


def test_an_image_that_cannot_be_opened(tmp_path):
    save(tmp_path / "masks" / "a.png", MASK)
    save(tmp_path / "images" / "a.png", PHOTO).write_bytes(b"")
    assert causes(scan(tmp_path)) == ["unreadable_image"]


@pytest.mark.parametrize(("slices", "ok"), [(6, True), (7, False)])
@pytest.mark.parametrize("suffix", ["nii.gz", "nrrd", "mha"])
def test_volumes_of_different_formats(tmp_path, suffix, slices, ok):
    itk = pytest.importorskip("SimpleITK")
    for name, depth in (("masks/a.nii.gz", 6), (f"images/a_0000.{suffix}", slices)):
        (tmp_path / name).parent.mkdir()
        itk.WriteImage(itk.GetImageFromArray(stripes([0, 1], (depth, 8, 12))), tmp_path / name)
    assert scan(tmp_path).ok == ok
