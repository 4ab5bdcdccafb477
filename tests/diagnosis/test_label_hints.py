import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.diagnosis.helpers import (
    advice,
    causes,
    classes,
    enlarged,
    indices,
    labels,
    regions,
    rows,
)

ADE = [[list(range(151))]]

# The values, the rule, exactly the causes, and words that the hints must hold.
CASES = {
    "one past": (ADE, classes(150, 255), ["one_value_too_many"], ["one past", "map it to 255"]),
    "void": ([[[0, 1, 255], [3, 2, 255]]], classes(4), ["void_label"], ["ignore_index=255"]),
    "16-bit void": ([[0, 1, 65535]], classes(4), ["void_label"], ["ignore_index=65535"]),
    "binary": ([[[0, 255, 255], [0, 0, 255]]], classes(2), ["binary_0_255"], ["> 127"]),
    "void or binary": (
        [[0, 255]],
        classes(21),
        ["void_label", "perhaps_binary_0_255"],
        ["ignore_index=255", "> 127"],
    ),
    "one past and void": (
        [[0, 1, 2, 255]],
        classes(2),
        ["one_value_too_many", "void_label"],
        ["3 outputs", "ignore_index=255"],
    ),
    "cityscapes": (
        [[[7, 8, 26], [21, 23, 33]]],
        classes(19, 255),
        ["cityscapes_label_ids"],
        ["labelTrainIds", "(7, 8) are wrong too"],
    ),
    "cityscapes or 34": (
        [list(range(34))],
        classes(19),
        ["cityscapes_label_ids", "head_too_small"],
        ["at least 34"],
    ),
    "instances": ([[7, 21, 26000, 26001, 24000]], classes(19), ["instance_ids"], ["instanceIds"]),
    "palette": ([[[0, 38], [75, 113]]], classes(4), ["palette_read_as_grey"], ["1, 2, 3"]),
    "one channel": ([[[0, 128]]], classes(2), ["palette_read_as_colour"], ["Image.open"]),
    "grey levels": ([[0, 85, 170, 255]], classes(4), ["spread_grey_levels"], ["/ 85"]),
    "smoothed": (
        [[[1, 1, 86, 170, 255, 255], [2, 2, 86, 171, 255, 255]]],
        classes(3, 255),
        ["blended_with_void"],
        ["nearest"],
    ),
    "from one": ([1, 4, 2, 3] * 4, classes(4), ["counts_from_one"], ["subtract 1", "5 outputs"]),
    "crop without 0": ([[3, 150]], classes(150, 255), ["one_value_too_many"], ["count from 1"]),
    "masks without 0": ([[[1, 2, 3]] * 4], classes(3, 255), ["counts_from_one"], ["map it to 255"]),
    "last is void": (
        [[list(range(12))]],
        classes(11),
        ["one_value_too_many"],
        ["11 is the void label", "ignore_index=11", '0 means "unlabelled"', "12 outputs"],
    ),
    "skipped class": ([[[0, 1, 2, 4]] * 8], classes(4), ["absent_class"], ["map 4 to 3"]),
    "codes": ([[[0, 205, 420]] * 8], classes(3), ["absent_class"], ["205 to 1, 420 to 2"]),
    "minus one": ([-1, 5, -1, -1], classes(6), ["minus_one"], ["-100", "ignore_index=-1."]),
    "signs": ([-1, 1], classes(2), ["plus_minus_one", "minus_one"], ["> 0"]),
    "small head": ([0, 1, 2, 4, 3], classes(2), ["head_too_small"], ["at least 5"]),
    "one output": ([0, 1], classes(1), ["single_output"], ["with_logits"]),
    "zero ignored": ([0, 1, 3], classes(3, 0), ["one_value_too_many"], ["still takes up"]),
    "wrapped": ([0, 156], classes(5), ["wrapped_ignore_value"], ["uint8"]),
    "reduced twice": ([0, 254], classes(150, 255), ["shifted_void"], ["twice"]),
    "one_hot void": ([[0, 1], [255, 1]], labels(2), ["void_label"], ["masked_fill", "mask those"]),
    "one_hot short": ([0, 1, 2, 3], labels(2), ["head_too_small"], ["num_classes"]),
    "gather": ([[2], [-100], [4]], indices(5), ["torch_ignore_value"], ["clamp(min=0)"]),
    "scatter binary": ([[0, 255]], indices(2, "scatter_"), ["binary_0_255"], ["> 127"]),
    "ctc": ([[1, 3]], labels(3, "ctc_loss", "targets"), ["ctc_alphabet"], ["alphabet size + 1"]),
    "garbage": (
        [4 * 10**18, 0, -(10**18)],
        indices(9, "index"),
        ["uninitialised_memory"],
        ["uninitialised"],
    ),
    "NaN cast": ([0, -(2**63)], indices(9, "index"), ["cast_from_nan"], ["NaN"]),
}


@pytest.mark.parametrize("grow", [torch.as_tensor, enlarged])
@pytest.mark.parametrize("case", CASES)
def test_each_cause_is_named_at_any_size(case, grow):
    values, rule, expected, words = CASES[case]
    assert causes(grow(values), rule) == expected
    for word in words:
        assert word in advice(grow(values), rule)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.float32, torch.float16])
def test_the_dtype_does_not_matter(dtype):
    assert causes(regions([0, 1, 2, 255]).to(dtype), classes(3)) == ["void_label"]


@pytest.mark.parametrize("n", [2, 19, 150, 255, 256, 1000, 50_000])
def test_off_by_one_for_any_number_of_classes(n):
    assert causes(torch.arange(n + 1), classes(n)) == ["one_value_too_many"]
    assert causes(torch.arange(n).repeat(5) + 1, classes(n)) == ["counts_from_one"]


