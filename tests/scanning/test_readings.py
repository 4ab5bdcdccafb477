"""`try:` is safe to follow."""

import numpy as np
import pytest

import pyguard_kernels as pg
from tests.scanning.masks import causes, finding, stripes, with_pixel


def test_one_value_too_many_has_three_readings_each_with_its_price():
    masks = [stripes([0, 0, 0, *range(1, 12)], (10, 14))] * 5
    result = pg.scan(masks, 11)
    assert {f.cause: (f.settings, f.discards) for f in result.findings} == {
        "one_value_too_many": (
            {"num_classes": 11, "ignore_index": [255], "reduce_zero_label": True},
            150,
        ),
        "last_value_is_void": ({"num_classes": 11, "ignore_index": [11]}, 50),
        "head_too_small": ({"num_classes": 12}, 0),
    }
    assert "150 labels (21.43%)" in finding(result, "one_value_too_many").text
    shifted = pg.scan(masks, **result.findings[0].settings)
    assert "150 labels" in finding(shifted, "zero_discarded").text


@pytest.mark.parametrize(
    ("values", "settings"),
    [
        (range(12), {"num_classes": 11}),
        ([*range(12), 255], {"num_classes": 11}),
        ([*range(5), -1], {"num_classes": 4, "ignore_index": -1}),
        ([1, 2, 3], {"num_classes": 3}),
        ([0, 1, 2, 4], {"num_classes": 4}),
        ([0, 2, 5, 7], {"num_classes": 4}),
        (range(8), {"num_classes": 5}),
    ],
)
def test_each_reading_passes_and_discards_what_it_says(values, settings):
    masks = [stripes(values, (4, 26), np.int16)] * 3

    def counted(result):
        return sum(n for v, n in result.histogram.items() if v not in result.settings.ignore_index)

    result = pg.scan(masks, **settings)
    readings = [f for f in result.findings if f.cause != "void_label"]
    assert readings
    for reading in readings:
        after = pg.scan(masks, **reading.settings)
        assert after.ok and counted(result) - counted(after) == reading.discards


def test_a_gap_is_closed_and_nothing_is_shifted():
    result = pg.scan([stripes([0, 1, 2, 4])] * 3, 4)
    assert causes(result) == ["absent_class", "head_too_small"]
    assert result.findings[0].settings == {"num_classes": 4, "mapping": {4: 3}}


MASK = stripes(range(19), (64, 76))
ROWS = np.random.default_rng(0).integers(0, 19, (64, 6))


@pytest.mark.parametrize(
    "samples",
    [
        [*[MASK] * 7, with_pixel(MASK, np.s_[30, 26:32], 19)],
        [with_pixel(MASK, np.s_[30, 26:32], 19)],
        [*[MASK] * 50, with_pixel(MASK, np.s_[:], 19)],
        [*[MASK.clip(1)] * 7, with_pixel(MASK.clip(1), (0, 0), 19)],
        [with_pixel(MASK, (0, 0), 19)] * 20,
        list(with_pixel(ROWS, (41, 2), 19)),
        list(with_pixel(ROWS, np.s_[41:43, 2], 19)),
    ],
)
def test_a_few_bad_labels_are_no_reason_to_move_the_others(samples):
    result = pg.scan(samples, 19)
    assert causes(result) == ["few_bad_labels"] and "try:" not in str(result)


@pytest.mark.parametrize("value", [20, 21, 23, 26, 33, 34, 100])
def test_six_stray_pixels_are_no_other_numbering(value):
    result = pg.scan([*[MASK] * 7, with_pixel(MASK, np.s_[30, 26:32], value)], 19)
    assert causes(result) == ["few_bad_labels"]


def test_a_last_class_as_common_as_the_others_is_not_called_a_few():
    result = pg.scan([(0.5, label) for label in range(1, 201)] * 3, 200)
    assert causes(result) == ["counts_from_one", "head_too_small"]


def test_suggested_settings_do_not_shift_for_a_stray_either():
    result = pg.scan([MASK, with_pixel(MASK, (0, 0), 33)])
    assert causes(result) == ["settings", "settings_without_last"]
    assert len(pg.scan([with_pixel(MASK, (0, 0), 33)], **result.findings[1].settings).bad) == 1
