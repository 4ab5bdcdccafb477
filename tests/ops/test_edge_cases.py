"""Means over no weight, and targets that miss [0, 1] by rounding, on every route."""

import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import pyguard_kernels as pg
from pyguard_kernels.guarding import suspicions
from tests.helpers import FLOATS, report_of
from tests.ops.routes import ROUTES, fused, portable

ALL_IGNORED = "all 4 target values equal ignore_index=255, so the mean is 0/0"
WEIGHTLESS = "the weights of the classes in target sum to 0, so the mean is 0/0"
EMPTY_MEANS = {
    "all ignored": ([255] * 4, None, ALL_IGNORED),
    "all ignored, weighted": ([255] * 4, [0.0, 1, 1], ALL_IGNORED),
    "only background": ([0] * 4, [0.0, 1, 1], WEIGHTLESS),
    "background and void": ([0, 255, 255, 0], [0.0, 1, 1], WEIGHTLESS),
    "weights that cancel": ([0, 1, 255, 255], [-1.0, 1, 1], WEIGHTLESS),
}


@pytest.fixture(
    params=[
        *(
            (kernels, name)
            for kernels in ("cpu", "emulated")
            for name in ROUTES
            if "compiled" not in name
        ),
        *(
            pytest.param(("cpu", name), marks=pytest.mark.slow)
            for name in ROUTES
            if "compiled" in name
        ),
    ],
    ids="-".join,
)
def route(request):
    """Runs on the CPU, and as CUDA kernels, whose verdicts can be pending."""
    if request.param[0] == "emulated":
        request.getfixturevalue("emulator")
    return ROUTES[request.param[1]]


def warnings_and_result(function, *arguments):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        result = function(*arguments)
    return [" ".join(str(w.message).split()) for w in seen if w.category is pg.GuardWarning], result


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_a_mean_over_no_weight_warns_and_has_no_gradient(route, smoothing):
    for labels, weight, says in EMPTY_MEANS.values():
        arguments = torch.tensor(labels).view(2, 2), weight and torch.tensor(weight)

        def loss_of(x, arguments=arguments):
            return pg.safe_cross_entropy(x, *arguments, ignore_index=255, label_smoothing=smoothing)

        (text,), (loss, gradient) = warnings_and_result(route, loss_of, torch.randn(2, 3, 2))
        assert says in text and "the gradient is zero" in text
        assert loss.isnan() and not gradient.any()


@pytest.mark.parametrize("name", ["fused", "torch.func", "fused, deferred"])
def test_nll_loss_over_no_weight(emulator, name):
    for labels, weight, says in EMPTY_MEANS.values():
        arguments = torch.tensor(labels), weight and torch.tensor(weight)

        def loss_of(x, arguments=arguments):
            return pg.safe_nll_loss(x, *arguments, ignore_index=255)

        if weight is None and "deferred" in name:
            continue  # its one launch only checks the labels
        with pg.guard():
            (text,), (loss, gradient) = warnings_and_result(
                ROUTES[name], loss_of, torch.randn(4, 3)
            )
        assert f"nll_loss: {says}" in text
        assert loss.isnan() and not gradient.any()


