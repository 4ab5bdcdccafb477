"""A mask saved as 0/255 among masks of 0 and 1 is not called void, and real void still is."""

import pytest
import torch

import pyguard_kernels as pg
from tests.diagnosis.helpers import BCE_TARGET, advice, causes, classes, indices, labels

PLAIN = "255 is the usual void label. Pass ignore_index=255."


def squares(count, odd=(), white=255):
    masks = torch.zeros(count, 32, 32, dtype=torch.long)
    masks[:, 8:24, 8:24] = 1
    masks[list(odd)] *= white
    return masks


@pytest.mark.parametrize("rule", [classes(2), labels(2), indices(2)])
@pytest.mark.parametrize("white", [255, 65535])
@pytest.mark.parametrize(("count", "odd"), [(2, [0]), (4, [3]), (16, [3]), (16, [3, 9])])
def test_white_in_a_part_of_the_batch(count, odd, white, rule):
    masks = squares(count, odd, white)
    text = advice(masks, rule)
    assert causes(masks, rule) == ["saved_as_0_255"]
    assert f"saved as 0/{white}" in text and f"discards {256 * len(odd)} labels" in text
    assert "ignore_index" not in text


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, y: pg.safe_binary_cross_entropy(x.sigmoid(), y),
        lambda x, y: pg.safe_dice_loss(x, y, activation="sigmoid"),
        pg.safe_sigmoid_focal_loss,
    ],
)
def test_the_target_of_a_binary_loss(loss):
    with pytest.raises(pg.GuardError) as caught:
        loss(torch.zeros(8, 1, 32, 32), squares(8, [3])[:, None].float())
    (hint,) = caught.value.report.hints
    assert "row 3" in hint and "saved as 0/255" in hint


def test_a_binary_loss_that_can_ignore_void_says_so():
    masks = squares(8)
    masks[:, 0] = 255
    with pytest.raises(pg.GuardError, match="pass it as ignore_index"):
        pg.safe_dice_loss(torch.zeros(8, 1, 32, 32), masks, activation="sigmoid")


@pytest.mark.parametrize(("rule", "dtype"), [(classes(2), torch.long), (BCE_TARGET, torch.float32)])
def test_a_batch_that_cannot_tell_says_what_to_look_for(rule, dtype):
    for masks in squares(8, [0, 7]), squares(8, [3]).flatten():
        assert "holds 255 and no 1" in advice(masks.to(dtype), rule)
    assert "change only those that hold 255" in advice(squares(1, [0]).to(dtype), rule)


def test_real_void_keeps_its_plain_hint():
    bordered, speck = squares(8), squares(8)
    bordered[1:, 7, 8:24], speck[3, 7, 8:11] = 255, 255
    assert advice(bordered, classes(2)).splitlines()[0] == PLAIN
    for masks, count in (bordered, 3), (speck, 2):
        assert advice(masks, classes(count)).splitlines()[:-1] == [PLAIN]


@pytest.mark.parametrize("value", [255, -1, 77, 0.5, torch.nan])
def test_one_mask_is_named_whatever_its_bad_value(value):
    masks = squares(8).float() * 2
    masks[5, :16] = value
    assert "row 5 of the batch of 8" in advice(masks, classes(3))
