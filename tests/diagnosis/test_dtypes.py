import pytest
import torch

import pyguard_kernels as pg
from pyguard_kernels.runtime.casts import refuse_dtype
from tests.diagnosis.helpers import classes


def report_of(call, *arguments):
    with pytest.raises(pg.GuardError) as caught:
        call(*arguments)
    return caught.value.report


def as_target(t):
    return report_of(refuse_dtype, t, [torch.int64], "cross_entropy", "target", classes(4))


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32])
def test_class_ids_that_only_need_a_cast(dtype):
    report = as_target(torch.tensor([0, 3, 1], dtype=dtype))
    assert (report.kind, report.name, report.count) == ("dtype", "target", 0)
    assert "expected int64" in report.message
    assert report.hints[0].endswith("is lossless: use .long().")


def test_fractions_are_located_and_long_is_not_advised():
    report = as_target(torch.tensor([0.0, 2.5, 1.0]))
    assert (report.count, report.positions, report.values) == (1, [(1,)], [2.5])
    assert ".long()" not in report.message and "lossless" not in report.message


def test_a_cast_that_would_only_lead_to_the_next_error():
    report = as_target(torch.tensor([0, 1, 255], dtype=torch.int32))
    assert "not enough" in report.hints[0] and "ignore_index=255" in report.hints[1]


def test_integer_logits():
    logits = torch.ones(2, 3, dtype=torch.int64)
    report = report_of(refuse_dtype, logits, [torch.float32], "cross_entropy", "input")
    assert "swapped" in report.hints[0] and "lossless" in report.hints[1]


@pytest.mark.parametrize(
    ("t", "dtype", "lossless"),
    [
        (torch.tensor([0.1]).half(), torch.float32, True),
        (torch.tensor([0, 255]), torch.bfloat16, True),
        (torch.tensor([257, 512]), torch.bfloat16, False),
        (torch.tensor([2**24 + 1]), torch.float32, False),
        (torch.tensor([0.1], dtype=torch.float64), torch.float32, False),
        (torch.empty(3, device="meta"), torch.int64, False),
    ],
)
def test_lossless_is_claimed_only_when_known(t, dtype, lossless):
    assert ("lossless" in report_of(pg.check_dtype, t, dtype).message) == lossless


@pytest.mark.parametrize(
    ("values", "dtype", "words"),
    [
        ([3, -100], torch.uint8, "-100 would wrap round to 156"),
        ([3, 255], torch.int8, "255 would wrap round to -1"),
        ([7e4], torch.float16, "65504"),
        ([1.5], torch.int64, "round()"),
        ([0, 1 / 255, 2 / 255], torch.int64, "ToTensor"),
        ([0, 255], torch.bool, "!= 0"),
        ([float("nan")], torch.int64, "NaN was made earlier"),
    ],
)
def test_what_a_cast_would_do(values, dtype, words):
    (hint,) = report_of(pg.safe_cast, torch.tensor(values), dtype).hints
    assert words in hint
