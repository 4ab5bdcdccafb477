import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import pyguard_kernels as pg
from tests.conftest import Backend
from tests.helpers import report_of
from tests.ops.reference import loss_and_gradient
from tests.segmentation.inputs import VOID, assert_matches, batches, resize, stored

ONE = torch.tensor(1.0)


def compare(backend, logits, labels, mask, weight=None, align_corners=False, **options):
    def ours(x):
        return pg.safe_cross_entropy(
            x,
            backend.put(mask),
            backend.put(weight),
            ignore_index=VOID,
            upsample=True,
            align_corners=align_corners,
            allow_nonfinite=x.dtype == torch.float16,  # its sums overflow
            **options,
        )

    def exact(x):
        x = resize(x, labels.shape[1:], align_corners)
        return F.cross_entropy(
            x, labels, None if weight is None else weight.double(), ignore_index=VOID, **options
        )

    assert_matches(
        backend, ours, exact, logits, labels.shape * (options.get("reduction") == "none")
    )


@settings(max_examples=settings().max_examples // 2)
@given(
    data=st.data(),
    batch=batches(resized=True),
    weighted=st.booleans(),
    align_corners=st.booleans(),
    smoothing=st.sampled_from([0.0, 0.0, 0.1, 1.0]),
    reduction=st.sampled_from(["mean", "sum", "none"]),
)
def test_any_combination_of_options(
    backend, data, batch, weighted, align_corners, smoothing, reduction
):
    logits, labels = batch
    weight = torch.rand(logits.shape[1]) + 0.1 if weighted else None
    mask = data.draw(stored(labels))
    compare(
        backend,
        logits,
        labels,
        mask,
        weight,
        align_corners,
        label_smoothing=smoothing,
        reduction=reduction,
    )


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize(
    ("points", "outputs"),
    [
        ((33, 33), (513, 130)),
        ((20, 70), (80, 280)),
        ((9, 10, 35), (30, 20, 70)),
        ((90, 99), (31, 20)),
    ],
)
def test_sizes_that_take_several_bands_and_columns(backend, points, outputs, align_corners):
    logits, labels = torch.randn(2, 3, *points), torch.randint(3, (2, *outputs))
    compare(backend, logits, labels, labels, align_corners=align_corners)


@pytest.mark.parametrize("loss", [pg.safe_cross_entropy, pg.safe_dice_loss])
def test_huge_logits_have_probabilities_of_0_and_1(backend, loss):
    """Unless one kernel rounds a resized logit unlike the one that found the max."""
    labels = backend.put(torch.randint(5, (2, 36, 44)))
    logits = backend.put(torch.randn(2, 5, 9, 11) * 1e9)
    _, gradient = loss_and_gradient(lambda x: loss(x, labels, upsample=True), logits, ONE)
    assert gradient.abs().sum() <= 2.001


def test_bands_of_several_rows(gpu):
    logits, labels = torch.randn(700, 2, 19, 2), torch.randint(2, (700, 30, 3))
    compare(Backend(gpu), logits, labels, labels)


def test_results_repeat_bit_for_bit(backend):
    logits, labels = torch.randn(2, 9, 40, 24), backend.put(torch.randint(9, (2, 300, 96)))
    threads, runs = torch.get_num_threads(), []
    try:
        for count in 1, 2, 3:
            torch.set_num_threads(count)
            for loss in pg.safe_cross_entropy, pg.safe_dice_loss:
                runs += loss_and_gradient(
                    lambda x, f=loss: f(x, labels, upsample=True), backend.put(logits), ONE
                )
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(result, runs[i % 4]) for i, result in enumerate(runs))


def test_probabilities_are_resized_by_torch():
    logits, target = torch.randn(2, 3, 4, 5), torch.randn(2, 3, 8, 9).softmax(1)
    loss = pg.safe_cross_entropy(logits, target, upsample=True)
    torch.testing.assert_close(loss, F.cross_entropy(resize(logits, (8, 9)), target))


