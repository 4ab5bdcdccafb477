"""Many CUDA blocks describe a failure together, and must find every fact that the CPU does."""

import math
import re

import pytest
import torch

import pyguard_kernels as pg
from pyguard_kernels import _native
from pyguard_kernels.diagnosis.evidence import RANGE, WHOLE
from pyguard_kernels.runtime import backend
from tests.helpers import DTYPES, bits_of, report_of

SHAPE = (7, 90, 61)


def any_bits(dtype):
    t = torch.randint(256, (math.prod(SHAPE) * dtype.itemsize,), dtype=torch.uint8)
    return t.view(dtype).view(SHAPE)


def a_few_extremes(dtype):
    t = torch.randint(5, SHAPE).to(dtype)
    raw = bits_of(t).view(-1)
    limits = torch.iinfo(raw.dtype)
    raw[torch.randperm(len(raw))[:4]] = torch.tensor([limits.min, limits.max, -1, 100]).to(raw)
    return t


@pytest.mark.parametrize("make", [any_bits, a_few_extremes])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_fact_of_a_scan_is_the_cpus(gpu, make, dtype):
    t = make(dtype)
    rules = (WHOLE, 1, 2, 4), (WHOLE, -3, 0, 9), (RANGE, 0.5, 1.5, None)
    for view, rule in zip([t, t.permute(2, 0, 1), t[:, 1::2]], rules, strict=True):
        expected = _native.scan(view, rule)
        found = backend.native.take(backend.native.scan(view.to(gpu), rule))
        assert repr({**found, "device": "cpu"}) == repr(expected)


def scattered(t, value, share):
    return t.masked_fill(torch.rand(t.shape) < share, value)


def class_losses(shape):
    logits = torch.randn(shape)
    labels = torch.randint(shape[1], logits[:, 0].shape)
    yield pg.safe_cross_entropy, logits, scattered(labels, shape[1] + 1, 0.3)
    for value in math.nan, -math.inf:
        yield pg.safe_cross_entropy, scattered(logits, value, 0.7), labels
    yield pg.safe_binary_cross_entropy, logits.mT, logits.mT.sigmoid()
    yield pg.safe_binary_cross_entropy_with_logits, scattered(logits, math.inf, 0.01), logits > 0


@pytest.mark.parametrize("shape", [(3, 5, 40, 33), (40, 700), (6, 4500), (2, 1100, 9)])
def test_every_report_of_a_loss_is_the_cpus(gpu, shape, monkeypatch):
    for loss, *tensors in class_losses(shape):
        reports = []
        for native, device in (backend.native, gpu), (_native, "cpu"):
            with monkeypatch.context() as patch:
                patch.setattr(backend, "native", native)
                report = report_of(loss, *(t.to(device) for t in tensors))
            reports.append(re.sub(r"cuda:\d", "cpu", str(report)) + repr(report))
        assert reports[0] == reports[1]


def test_weights_that_cancel_are_described_by_one_block(gpu):
    logits, labels = torch.randn(9000, 2, device=gpu), torch.arange(9000, device=gpu) // 4500
    with pytest.warns(pg.GuardWarning, match="sum to 0"):
        pg.safe_cross_entropy(logits, labels, torch.tensor([1.0, -1.0], device=gpu))


@pytest.mark.parametrize("share", [0, 1e-4, 0.5])
@pytest.mark.parametrize("shape", [(), (3, 5), SHAPE])
def test_a_scan_that_also_writes_the_stand_in(gpu, shape, share):
    target = scattered(torch.randint(5, shape), 7, share).permute(list(range(len(shape)))[::-1])
    labels, poison = (
        torch.empty(target.shape, dtype=torch.int64, device=gpu),
        torch.ones(()).to(gpu),
    )
    rule = WHOLE, 0, 3, 4
    found = backend.native.take(
        backend.native.stand_in_labels(target.to(gpu), rule, labels, poison)
    )
    assert (found and {**found, "device": "cpu"}) == _native.scan(target, rule)
    assert torch.equal(labels.cpu(), target.clamp(max=4))
    assert str(poison.item()) == ("nan" if found else "-0.0")
