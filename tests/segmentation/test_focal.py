import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import pyguard_kernels as pg
from tests.helpers import report_of
from tests.ops.reference import loss_and_gradient
from tests.segmentation.inputs import VOID, assert_matches, batches, one_hot, stored


def exact_terms(x, y, alpha, gamma):
    miss = x.sigmoid() * (1 - y) + (-x).sigmoid() * y
    terms = (-y * F.logsigmoid(x) - (1 - y) * F.logsigmoid(-x)) * miss**gamma
    return terms * (alpha * y + (1 - alpha) * (1 - y)) if alpha >= 0 else terms


@given(
    data=st.data(),
    batch=batches(resized=False, dims=(0, 1, 2), most_classes=8),
    dense=st.booleans(),
    alpha=st.sampled_from([0.25, -1, 1]),
    gamma=st.sampled_from([2, 2, 0, 0.5, 1, 3.5]),
    reduction=st.sampled_from(["mean", "sum", "none"]),
)
def test_any_combination_of_options(backend, data, batch, dense, alpha, gamma, reduction):
    logits, labels = batch
    y, mask = one_hot(labels, logits.shape[1]), data.draw(stored(labels))
    counted = (labels != VOID).unsqueeze(1).expand_as(y)
    if dense or logits.shape[1] == 1:
        dtype = data.draw(st.sampled_from([logits.dtype, torch.uint8]))
        mask = (torch.rand(y.shape) * (1 if dtype.is_floating_point else 2)).to(dtype)
        y, mask = mask.double(), mask.masked_fill(~counted, VOID)

    def ours(x):
        return pg.safe_sigmoid_focal_loss(
            x, backend.put(mask), alpha, gamma, reduction, ignore_index=VOID
        )

    def exact(x):
        terms = exact_terms(x, y, alpha, gamma) * counted
        return terms if reduction == "none" else getattr(terms[counted], reduction)()

    assert_matches(backend, ours, exact, logits, logits.shape * (reduction == "none"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("gamma", [2, 0.5])
def test_flat_operands_from_sure_and_right_to_sure_and_wrong(backend, dtype, gamma):
    logits = torch.linspace(-120, 120, 9003).to(dtype)
    y = torch.rand(9003).round()
    assert_matches(
        backend,
        lambda x: pg.safe_sigmoid_focal_loss(
            x, backend.put(y.to(dtype)), gamma=gamma, reduction="mean"
        ),
        lambda x: exact_terms(x, y.double(), 0.25, gamma).mean(),
        logits,
    )


@pytest.mark.parametrize("value", [3, -1, 0.5, 2**32 + 1])
@pytest.mark.parametrize("shape", [(2, 70, 61), (2, 1, 70, 61)])
def test_a_bad_id_is_reported_once_in_the_masks_own_coordinates(backend, value, shape):
    logits = torch.randn(2, 3, 70, 61).to(memory_format=torch.channels_last)
    ids = torch.zeros(shape, dtype=torch.tensor(value).dtype)
    ids[1, ..., 69, 0] = ids[0, ..., 5, 60] = value
    report = report_of(pg.safe_sigmoid_focal_loss, backend.put(logits), backend.put(ids))
    assert (report.kind, report.name, report.count, report.values) == (
        "index",
        "targets",
        2,
        [value] * 2,
    )
    assert report.positions == [tuple(place) for place in ids.nonzero().tolist()]


def test_a_mask_of_0_and_255_and_a_nan_logit(backend):
    logits, mask = torch.zeros(2, 1, 4, 4), torch.zeros(2, 4, 4, dtype=torch.uint8)
    mask[1, 2, 3] = 255
    report = report_of(pg.safe_sigmoid_focal_loss, backend.put(logits), backend.put(mask))
    assert (report.kind, report.positions) == ("range", [(1, 2, 3)])
    logits[1, 0, 2, 3] = logits[0, 0, 1, 1] = math.nan
    mask = mask.unsqueeze(1)
    report = report_of(
        pg.safe_sigmoid_focal_loss, backend.put(logits), backend.put(mask), ignore_index=255
    )
    assert (report.kind, report.name, report.positions) == ("finite", "inputs", [(0, 0, 1, 1)])


def test_a_batch_that_is_all_ignored(backend):
    ids = backend.put(torch.full((2, 4), VOID))
    with pytest.warns(pg.GuardWarning, match="all 8 targets values equal ignore_index=255"):
        loss, gradient = loss_and_gradient(
            lambda x: pg.safe_sigmoid_focal_loss(x, ids, reduction="mean", ignore_index=VOID),
            backend.put(torch.randn(2, 3, 4)),
            torch.tensor(1.0),
        )
    assert loss.isnan() and not gradient.any()


@pytest.mark.parametrize("options", [{"alpha": 2}, {"gamma": -1}, {"reduction": "all"}])
def test_options_that_make_no_sense(options):
    with pytest.raises(ValueError, match=r"^sigmoid_focal_loss: "):
        pg.safe_sigmoid_focal_loss(torch.zeros(3), torch.zeros(3), **options)
