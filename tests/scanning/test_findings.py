import json
import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import pyguard_kernels as pg
from pyguard_kernels.scanning import values as value_tools
from tests.scanning.masks import causes, finding, stripes, with_pixel


def scan(*values, **settings):
    return pg.scan([stripes(each) for each in values], **settings)


@pytest.mark.parametrize(
    ("values", "settings", "cause"),
    [
        ([[0, 255], [0]], {"num_classes": 2}, "binary_0_255"),
        ([[0, 255], [0, 255]], {"num_classes": 4}, "perhaps_binary_0_255"),
        ([[0, 1, 255], [1]], {"num_classes": 2}, "void_label"),
        ([[0, 255], [1]], {"num_classes": 2}, "saved_as_0_255"),
        ([[0, 1], [2, 3]], {"num_classes": 3}, "one_value_too_many"),
        ([[1], [2, 3]], {"num_classes": 3}, "counts_from_one"),
        ([[0, 255], [0]], {"num_classes": 2, "ignore_index": 255}, "foreground_ignored"),
        ([[0, 1]], {"num_classes": 2, "reduce_zero_label": True}, "foreground_ignored"),
        ([[0, 255]], {}, "settings"),
        ([[0, 1, 255], [4]], {}, "settings"),
        ([[0, 38], [75]], {}, "palette_read_as_grey"),
        ([[0, 128, 255]], {}, "spread_grey_levels"),
    ],
)
def test_the_cause_comes_from_the_whole_set_and_its_fix_works(values, settings, cause):
    result = scan(*values, **settings)
    assert causes(result)[0] == cause and result.ok == (not settings)
    assert scan(*values, **result.findings[0].settings).ok


def test_a_report_carries_the_hints_of_the_set_not_of_its_own_mask():
    (entry,) = scan([0, 255], [1], num_classes=2).bad
    assert (entry.source, entry.report.count, entry.report.values) == (0, 48, [255] * 8)
    saved, void = entry.report.hints
    assert saved.startswith("1 of 2 masks holds 255") and "void" in void


def test_suggested_settings():
    result = scan([0, 1, 255], [4])
    assert finding(result, "settings").settings == {"num_classes": 5, "ignore_index": [255]}
    assert finding(result, "settings_without_zero").settings["num_classes"] == 4


def test_sets_that_are_in_range_but_ruinous():
    assert causes(result := scan([0], [0], num_classes=4)) == ["all_zero"] and not result.ok
    assert not scan([255], num_classes=4, ignore_index=255).ok
    assert scan([0], [0], [1], num_classes=4, limit=2).ok  # too early to tell
    assert not scan([0], [1], num_classes=2).findings


def test_a_few_blank_masks_are_named_but_pass():
    result = scan([0, 1], [255], [1], num_classes=2, ignore_index=255)
    assert result.ok and finding(result, "all_ignored").sources == [1]


def test_classes_that_never_occur():
    result = scan([0, 1], [5], num_classes=9, ignore_index=8)
    assert result.missing_classes == [2, 3, 4, 6, 7] and "2..4, 6..7" in str(result)
    assert "6..999999999999" in str(scan([0, 1], [5], num_classes=10**12))


def test_the_loss_sees_the_reduction_and_then_the_map():
    result = scan(
        [0, 1, 2, 3, 4, 255], num_classes=3, reduce_zero_label=True, mapping={0: 1, 1: 0, 3: 7}
    )
    assert result.histogram == {0: 16, 1: 16, 2: 16, 7: 16, 255: 32}
    report = result.bad[0].report
    assert (report.positions[0], report.values[0]) == ((0, 4), 7)


def test_several_values_can_be_ignored():
    assert scan([0, 1, 254, 255], num_classes=2, ignore_index=[254, 255]).ok


def test_a_float_image_is_counted_exactly_but_not_listed_in_full():
    noise = np.random.default_rng(0).random((3, 100, 100)) + 0.001
    result = pg.scan(with_pixel(noise, (0, 0, 0), math.nan))
    assert [entry.report.count for entry in result.bad] == [10_000] * 3
    assert len(result.histogram) < 300
    assert (
        json.loads(json.dumps(result.to_dict(), allow_nan=False))["bad"][0]["first_value"] == "NaN"
    )


def test_a_mask_of_many_chunks(monkeypatch):
    monkeypatch.setattr(value_tools, "_LEAST_CHUNK", 7)
    for dtype in (np.uint8, np.int32):
        mask = with_pixel(stripes([0, 1], dtype=dtype), np.s_[:, 11], 5)
        result = pg.scan([mask], 2)
        assert result.histogram == {0: 48, 1: 40, 5: 8}
        assert result.bad[0].report.positions == [(row, 11) for row in range(8)]


@given(
    arrays.arrays(
        st.sampled_from(["u1", "i1", "u2", "i4", "i8", "u8", "f2", "f4", "f8", "?"]),
        arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=5),
    ),
    st.integers(1, 300),
    st.sampled_from([None, 0, 255, -1]),
)
def test_a_scan_agrees_with_the_native_check(labels, n, ignore_index):
    labels = labels.T
    result = pg.scan([labels], n, ignore_index=ignore_index)
    assert not result.unreadable and str(result)
    assert {v: c for v, c in result.histogram.items() if v == v} == Counter(
        v for v in labels.ravel().tolist() if v == v
    )
    try:
        pg.check_index(labels, n, ignore_index=ignore_index)
    except pg.GuardError as error:
        ours = result.bad[0].report
        assert (ours.count, ours.positions) == (error.report.count, error.report.positions)
        np.testing.assert_array_equal(ours.values, error.report.values)
    else:
        assert not result.bad
