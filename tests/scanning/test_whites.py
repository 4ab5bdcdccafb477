"""Masks saved as 0/255 among masks of class ids are told from void."""

import numpy as np
import pytest

import pyguard_kernels as pg
from tests.scanning.masks import causes, finding, save_all, with_pixel

EMPTY = np.zeros((32, 32), np.uint8)
SQUARE = with_pixel(EMPTY, np.s_[8:24, 8:24], 1)
BORDERED = with_pixel(SQUARE, np.s_[7, 8:24], 255)


@pytest.mark.parametrize("white", [255, 65535])
@pytest.mark.parametrize("label", [1, 2])
def test_one_mask_of_many_is_named_and_nothing_is_to_be_tried(label, white):
    masks = [SQUARE * label] * 20
    masks[3] = SQUARE.astype(np.int32) * white
    result = pg.scan(masks, label + 1)
    assert causes(result) == ["saved_as_0_255", "void_label"] and "try:" not in str(result)
    saved, void = result.findings
    assert saved.sources == [3] and ("its class" in saved.text) == (label > 1)
    assert void.text.startswith("only if") and void.discards == 256


@pytest.mark.parametrize("others", [SQUARE, BORDERED])
@pytest.mark.parametrize("num_classes", [2, None])
def test_the_file_is_named_when_255_is_ignored(tmp_path, others, num_classes):
    folder = save_all(tmp_path, *[others] * 19, SQUARE * 255)
    result = pg.scan(folder, num_classes, ignore_index=255)
    warning = finding(result, "saved_as_0_255")
    assert result.ok and warning.severity == "warning" and "256 labels" in warning.text
    assert [str(source)[-7:] for source in warning.sources] == ["019.png"]


def test_suggested_settings_do_not_ignore_the_foreground():
    result = pg.scan([*[SQUARE] * 19, SQUARE * 255])
    assert causes(result) == ["saved_as_0_255", "settings"]
    assert finding(result, "settings").settings == {"num_classes": 2}


def test_many_such_masks_are_mapped_unless_void_is_in_use_too():
    masks = [SQUARE, SQUARE * 255] * 5
    mended = pg.scan(masks, **finding(pg.scan(masks, 2), "saved_as_0_255").settings)
    assert mended.ok and not mended.findings and mended.histogram[1] == 2560
    assert not finding(pg.scan([*masks, BORDERED], 2), "saved_as_0_255").settings


@pytest.mark.parametrize(
    ("masks", "num_classes"),
    [
        ([*[BORDERED] * 15, *[SQUARE] * 5], 2),
        ([*[SQUARE] * 19, BORDERED], 2),
        ([*[SQUARE] * 19, with_pixel(EMPTY, np.s_[3, 4:7], 255)], 2),
        ([with_pixel(mask, np.s_[:4], 255) for mask in (SQUARE, EMPTY, EMPTY)], 2),
        ([*[BORDERED] * 9, SQUARE * 2, SQUARE * 255], 3),
    ],
)
def test_real_void_keeps_its_plain_hint(masks, num_classes):
    (void,) = pg.scan(masks, num_classes).findings
    assert "Pass ignore_index=255" in void.text
    assert not pg.scan(masks, **void.settings).findings


def test_a_255_that_the_settings_made_or_allow_is_not_suspected():
    masks = [SQUARE, SQUARE + 1, SQUARE * 7]
    assert not pg.scan(masks, 3, ignore_index=255, mapping={7: 255}).findings
    assert not pg.scan([SQUARE, SQUARE * 255], 256).findings


def test_a_cause_that_a_few_masks_show_is_not_said_of_them_all():
    smoothed = with_pixel(SQUARE * 255, np.s_[7, 8:24], np.arange(16) * 15 + 10)
    assert "in only 1 of 20" in pg.scan([*[SQUARE] * 19, smoothed], 2).findings[0].text