@pytest.mark.parametrize(("n", "real"), [(2, 10), (10, 100), (1000, 21_843)])
def test_a_small_head_shows_in_a_random_batch(n, real):
    batch = torch.randint(real, (256,))
    assert f"at least {batch.max() + 1} outputs" in advice(batch, classes(n))


@pytest.mark.parametrize("n", [3, 21, 150])
@pytest.mark.parametrize(("mode", "size"), [("bilinear", 256), ("bilinear", 200), ("area", 50)])
def test_real_smoothing_is_recognised(n, mode, size):
    mask = regions([*range(min(n, 30)), *[255] * 5]).float()
    smoothed = F.interpolate(mask[None], size, mode=mode)[0].round().long()
    assert causes(smoothed, classes(n, 255))[0] == "blended_with_void"


def test_a_smoothed_binary_mask_is_not_told_to_ignore_its_foreground():
    smoothed = F.interpolate(regions([0, 255]).float()[None], 256, mode="bilinear")[0].long()
    assert "> 127" in advice(smoothed, classes(2))
    assert "ignore_index" not in advice(smoothed, classes(2))


def test_the_voc_palette_as_pillow_turns_it_grey():
    image = Image.new("P", (3, 1))
    image.putpalette([0, 0, 0, 192, 128, 128, 224, 224, 192])  # background, person, void
    image.putdata([0, 1, 2])
    grey = [list(image.convert("L").tobytes())]
    assert "entries 15, 255" in advice(grey, classes(21, 255))


@pytest.mark.parametrize("shard", [3, 64, 1000])
def test_indices_into_the_whole_batch(shard):
    picked = torch.tensor([2, 5, 4]) if shard == 3 else torch.randperm(4 * shard)[:shard]
    assert causes(picked, indices(shard, "index"))[0] == "positions_in_the_whole_batch"
    assert causes(torch.arange(shard) + 2 * shard, classes(shard)) == [
        "positions_in_the_whole_batch"
    ]


@pytest.mark.parametrize(
    ("values", "rule", "wrong"),
    [
        ([[0, 255]], classes(2), "ignore_index"),
        ([[0, 1], [255, 1]], labels(2), "> 127"),
        ([list(range(21))], classes(19), "Cityscapes"),
        ([list(range(28))], classes(19), "Cityscapes"),
        ([[7, 8, 26]], classes(10), "Cityscapes"),
        ([0, 3, 26], classes(19), "Cityscapes"),
        ([list(range(1100))], classes(150), "instance"),
        ([[0, 1, 38]], classes(4), "palette"),
        ([[*range(182), 255]], classes(171, 255), "nearest"),
        ([[*range(151), 255]], classes(21, 255), "nearest"),
        ([[0, 1, 2, 3]], classes(2), "subtract 1"),
        ([0, 1, 3], classes(3, 0), "subtract 1"),
        ([0, 1, 255], classes(255), "void"),
        ([0, 1, 255, 300, 400], classes(4), "void"),
        ([0, -1, -2, -3], classes(4), "ignore"),
        ([[0, -1, 255]], classes(4, -1), "ignore_index=255"),
        ([0, 1_700_000_000_000], indices(5), "uninitialised"),
    ],
)
def test_hints_that_would_be_wrong_stay_away(values, rule, wrong):
    assert wrong not in advice(values, rule)


@pytest.mark.parametrize("rule", [classes(4), labels(4), indices(4), rows(4)])
@pytest.mark.parametrize("values", [[0, 1, 77], [[0, 3, 1], [57, 91, 2]], [0, -7, 2], [1, 9999]])
def test_without_a_cause_there_is_still_a_next_step(values, rule):
    assert causes(values, rule) in ([], ["outside_the_grid"])
    assert "Follow" in advice(values, rule) or "If they are computed" in advice(values, rule)
    assert ("pg.scan" in advice(values, rule)) == (rule.role in ("class", "label"))


def test_one_mask_of_a_batch_is_not_taken_for_the_whole_set():
    masks = torch.randint(19, (8, 64, 64))
    masks[3, 30, 26:32] = 26
    assert causes(masks, classes(19)) == ["few_bad_labels"]
    assert "6 of 32,768, all in row 3 of the batch" in advice(masks, classes(19))
    masks[3, :32] = 19
    assert "every bad value is in row 3 of the batch of 8" in advice(masks, classes(19))


def test_token_labels_are_not_looked_for_in_files():
    text = advice([17, 128256, 90000], classes(128256))
    assert "set it to -100" in text and "never occurs" not in text and "pg.scan" not in text


def test_minus_one_may_be_a_subtraction_too_many():
    assert "undo that" in advice([-1, 0, 1, 2], classes(4))
    assert "undo that" not in advice([-1, 0, 1, 3], classes(4))


def test_the_scan_hint_repeats_the_settings_in_use():
    assert advice(ADE, classes(150, 255)).endswith("pg.scan(dataset, 150, ignore_index=255)")
    assert advice(ADE, classes(150)).endswith("pg.scan(dataset, 150)")
    assert "pg.scan" not in advice([4 * 10**18], classes(150))


@given(
    st.lists(st.integers(-3, 40) | st.sampled_from([-100, 128, 254, 255, 2**62]), max_size=12),
    st.integers(0, 25),
    st.sampled_from([labels, indices, rows]),
    st.sampled_from([(-1,), (1, -1), (-1, 1)]),
    st.sampled_from([-100, -1, 25, 255]),
)
def test_an_op_is_never_told_to_use_an_argument_that_it_lacks(values, n, rule, shape, bad):
    assert "ignore_index" not in advice(torch.tensor([*values, bad]).view(shape), rule(n))
