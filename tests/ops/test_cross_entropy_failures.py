import math

import pytest
import torch
import torch.nn.functional as F

import pyguard_kernels as pg
from tests.helpers import report_of
from tests.ops.reference import loss_and_gradient

SHAPES = [(40, 5), (9, 300), (3, 5000), (2, 21, 48), (2, 21, 7, 3)]
ONE = torch.tensor(1.0)


def batch(shape):
    logits = torch.randn(shape)
    return logits, torch.ones(logits[:, 0].shape, dtype=torch.int64), (1, *[2] * (len(shape) - 2))


def logit_at(position, c):
    return (position[0], c, *position[1:])


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("loss", [pg.safe_cross_entropy, pg.safe_nll_loss])
def test_a_bad_label_is_reported(backend, shape, loss):
    logits, labels, position = batch(shape)
    for value in shape[1], -1, 2**32 + 1, -(2**63):
        labels[position] = value
        report = report_of(loss, backend.put(logits), backend.put(labels))
        assert (report.kind, report.name, report.count) == ("index", "target", 1)
        assert (report.positions, report.values) == ([position], [value])
        assert f"input has {shape[1]} channels" in str(report)


def test_the_fused_report_is_the_checks_own(backend):
    logits, labels = torch.randn(2, 150, 9, 9), torch.randint(0, 151, (2, 9, 9)).mT
    labels[0, 0, 0] = 150
    fused = report_of(
        pg.safe_cross_entropy, backend.put(logits), backend.put(labels), ignore_index=255
    )
    portable = report_of(
        torch.func.grad(lambda x: pg.safe_cross_entropy(x, labels, ignore_index=255)), logits
    )
    assert fused == portable
    assert fused.hints


def test_narrow_labels_compare_by_value(backend):
    logits = backend.put(torch.zeros(1, 10))
    for value, dtype in (156, torch.uint8), (2**64 - 100, torch.uint64):
        assert report_of(
            pg.safe_cross_entropy, logits, backend.put(torch.tensor([value], dtype=dtype))
        ).values == [value]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("value", "c", "smoothing"),
    [(math.nan, 4, 0), (math.inf, 3, 0), (-math.inf, 1, 0), (-math.inf, 4, 0.1)],
)
def test_a_loss_that_is_not_finite_names_its_logit(backend, shape, value, c, smoothing):
    logits, labels, position = batch(shape)
    logits[logit_at(position, c)] = value
    arguments = backend.put(logits), backend.put(labels)
    report = report_of(pg.safe_cross_entropy, *arguments, label_smoothing=smoothing)
    assert (report.kind, report.name, report.count, report.positions) == (
        "finite",
        "input",
        1,
        [logit_at(position, c)],
    )
    assert str(report.values) == str([value])

    ours = loss_and_gradient(
        lambda x: pg.safe_cross_entropy(
            x, arguments[1], label_smoothing=smoothing, allow_nonfinite=True
        ),
        arguments[0],
        ONE,
    )
    torchs = loss_and_gradient(
        lambda x: F.cross_entropy(x, labels, label_smoothing=smoothing), logits, ONE
    )
    torch.testing.assert_close(ours, torchs, equal_nan=True)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_fully_masked_row_raises_unless_it_is_ignored(backend, shape):
    logits, labels, position = batch(shape)
    logits[logit_at(position, slice(None))] = -math.inf
    assert report_of(pg.safe_cross_entropy, backend.put(logits), backend.put(labels)).positions == [
        logit_at(position, 1)
    ]
    labels[position] = -100
    loss, gradient = loss_and_gradient(
        lambda x: pg.safe_cross_entropy(x, backend.put(labels)), backend.put(logits), ONE
    )
    torch.testing.assert_close(loss, F.cross_entropy(logits, labels))
    assert not gradient[logit_at(position, slice(None))].any()


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_two_classes_with_every_pair_of_extremes(backend, smoothing):
    extremes = [math.nan, math.inf, -math.inf, 1e38, -1e38, 0.0, 1.0]
    logits = torch.cartesian_prod(*[torch.tensor(extremes)] * 2).repeat(2, 1)
    labels = torch.arange(2).repeat_interleave(len(extremes) ** 2)
    options, upstream = {"reduction": "none", "label_smoothing": smoothing}, torch.ones(len(labels))
    ours = loss_and_gradient(
        lambda x: pg.safe_cross_entropy(x, backend.put(labels), allow_nonfinite=True, **options),
        backend.put(logits),
        upstream,
    )
    torchs = loss_and_gradient(lambda x: F.cross_entropy(x, labels, **options), logits, upstream)
    torch.testing.assert_close(ours, torchs, equal_nan=True)
    report = report_of(pg.safe_cross_entropy, backend.put(logits), backend.put(labels), **options)
    bad_rows = (~torchs[0].isfinite()).nonzero()[:, 0].tolist()
    assert (report.count, [row for row, _ in report.positions]) == (len(bad_rows), bad_rows[:8])