@pytest.mark.parametrize("options", [{}, {"deferred": True}, {"fuse": True}], ids=str)
@pytest.mark.parametrize(
    "name", ["fused", "create_graph", pytest.param("fused, compiled", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("loss", [partial(F.cross_entropy, label_smoothing=0.1), F.nll_loss])
def test_torchs_own_loss_over_no_weight_under_the_guard(emulator, loss, name, options):
    def guarded(labels):
        suspicions.forget()
        with pg.guard(**options):
            return ROUTES[name](lambda x: loss(x, labels, weight, ignore_index=255), x)

    x, weight = torch.randn(4, 3), torch.tensor([0.0, 1, 1])
    (text,), (value, gradient) = warnings_and_result(guarded, torch.tensor([0, 255, 255, 0]))
    caller = fused.__code__.co_filename if "compiled" in name else __file__
    assert WEIGHTLESS in text and f"--> {caller}" in text and "module:" not in text
    assert value.isnan() and not gradient.any()

    labels = torch.tensor([0, 255, 2, 0])
    expected = fused(lambda x: loss(x, labels, weight, ignore_index=255), x)
    torch.testing.assert_close(guarded(labels), expected)
    assert report_of(guarded, torch.full((4,), 3)).count == 4


@pytest.mark.parametrize("loss", [F.binary_cross_entropy_with_logits, F.cross_entropy])
def test_the_guard_does_not_warn_about_rounding(loss):
    near, far = furthest_targets(torch.bfloat16)
    with pg.guard():
        loss(torch.zeros_like(near), near)
        with pytest.warns(pg.GuardWarning, match="not in"):
            loss(torch.zeros_like(far), far)


def test_one_weighted_label_is_enough(route):
    x, labels, weight = torch.randn(3, 3), torch.tensor([0, 2, -100]), torch.tensor([0.0, 1, 1e-30])
    torch.testing.assert_close(
        route(lambda x: pg.safe_cross_entropy(x, labels, weight), x),
        fused(lambda x: F.cross_entropy(x, labels, weight), x),
    )


def test_each_mapped_sample_has_its_own_mean():
    x, labels = torch.randn(2, 2, 3), torch.tensor([[0, 0], [0, 1]])
    gradient_of = torch.func.grad(lambda *batch: pg.safe_cross_entropy(*batch, torch.arange(3.0)))
    with pytest.warns(pg.GuardWarning, match="sum to 0"):
        gradients = torch.vmap(gradient_of)(x, labels)
    assert not gradients[0].any()
    torch.testing.assert_close(gradients[1], gradient_of(x[1], labels[1]))


def test_a_batch_of_bad_labels_is_not_called_ignored(emulator):
    with pytest.raises(pg.GuardError, match="2 of 2"), pg.deferred():
        portable(lambda x: pg.safe_cross_entropy(x, torch.tensor([7, 7])), torch.randn(2, 3))


def furthest_targets(dtype):
    """The two ends of what counts as rounding, and the next value beyond each."""
    slack = 4 * torch.finfo(dtype).eps
    ends = torch.tensor([[-slack, 1 + slack]], dtype=dtype)
    return ends, ends.nextafter(2 * ends)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", ["binary_cross_entropy_with_logits", "cross_entropy"])
def test_a_target_may_miss_by_rounding_and_no_more(route, name, dtype):
    x, (near, far) = torch.tensor([[30.0, -20.0]], dtype=torch.float64), furthest_targets(dtype)

    def loss_to(target):
        return lambda x: getattr(pg, f"safe_{name}")(x, target, reduction="sum")

    # Here the loss has the target's dtype, which also rounds the gradient that comes in.
    expected = fused(lambda x: getattr(F, name)(x, near.double(), reduction="sum"), x)
    loss, gradient = route(loss_to(near), x)
    torch.testing.assert_close(loss, expected[0].to(loss.dtype))
    torch.testing.assert_close(gradient, expected[1], rtol=0, atol=torch.finfo(dtype).eps)

    mixed = torch.cat([near, far])
    report = report_of(route, loss_to(mixed), x.expand(2, 2))
    assert report.positions == [(1, 0), (1, 1)] and "are not in [0, 1]" in str(report)
    assert report == report_of(fused, loss_to(mixed), x.expand(2, 2))


def test_probabilities_and_integers_get_no_slack(route):
    x = torch.full((1, 2), 0.5)
    near, _ = furthest_targets(torch.float32)
    assert report_of(route, lambda p: pg.safe_binary_cross_entropy(p, near), x).count == 2
    ids = torch.tensor([[-1, 2]])
    assert (
        report_of(route, lambda x: pg.safe_binary_cross_entropy_with_logits(x, ids), x).count == 2
    )


@pytest.mark.parametrize("sizes", [(500, 224), (480, 256), (375, 256), (1024, 352), (720, 512)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_mask_resized_with_antialiasing(backend, sizes, dtype):
    mask = torch.zeros(1, 1, sizes[0], sizes[0], dtype=dtype)
    mask[..., 100:300, 100:300] = 1
    mask = backend.put(F.interpolate(mask, sizes[1], mode="bilinear", antialias=True))
    x = torch.randn_like(mask)
    torch.testing.assert_close(
        pg.safe_binary_cross_entropy_with_logits(x, mask),
        F.binary_cross_entropy_with_logits(x, mask),
    )
