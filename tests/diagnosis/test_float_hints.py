from math import inf, nan

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pyguard_kernels as pg
from pyguard_kernels.diagnosis.evidence import FINITE, RANGE, Facts, Rule
from pyguard_kernels.diagnosis.hints import hints_for
from pyguard_kernels.diagnosis.numbers import nearest_in, show
from tests.diagnosis.helpers import BCE_INPUT, BCE_TARGET, advice, causes, classes, enlarged

MULTINOMIAL = Rule(RANGE, 0, 3e38, None, "multinomial", "input")
ANY_FINITE = Rule(FINITE, 0, 0, None, "check_finite", "tensor")
OVERFLOWED = torch.tensor([[1.0, 2, 3], [1, 7e4, 2]]).half()

CASES = {
    "above one": ([0.5, 1.0000001], BCE_INPUT, ["rounding"], "clamp"),
    "below zero": ([-1e-7, 0.0], BCE_INPUT, ["rounding"], "with_logits"),
    "bfloat16 step": (torch.tensor([1.008]).bfloat16(), BCE_INPUT, ["rounding"], "clamp"),
    "no sigmoid": ([0.3, -1.7, 2.4], BCE_INPUT, ["raw_scores"], "with_logits"),
    "tiny logits": ([-4e-4, 3e-4], BCE_INPUT, ["raw_scores"], "logits"),
    "NaN": ([0.3, nan], BCE_INPUT, ["nan_from_upstream"], "pg.watch"),
    "bytes": ([[0.0, 255], [255, 0]], BCE_TARGET, ["byte_scale"], "divide by 255"),
    "void target": ([0.0, 1, 255], BCE_TARGET, ["byte_scale"], "void"),
    "signs": ([-1.0, 1], BCE_TARGET, ["normalised_target"], "normalise"),
    "normalised": ([-2.1179, 2.2489], BCE_TARGET, ["normalised_target"], "Normalize"),
    "ignored target": ([-1.0, 0, 1], BCE_TARGET, ["marked_target"], "weight of 0"),
    "ids": ([0.0, 1, 2, 3], BCE_TARGET, ["class_ids_as_target"], "cross_entropy"),
    "softmax": (OVERFLOWED.float().softmax(-1), MULTINOMIAL, ["softmax_of_inf"], "all of row 1"),
    "temperature": ((torch.ones(3) / 0).softmax(0), MULTINOMIAL, ["softmax_of_inf"], "by zero"),
    "stray NaN": ([[0.5, nan, 0.5]], MULTINOMIAL, ["nan_from_upstream"], "earlier"),
    "sampled logits": ([[-0.5, 2.0]], MULTINOMIAL, ["raw_scores"], "softmax"),
    "float16": (OVERFLOWED, ANY_FINITE, ["infinity"], "65504"),
    "log of zero": ([0.0, -inf], ANY_FINITE, ["infinity"], "log(0)"),
    "ToTensor": (torch.tensor([[0, 1], [2, 3]]) / 255, classes(4), ["divided_by_255"], "ToTensor"),
    "scaled": ([0, 0.99999, 1.99998], classes(4), ["nearly_whole"], "Round"),
    "interpolated": ([[0, 0.25, 1, 2]], classes(4), ["interpolated_labels"], "nearest"),
}


@pytest.mark.parametrize("grow", [torch.as_tensor, enlarged])
@pytest.mark.parametrize("case", CASES)
def test_each_cause_is_named_at_any_size(case, grow):
    values, rule, expected, word = CASES[case]
    assert causes(grow(values), rule) == expected
    assert word in advice(grow(values), rule)


@pytest.mark.parametrize(
    ("values", "rule", "wrong"),
    [
        ([0.5, 1.0000001], BCE_INPUT, "sigmoid"),
        ([0.5, nan], BCE_INPUT, "sigmoid"),
        ([0.5, nan], BCE_INPUT, "clamp"),
        ([0.5, 1.02], BCE_INPUT, "logits"),
        ([0.3, -1.7], BCE_INPUT, "clamp"),
        ([0.3, -1.7], BCE_TARGET, "logits"),
        ([0.0, 1, 255], BCE_TARGET, "divide"),
        ([0.0, 0.2, 0.6], classes(4), "255"),
        ([0.0, 0.5], classes(4), "255"),
        ([nan, inf], Rule(RANGE, 0, inf, None, "poisson", "input"), "overflow"),
    ],
)
def test_hints_that_would_be_wrong_stay_away(values, rule, wrong):
    assert wrong not in advice(values, rule)


def test_a_bound_that_the_dtype_cannot_hold():
    with pytest.raises(pg.GuardError, match=r"float32 cannot hold the bound 0\.1") as caught:
        pg.check_range(torch.tensor([0.1]), 0, 0.1)
    assert "tensor[0] = 0.1\n" not in str(caught.value)
    with pytest.raises(pg.GuardError) as caught:
        pg.check_range(torch.tensor([0.99999994]), 1, 10**400)
    assert caught.value.report.hints[0].startswith("no known cause")


@pytest.mark.parametrize(
    ("found", "origin", "word"),
    [
        ({"nan": 1}, "", "pg.watch"),
        ({"positive_inf": 1}, "", "65504"),
        ({"negative_inf": 1}, "", "target class"),
        ({"negative_inf": 1}, "label_smoothing", "label_smoothing=0"),
    ],
)
def test_the_logit_behind_a_bad_loss(found, origin, word):
    rule = Rule(FINITE, 0, 0, None, "cross_entropy", "input", "logit", origin)
    cause, way_out = hints_for(rule, Facts((2, 3), "float16", "cpu", 1, [(0, 1)], [nan], **found))
    assert word in cause and "allow_nonfinite=True" in way_out


@given(st.floats(-6e4, 6e4, width=32), st.sampled_from(["float16", "bfloat16"]))
def test_rounding_to_a_dtype_agrees_with_torch(value, dtype):
    assert nearest_in(dtype, value) == torch.tensor(value).to(getattr(torch, dtype)).item()


@given(st.floats(allow_nan=False, allow_infinity=False, width=32))
def test_a_printed_value_identifies_the_stored_one(value):
    assert torch.tensor(float(show(value, "float32"))).item() == value
