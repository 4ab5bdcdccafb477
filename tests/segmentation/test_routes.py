"""Every way into the segmentation ops gives the eager kernels' results and reports."""

import contextlib
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad

import pyguard_kernels as pg
from tests.helpers import report_of

WEIGHT = torch.tensor([0.5, 1, 2])
LOSSES = {
    "upsample": lambda x, y: pg.safe_cross_entropy(
        x, y, WEIGHT, upsample=True, label_smoothing=0.1
    ),
    "dice": lambda x, y: pg.safe_dice_loss(x, y[:, ::2, ::2], include_background=False),
    "dice and cross entropy": lambda x, y: pg.safe_dice_loss(
        x, y, cross_entropy=1, weight=WEIGHT, upsample=True
    ),
    "sigmoid dice": lambda x, y: pg.safe_dice_loss(
        x, y, activation="sigmoid", squared=True, upsample=True
    ),
    "dense": lambda x, y: pg.safe_dice_loss(
        x[:, :1],
        y.where(y != 2, 0.5)[:, None],
        activation="sigmoid",
        cross_entropy=2,
        upsample=True,
    ),
    "sums": lambda x, y: pg.overlap_sums(x, y, upsample=True).predicted_squared.square().mean(),
    "focal": lambda x, y: pg.safe_sigmoid_focal_loss(
        x, y[:, ::2, ::2], reduction="mean", ignore_index=-100
    ),
}
pytestmark = pytest.mark.parametrize("name", LOSSES)


def batch():
    labels = torch.randint(3, (2, 8, 10))
    labels[:, 0] = -100
    return torch.randn(2, 3, 4, 5, requires_grad=True), labels


def eagerly(loss, x, y, **options):
    value = loss(x, y)
    return value, torch.autograd.grad(value, x, **options)[0]


def by_torch_func(loss, x, y):
    return torch.func.grad_and_value(loss)(x.detach(), y)[::-1]


def under_a_mode(loss, x, y):
    with torch.device("cpu"):
        return eagerly(loss, x, y)


def compiled(loss, x, y, backend="aot_eager"):
    torch.compiler.reset()
    return eagerly(torch.compile(loss, backend=backend, fullgraph=True, dynamic=True), x, y)


def guarded(loss, x, y):
    with pg.guard(fuse=True):
        return by_torch_func(loss, x, y)


ROUTES = [by_torch_func, under_a_mode, pytest.param(compiled, marks=pytest.mark.slow), guarded]


@pytest.mark.parametrize("route", ROUTES)
def test_results_and_reports(name, route):
    x, y = batch()
    torch.testing.assert_close(route(LOSSES[name], x, y), eagerly(LOSSES[name], x, y))
    y[1, 4, 6] = 7
    expected = report_of(LOSSES[name], x, y)
    report = report_of(route, LOSSES[name], x, y)
    assert (report.name, report.positions, report.values) == (
        expected.name,
        expected.positions,
        expected.values,
    )
    y[1, 4, 6] = 0
    x.data[1, 0, 2, 3] = torch.nan
    assert report_of(route, LOSSES[name], x, y).positions == [(1, 0, 2, 3)]


def test_second_and_forward_derivatives(name):
    x, y = batch()
    x = x.detach().double().requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x: LOSSES[name](x, y), [x], fast_mode=True)
    gradient = eagerly(LOSSES[name], x, y)[1]
    torch.testing.assert_close(eagerly(LOSSES[name], x, y, create_graph=True)[1], gradient)
    with forward_ad.dual_level():
        dual = LOSSES[name](forward_ad.make_dual(x.detach(), gradient), y)
        torch.testing.assert_close(forward_ad.unpack_dual(dual).tangent, gradient.square().sum())


def test_autocast_gives_a_float32_loss(name):
    x, y = batch()
    x = x.detach().bfloat16().requires_grad_()
    with torch.autocast("cpu"):
        loss, gradient = eagerly(LOSSES[name], x, y)
    assert gradient.dtype == torch.bfloat16
    torch.testing.assert_close(loss, LOSSES[name](x.float(), y))


def test_deferred_nothing_waits_and_a_bad_label_spoils_no_gradient(name, emulator):
    x, y = batch()
    y[1, 4, 6] = 7
    seen = []
    x.register_hook(seen.append)
    with contextlib.suppress(pg.GuardError), pg.deferred():
        loss = LOSSES[name](x, y)
        assert emulator.calls("wait") == 0
        assert loss.isnan() or name == "sums"
        loss.backward()
        pg.flush()
        pytest.fail("the failure was lost")
    assert seen[0].isfinite().all()


@pytest.mark.parametrize("create_graph", [False, True])
def test_an_edit_behind_autograds_back(name, create_graph):
    x, y = batch()
    loss, before = LOSSES[name](x, y), eagerly(LOSSES[name], x, y)[1]
    x.data[1, 0, 3, 4] += 0.5
    backward = partial(torch.autograd.grad, loss, x, create_graph=create_graph)
    if name == "focal":  # as with torch's elementwise losses, it is the edited input's gradient
        torch.testing.assert_close(backward()[0], eagerly(LOSSES[name], x, y)[1])
    elif name == "upsample" and not create_graph:  # the forward pass has left the gradient
        assert torch.equal(backward()[0], before)
    else:
        assert report_of(backward).kind == "edited"
