import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pyguard_kernels as pg
from tests.helpers import report_of
from tests.segmentation.inputs import VOID, batches, resize, stored


def counted(predicted, labels, classes):
    cells = (labels * classes + predicted)[labels != VOID]
    return cells.bincount(minlength=classes**2).view(classes, classes)


@settings(max_examples=settings().max_examples // 2)
@given(data=st.data(), batch=batches(resized=False, dims=(0, 1, 2, 3)))
def test_logits_with_ties_and_predicted_ids(backend, data, batch):
    logits, labels = batch
    logits.round_()
    classes, mask = logits.shape[1], backend.put(data.draw(stored(labels)))
    expected = counted(logits.argmax(1), labels, classes)
    inputs = [logits] * (classes > 1) + [data.draw(stored(logits.argmax(1)))]
    for input in inputs:
        matrix = pg.confusion_matrix(backend.put(input), mask, classes, ignore_index=VOID)
        assert matrix.dtype == torch.int64 and torch.equal(matrix.cpu(), expected)


@settings(max_examples=settings().max_examples // 3)
@given(batch=batches(resized=True).filter(lambda b: b[0].shape[1] > 1), align_corners=st.booleans())
def test_resized_logits(backend, batch, align_corners):
    logits, labels = batch
    exact = resize(logits.double(), labels.shape[1:], align_corners)
    best, second = exact.topk(2, 1).values.unbind(1)
    labels[best - second < 1e-4] = VOID  # rounding may decide these
    matrix = pg.confusion_matrix(
        backend.put(logits),
        backend.put(labels),
        ignore_index=VOID,
        upsample=True,
        align_corners=align_corners,
    )
    assert torch.equal(matrix.cpu(), counted(exact.argmax(1), labels, logits.shape[1]))


@pytest.mark.parametrize("classes", [2, 64, 65, 2100])
def test_many_positions_and_many_classes(backend, classes):
    predicted, labels = torch.randint(classes, (2, 3, 150, 150))
    predicted[0], labels[0] = 1, 0  # one long run
    labels[labels == VOID] = 0
    matrix = pg.confusion_matrix(backend.put(predicted), backend.put(labels), classes)
    assert torch.equal(matrix.cpu(), counted(predicted, labels, classes))


def test_against_torchmetrics():
    metrics = pytest.importorskip("torchmetrics.classification")
    jaccard = metrics.MulticlassJaccardIndex(6, average="none", ignore_index=VOID)
    matrix = torch.zeros(6, 6, dtype=torch.int64)
    for _ in range(3):
        logits, labels = torch.randn(2, 6, 9, 11), torch.randint(5, (2, 9, 11))
        logits[:, 5], labels[:, 0] = -math.inf, VOID
        jaccard.update(logits, labels)
        assert pg.confusion_matrix(logits, labels, ignore_index=VOID, out=matrix) is matrix
    assert torch.equal(matrix, jaccard.confmat)
    torch.testing.assert_close(pg.iou(matrix)[:5], jaccard.compute()[:5])
    assert pg.iou(matrix)[5].isnan()


@pytest.mark.parametrize("value", [3, -1, 1.5, math.nan])
def test_a_bad_predicted_id_counts_only_where_the_label_does(backend, value):
    predicted, labels = (
        torch.zeros(2, 1, 5, dtype=torch.tensor(value).dtype),
        torch.zeros(2, 5).long(),
    )
    predicted[:, 0, 4], labels[0, 4] = value, -100
    report = report_of(pg.confusion_matrix, backend.put(predicted), backend.put(labels), 3)
    assert (report.kind, report.name, report.positions) == ("index", "input", [(1, 0, 4)])


@pytest.mark.parametrize("spoiled", ["label", "logit"])
def test_a_failed_batch_adds_nothing_even_when_deferred(gpu, spoiled):
    logits, labels = torch.randn(2, 3, 50, device=gpu), torch.zeros(2, 50, device=gpu)
    out = torch.ones(3, 3, dtype=torch.int64, device=gpu)
    (labels if spoiled == "label" else logits)[1, ..., 7] = math.nan
    with pytest.raises(pg.GuardError), pg.deferred():
        pg.confusion_matrix(logits, labels, out=out)
    assert (out == 1).all()


@pytest.mark.parametrize(
    ("input", "options", "words"),
    [
        (torch.zeros(2, 4).long(), {}, "num_classes must be given"),
        (torch.zeros(2, 3, 4), {"num_classes": 4}, "has 3 channels"),
        (torch.zeros(2, 3, 4), {"out": torch.zeros(3, 3)}, r"must be int64 \(3, 3\)"),
        (torch.zeros(2, 4).long(), {"num_classes": 2, "upsample": True}, "needs logits"),
    ],
)
def test_arguments_that_make_no_sense(input, options, words):
    with pytest.raises(ValueError, match=words):
        pg.confusion_matrix(input, torch.zeros(2, 4).long(), **options)
