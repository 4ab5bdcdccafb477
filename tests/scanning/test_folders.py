import gc
import os
import tracemalloc

import numpy as np
import pytest

import pyguard_kernels as pg
from tests.scanning.masks import causes, finding, save, save_all, stripes, with_pixel

CLEAN = stripes([0, 1, 2])


def coloured(mask):
    return np.array([[0, 0, 0], [128, 64, 128], [0, 0, 142]], np.uint8)[mask]


def test_junk_is_skipped_counted_and_named(tmp_path):
    save(tmp_path / "deep" / "er" / "a b.png", CLEAN)
    save(tmp_path / ".ipynb_checkpoints" / "a.png", CLEAN + 9)
    (tmp_path / "deep" / "._a b.png").write_bytes(b"\0\5\26\7")
    (tmp_path / "notes.txt").touch()
    (tmp_path / "deep" / "loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe.png")
    result = pg.scan(tmp_path, 3)
    assert result.ok and result.scanned == 1 and result.skipped.counts.total() == 5
    assert "._a b.png" in str(result) and "notes.txt" in str(result)


def test_linked_folders_are_followed_and_broken_links_listed(tmp_path):
    root = tmp_path / "root"
    root.mkdir()
    (root / "train").symlink_to(save_all(tmp_path / "elsewhere", CLEAN))
    (root / "gone.png").symlink_to(tmp_path / "nothing")
    result = pg.scan(root, 3)
    assert result.scanned == 2 and "FileNotFoundError" in result.unreadable[0].cause


def test_overlapping_paths_count_once(tmp_path):
    inner = save_all(tmp_path / "inner", CLEAN, CLEAN)
    assert pg.scan([tmp_path, inner, inner / "000.png", str(tmp_path)], 3).scanned == 2


@pytest.mark.parametrize(
    ("glob", "count"), [("*_m.png", 2), ("*_M.PNG", 2), ("val/*", 1), ("**/*.png", 3), ("x*", 1)]
)
def test_glob(tmp_path, glob, count):
    for name in ("train/1_m.png", "val/2_m.png", "x.png"):
        save(tmp_path / name, CLEAN)
    assert pg.scan(tmp_path, 3, glob=glob).scanned == count


def test_no_masks_is_an_error_not_a_pass(tmp_path):
    (tmp_path / "a.json").touch()
    with pytest.raises(FileNotFoundError, match=r"(?s)no masks found.*a\.json"):
        pg.scan(tmp_path, 3)
    with pytest.raises(FileNotFoundError, match="no file or folder"):
        pg.scan(tmp_path / "typo", 3)


@pytest.mark.parametrize("images", [1, 5])
@pytest.mark.parametrize("settings", [{}, {"num_classes": 19, "ignore_index": 255}])
def test_a_cityscapes_folder_is_grouped_and_given_its_glob(tmp_path, images, settings):
    for number in range(images):
        stem = f"{tmp_path}/ulm/ulm_{number:06}_gtFine"
        save(tmp_path / f"{stem}_labelIds.png", stripes([7, 8, 21, 26, 33]))
        save(tmp_path / f"{stem}_labelTrainIds.png", stripes([0, 1, 8, 13, 18, 255]))
        save(tmp_path / f"{stem}_instanceIds.png", stripes([7, 26001, 26002], dtype=np.uint16))
        save(tmp_path / f"{stem}_color.png", np.dstack([coloured(CLEAN), CLEAN * 0 + 255]))
    result = pg.scan(tmp_path, **settings)
    assert [group.count for group in result.groups] == [images] * 4
    if settings:
        assert finding(result, "cityscapes_label_ids").glob == "*_labelIds.png"
    advice = finding(result, "mixed").settings
    assert advice["glob"] == "*_labelTrainIds.png"
    assert pg.scan(tmp_path, **advice).ok


def test_words_in_names_are_not_taken_for_kinds(tmp_path):
    for name in ("big_cat", "small_dog", "old_cat"):
        save(tmp_path / f"{name}.png", CLEAN)
    assert len(pg.scan(tmp_path, 3).groups) == 1


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_photographs_beside_the_masks(tmp_path, suffix):
    photo = np.random.default_rng(0).integers(0, 256, (40, 40, 3), dtype=np.uint8)
    save(tmp_path / "images" / f"000.{suffix}", photo)
    save_all(tmp_path / "masks", CLEAN)
    result = pg.scan(tmp_path, 3)
    assert causes(result) == ["mixed", "photographs"] and not result.bad
    assert (f"{tmp_path}/masks" if suffix == "png" else "*.png") in finding(result, "mixed").text


def test_colour_coded_masks_are_one_finding_with_their_table(tmp_path):
    background = coloured(CLEAN * 0)
    result = pg.scan(save_all(tmp_path, *[coloured(CLEAN)] * 30, background), 3)
    assert not result.ok and not result.bad and causes(result) == ["colour_coded"]
    assert result.findings[0].colours == {(0, 0, 0): 960, (128, 64, 128): 960, (0, 0, 142): 960}
    assert "(128, 64, 128)" in str(result)


def test_one_colour_image_does_not_hide_the_other_rgb_masks(tmp_path):
    greys = [np.dstack([mask] * 3) for mask in (CLEAN, CLEAN + 5)]
    result = pg.scan(save_all(tmp_path, coloured(CLEAN), *greys), 3)
    assert len(result.bad) == 1
    assert finding(result, "colour_coded").sources == [str(tmp_path / "000.png")]


def test_workers_do_not_change_the_result(tmp_path):
    save_all(tmp_path, *[with_pixel(CLEAN, (n % 8, 1), n) for n in range(40)])
    assert pg.scan(tmp_path, 20, workers=1).to_dict() == pg.scan(tmp_path, 20, workers=4).to_dict()
    assert pg.scan(tmp_path, 20, limit=7).scanned == 7


def test_clean_files_leave_nothing_behind(tmp_path):
    def peak(count):
        folder = save_all(tmp_path / str(count), *[CLEAN] * count)
        gc.collect()
        tracemalloc.start()
        try:
            assert pg.scan(folder, 3, workers=1).scanned == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)
    assert peak(1200) - peak(300) < 900 * 50  # a path alone would take twice that