@pytest.mark.parametrize("classes", [2, 5])
def test_transposed_logits_are_reported_in_their_own_coordinates(backend, classes):
    logits, labels = torch.randn(2, classes, 17, 19).mT, torch.zeros(2, 19, 17, dtype=torch.int64)
    logits[1, 1, 3, 9] = logits[1, 0, 4, 2] = math.nan
    report = report_of(pg.safe_cross_entropy, backend.put(logits), backend.put(labels))
    assert report.positions == [(1, 0, 4, 2), (1, 1, 3, 9)]
    labels[0, 5, 11] = labels[0, 6, 1] = 9
    report = report_of(pg.safe_cross_entropy, backend.put(logits), backend.put(labels))
    assert report.positions == [(0, 5, 11), (0, 6, 1)]


def test_a_nan_weight_is_not_blamed_on_the_logits(backend):
    arguments = map(
        backend.put, (torch.zeros(2, 3), torch.tensor([0, 2]), torch.tensor([1, 1, math.nan]))
    )
    report = report_of(pg.safe_cross_entropy, *arguments)
    assert (report.name, report.positions) == ("weight", [(2,)])


def test_a_float16_result_that_overflows_raises(backend):
    logits = backend.put(torch.tensor([[0.0, 40_000.0], [0.0, 40_000.0]]).half())
    labels = backend.put(torch.zeros(2, dtype=torch.int64))
    assert pg.safe_cross_entropy(logits, labels) == 40_000
    assert "overflows float16" in str(
        report_of(pg.safe_cross_entropy, logits, labels, reduction="sum")
    )
    logits[1, 0] = -40_000
    assert report_of(pg.safe_cross_entropy, logits, labels, reduction="none").positions == [(1, 0)]


@pytest.mark.parametrize("shape", SHAPES)
def test_all_ignored_is_a_warning(backend, shape):
    logits, labels, _ = batch(shape)
    logits, labels = backend.put(logits), backend.put(labels)
    with pytest.warns(
        pg.GuardWarning, match=f"all {labels.numel()} target values equal ignore_index=1"
    ):
        loss, gradient = loss_and_gradient(
            lambda x: pg.safe_cross_entropy(x, labels, ignore_index=1), logits, ONE
        )
    assert loss.isnan() and not gradient.any()
    assert pg.safe_cross_entropy(logits, labels, ignore_index=1, reduction="sum") == 0


X, Y = torch.zeros(2, 3, 4), torch.zeros(2, 4, dtype=torch.int64)


@pytest.mark.parametrize(
    ("arguments", "kind", "name"),
    [
        ((X, Y[:, None]), "shape", "target"),
        ((X, Y[:1]), "shape", "target"),
        ((X, X.long()), "shape", "target"),
        ((X, Y, torch.ones(4)), "shape", "weight"),
        ((X, X, torch.ones(4)), "shape", "weight"),
        ((X, Y.float()), "dtype", "target"),
        ((X.long(), Y), "dtype", "input"),
        ((X, X + 2), "range", "target"),
        ((X * math.nan, X), "finite", "input"),
    ],
)
def test_shape_and_dtype_mistakes(arguments, kind, name):
    report = report_of(pg.safe_cross_entropy, *arguments)
    assert (report.kind, report.name) == (kind, name)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"reduction": "avg"}, ValueError),
        ({"label_smoothing": 1.5}, ValueError),
        ({"label_smoothing": math.nan}, ValueError),
        ({"ignore_index": None}, TypeError),
        ({"weight": [1, 2, 3]}, TypeError),
        ({"weight": torch.ones(3, device="meta")}, ValueError),
    ],
)
def test_a_wrong_option_is_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        pg.safe_cross_entropy(X, Y, **options)


def test_the_registered_op_refuses_what_would_read_out_of_bounds():
    for target, weight in (Y[:, :3], None), (Y, torch.ones(2)), (Y, torch.ones(2).double()):
        with pytest.raises(ValueError):
            torch.ops.pyguard.cross_entropy(X, target, weight, -100, 0.0, 1, False, torch.float32)