class LargestTensor(TorchDispatchMode):
    numel = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for t in result if isinstance(result, tuple) else [result]:
            self.numel = max(self.numel, t.numel() if isinstance(t, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("loss", [pg.safe_cross_entropy, pg.safe_dice_loss])
def test_nothing_larger_than_the_small_logits_is_built_or_saved(loss):
    logits, labels = torch.randn(2, 5, 8, 8, requires_grad=True), torch.randint(5, (2, 64, 64))
    with LargestTensor() as largest:
        loss(logits, labels, upsample=True).backward()
    assert largest.numel == logits.numel()


LOSSES = [pg.safe_cross_entropy, pg.safe_dice_loss, pg.overlap_sums, pg.confusion_matrix]


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("value", [5, -1, 2.5, math.nan])
def test_a_bad_label_is_reported_in_the_masks_own_coordinates(backend, loss, value):
    logits = backend.put(torch.randn(2, 5, 6, 7))
    mask = torch.zeros(2, 1, 24, 30, dtype=torch.tensor(value).dtype)
    mask[1, 0, 23, 29] = mask[0, 0, 3, 11] = value
    report = report_of(loss, logits, backend.put(mask), upsample=True)
    assert (report.kind, report.name, report.count) == ("index", "target", 2)
    assert report.positions == [(0, 0, 3, 11), (1, 0, 23, 29)]


@pytest.mark.parametrize("loss", LOSSES)
def test_a_nan_logit_is_named_unless_only_ignored_labels_see_it(backend, loss):
    logits, labels = torch.randn(2, 5, 6, 7), torch.zeros(2, 24, 28, dtype=torch.int64)
    logits[0, 4, 0, 0] = logits[1, 3, 5, 2] = math.nan
    labels[0, :6, :6] = -100
    report = report_of(loss, backend.put(logits), backend.put(labels), upsample=True)
    assert (report.kind, report.name, report.positions) == ("finite", "input", [(1, 3, 5, 2)])
    labels[1] = -100
    loss(backend.put(logits), backend.put(labels), upsample=True)
    _, gradient = loss_and_gradient(
        lambda x: pg.safe_dice_loss(x, backend.put(labels), cross_entropy=1, upsample=True),
        backend.put(logits),
        ONE,
    )
    assert gradient.isfinite().all() and not gradient[1].any()


def test_finite_logits_whose_loss_overflows(backend):
    logits, labels = torch.tensor([[[-6e4], [6e4]]]).half(), torch.zeros(1, 3, dtype=torch.int64)
    arguments = backend.put(logits), backend.put(labels)
    assert "input is finite" in str(
        report_of(pg.safe_cross_entropy, *arguments, reduction="none", upsample=True)
    )


def test_a_batch_that_is_all_ignored(backend):
    labels = backend.put(torch.full((1, 8, 8), -100))
    with pytest.warns(pg.GuardWarning, match="0/0"):
        loss, gradient = loss_and_gradient(
            lambda x: pg.safe_cross_entropy(x, labels, upsample=True),
            backend.put(torch.randn(1, 3, 2, 2)),
            ONE,
        )
    assert loss.isnan() and not gradient.any()


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("shape", [(2, 16, 20), (2, 1, 16, 20)])
def test_a_size_mismatch_suggests_upsample(loss, shape):
    report = report_of(loss, torch.zeros(2, 3, 4, 5), torch.zeros(shape, dtype=torch.int64))
    assert report.kind == "shape" and "upsample=True" in report.hints[0]


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
@pytest.mark.parametrize("sizes", [(4, 5), (8, 10)])
def test_every_kernel_sees_an_edit_behind_autograds_back(backend, activation, sizes):
    logits = torch.randn(2, 3, 4, 5, device=backend.device, requires_grad=True)
    labels = torch.zeros(2, *sizes, device=backend.device)
    loss = pg.safe_dice_loss(logits, labels, activation=activation, upsample=True)
    logits.data[1, 2, 3, 4] += 0.5
    assert report_of(lambda: (loss.backward(), pg.flush())).kind == "edited"


def test_the_module():
    logits, labels = torch.randn(2, 3, 4, 5), torch.randint(3, (2, 9, 9))
    criterion = pg.nn.CrossEntropyLoss(label_smoothing=0.1, upsample=True, align_corners=True)
    expected = F.cross_entropy(resize(logits, (9, 9), True), labels, label_smoothing=0.1)
    torch.testing.assert_close(criterion(logits, labels), expected)
