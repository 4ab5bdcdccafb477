import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import pyguard_kernels as pg
from tests.helpers import import_monai, report_of
from tests.segmentation.inputs import VOID, assert_matches, batches, one_hot, resize, stored


def exact_sums(x, y, counted, activation, weight, align_corners):
    """I, P, Q, Y, the sum of y squared, and the mean cross entropy."""
    x, counted = resize(x, y.shape[2:], align_corners), counted.expand_as(y)
    weight = torch.ones(x.shape[1]) if weight is None else weight.double()
    weight = weight.view(-1, *[1] * (x.dim() - 2))
    if activation == "softmax":
        p, loss = x.softmax(1), -(weight * y * x.log_softmax(1)).sum() / (weight * y).sum()
    else:
        terms = -y * F.logsigmoid(x) - (1 - y) * F.logsigmoid(-x)
        p, loss = x.sigmoid(), (weight * terms)[counted].mean()
    parts = p * y, p, p * p, y, y * y
    return *((part * counted)[..., None].flatten(2).sum(2) for part in parts), loss


@st.composite
def problems(draw):
    upsample = draw(st.booleans())
    logits, labels = draw(batches(upsample, dims=(1, 2, 3) if upsample else (0, 1, 2, 3)))
    activation = draw(st.sampled_from(["softmax", "sigmoid"])) if logits.shape[1] > 1 else "sigmoid"
    y, counted = one_hot(labels, logits.shape[1]), (labels != VOID).unsqueeze(1)
    mask = draw(stored(labels))
    if activation == "sigmoid" and (logits.shape[1] == 1 or draw(st.booleans())):
        dtype = draw(st.sampled_from([torch.float32, torch.float16, torch.uint8]))
        mask = (torch.rand(y.shape) * (1 if dtype.is_floating_point else 2)).to(dtype)
        counted = counted & (torch.rand(y.shape) < 0.9)
        counted.view(-1)[0] = True
        y, mask = mask.double() * counted, mask.masked_fill(~counted, VOID)
    weight = torch.rand(logits.shape[1]) + 0.1 if draw(st.booleans()) else None
    options = {"activation": activation, "weight": weight, "align_corners": draw(st.booleans())}
    return (
        logits,
        mask,
        lambda x: exact_sums(x, y, counted, **options),
        {**options, "upsample": upsample},
    )


@settings(max_examples=settings().max_examples // 2)
@given(
    problem=problems(),
    cross_entropy=st.sampled_from([0.0, 0.5]),
    background=st.booleans(),
    batch=st.booleans(),
    squared=st.booleans(),
    smooth=st.sampled_from([1e-5, 1.0]),
)
def test_any_combination_of_options(
    backend, problem, cross_entropy, background, batch, squared, smooth
):
    logits, mask, sums_of, options = problem
    background = background or logits.shape[1] == 1
    options = {**options, "weight": backend.put(options["weight"]) if cross_entropy else None}

    def ours(x):
        return pg.safe_dice_loss(
            x,
            backend.put(mask),
            cross_entropy=cross_entropy,
            ignore_index=VOID,
            include_background=background,
            batch=batch,
            squared=squared,
            smooth=smooth,
            **options,
        )

    def exact(x):
        *sums, loss = sums_of(x)
        i, p, q, y, y2 = (
            s[:, 1 - background :].sum(0) if batch else s[:, 1 - background :] for s in sums
        )
        return (
            1 - (2 * i + smooth) / ((q + y2 if squared else p + y) + smooth)
        ).mean() + cross_entropy * loss

    assert_matches(backend, ours, exact, logits)


@settings(max_examples=settings().max_examples // 3)
@given(problem=problems())
def test_every_sum_and_its_gradient(backend, problem):
    logits, mask, sums_of, options = problem
    options = {**options, "weight": backend.put(options["weight"])}

    def joined(*sums):
        return torch.cat([part.flatten() for part in sums])

    def exact(x):
        i, p, q, y, _, loss = sums_of(x)
        return joined(i, p, q, y, loss)

    def ours(x):
        return joined(*pg.overlap_sums(x, backend.put(mask), ignore_index=VOID, **options))

    # Equal weights on every P would cancel through a softmax, and leave only rounding.
    assert_matches(
        backend, ours, exact, logits, (4 * logits.shape[0] * logits.shape[1] + 1,), least=128
    )


@pytest.mark.parametrize("shape", [(2, 3, 150, 131), (1, 100, 9, 10, 11), (700, 5)])
def test_masks_of_several_tasks(backend, shape):
    logits = torch.randn(shape)
    labels = torch.randint(shape[1], logits[:, 0].shape)
    sums = pg.overlap_sums(backend.put(logits), backend.put(labels))
    i, p, q, y, _, loss = exact_sums(
        logits.double(), one_hot(labels, shape[1]), torch.tensor(True), "softmax", None, False
    )
    torch.testing.assert_close(
        [t.cpu().double() for t in sums], [i, p, q, y, loss], rtol=2e-6, atol=0
    )


@pytest.mark.slow
def test_the_target_is_counted_past_two_to_the_24():
    count = 2**24 + 2**10
    sums = pg.overlap_sums(
        torch.zeros(1, 2, 1).expand(1, 2, count), torch.zeros(1, 1).byte().expand(1, count)
    )
    assert sums.target.tolist() == [[count, 0]] and sums.predicted.tolist() == [[count / 2] * 2]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({}, {}),
        (
            {"include_background": False, "batch": True},
            {"include_background": False, "batch": True},
        ),
        ({"squared_pred": True, "lambda_ce": 0.3}, {"squared": True, "cross_entropy": 0.3}),
        ({"smooth_nr": 1.0, "smooth_dr": 1.0}, {"smooth": 1.0}),
    ],
)
@pytest.mark.parametrize("channels", [1, 4])
def test_against_monai(theirs, ours, channels):
    monai = import_monai()
    if channels == 1:
        theirs, ours = {**theirs, "include_background": True}, {**ours, "include_background": True}
    logits = monai.data.MetaTensor(torch.randn(2, channels, 9, 10, 11)).requires_grad_()
    mask = (
        torch.rand(2, 1, 9, 10, 11)
        if channels == 1
        else torch.randint(4, (2, 1, 9, 10, 11)).float()
    )
    head = {"sigmoid": True} if channels == 1 else {"softmax": True, "to_onehot_y": True}
    losses = (
        monai.losses.DiceCELoss(**head, **theirs),
        pg.nn.DiceLoss(activation=next(iter(head)), **{"cross_entropy": 1.0, **ours}),
    )
    results = []
    for loss in losses:
        value = loss(logits, monai.data.MetaTensor(mask))
        results.append(
            [
                torch.Tensor.as_subclass(t, torch.Tensor)
                for t in (value, *torch.autograd.grad(value, logits))
            ]
        )
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize("upsample", [False, True])
@pytest.mark.parametrize("shape", [(2, 1, 6, 8), (2, 6, 8), (2, 3, 6, 8)])
def test_a_mask_of_0_and_255(backend, upsample, shape):
    logits = torch.randn(2, shape[1] if len(shape) == 4 else 1, *((3, 4) if upsample else (6, 8)))
    mask = (torch.rand(shape) < 0.3).byte() * 255
    report = report_of(
        pg.safe_dice_loss,
        backend.put(logits),
        backend.put(mask),
        activation="sigmoid",
        upsample=upsample,
    )
    assert (report.kind, report.name, report.count) == (
        "range",
        "target",
        int(mask.count_nonzero()),
    )
    assert report.positions == [tuple(place) for place in mask.nonzero()[:8].tolist()]
    assert "255" in report.hints[0]


def test_minus_inf_masks_a_class_unless_the_cross_entropy_needs_it(backend):
    logits, labels = torch.randn(2, 3, 5), torch.zeros(2, 5, dtype=torch.int64)
    logits[:, 2] = -math.inf
    assert pg.safe_dice_loss(backend.put(logits), backend.put(labels), cross_entropy=1).isfinite()
    labels[1, 3] = 2
    assert pg.safe_dice_loss(backend.put(logits), backend.put(labels)).isfinite()
    report = report_of(pg.safe_dice_loss, backend.put(logits), backend.put(labels), cross_entropy=1)
    assert report.positions == [(1, 2, 3)]


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "relu"},
        {"smooth": -1},
        {"weight": torch.ones(1)},
        {"include_background": False},
    ],
)
def test_options_that_make_no_sense(options):
    with pytest.raises(ValueError, match=r"^dice_loss: "):
        pg.safe_dice_loss(torch.zeros(1, 1, 4), torch.zeros(1, 4), **options)


def test_the_module_moves_its_weight_and_refuses_an_unknown_option():
    assert (
        pg.nn.DiceLoss(weight=torch.ones(3), cross_entropy=1).double().weight.dtype == torch.float64
    )
    with pytest.raises(TypeError, match="softmax"):
        pg.nn.DiceLoss(softmax=True)


@pytest.mark.parametrize("loss", [pg.safe_dice_loss, pg.overlap_sums, pg.nn.DiceLoss()])
@pytest.mark.parametrize("mask", [torch.zeros(2, 1, 8, 8), torch.ones(2, 8, 8, dtype=torch.long)])
def test_a_softmax_over_one_channel_is_refused_whatever_the_mask_holds(loss, mask):
    with pytest.raises(ValueError, match=r'one channel.*activation="sigmoid"'):
        loss(torch.randn(2, 1, 8, 8), mask)
