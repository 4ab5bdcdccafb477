"""Torch saves log-probabilities, so a program may edit its logits before backward. We read them."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import pyguard_kernels as pg
from tests.helpers import FLOATS, report_of
from tests.ops.test_cross_entropy_accuracy import LAYOUTS, in_dtype


def swap(x, first, second):
    x[first], x[second] = x[second].clone(), x[first].clone()


def last(x, c):
    return (-1, c, *[-1] * (x.dim() - 2))


EDITS = {
    "shifted": lambda x: x.sub_(x.amax(1, keepdim=True)),
    "halved": lambda x: x.div_(2),
    "negated": torch.Tensor.neg_,
    "one class masked": lambda x: x[:, -1].fill_(-math.inf),
    "one logit": lambda x: x[last(x, -1)].add_(0.25),
    "two classes of one position swapped": lambda x: swap(x, last(x, 0), last(x, -1)),
    "two samples swapped": lambda x: swap(x, 0, -1),
}


def loss_of(logits):
    labels = torch.zeros_like(logits[:, 0], dtype=torch.int64)
    return pg.safe_cross_entropy(logits.requires_grad_(), labels)


def finish(loss, **options):
    loss.backward(**options)
    pg.flush()


@pytest.mark.parametrize(
    ("layout", "dtype"),
    [
        (name, FLOATS[i % 4])
        for i, name in enumerate(LAYOUTS)
        if name not in ("expanded", "many long rows")
    ],
)
def test_every_edit_is_seen_by_every_kernel(backend, layout, dtype):
    logits = backend.put(in_dtype(LAYOUTS[layout](), dtype))
    loss, original = loss_of(logits), logits.detach().clone()
    for name, edit in EDITS.items():
        edit(logits.data)
        assert report_of(finish, loss, retain_graph=True).kind == "edited", name
        logits.data.copy_(original)
    finish(loss)


@pytest.mark.parametrize("shape", [(2, 2**16), (4, 4, 2**13)])
@pytest.mark.parametrize("edit", ["halved", "negated"])
def test_equal_edits_of_a_power_of_two_of_logits_do_not_cancel(backend, shape, edit):
    logits = torch.ones(shape, dtype=torch.bfloat16, device=backend.device)
    loss = loss_of(logits)
    EDITS[edit](logits.data)
    assert report_of(finish, loss).kind == "edited"


@pytest.mark.parametrize("shape", [(6, 5), (6, 300), (2, 5, 16)])
def test_an_edit_at_an_ignored_position_is_harmless(backend, shape):
    logits = torch.randn(shape, device=backend.device, requires_grad=True)
    labels = torch.zeros_like(logits[:, 0], dtype=torch.int64)
    labels[0] = -100
    (expected,) = torch.autograd.grad(F.cross_entropy(logits, labels), logits)
    loss = pg.safe_cross_entropy(logits, labels)
    logits.data[0] = math.nan
    finish(loss)
    torch.testing.assert_close(logits.grad, expected)


def edited_after(loss_of):
    def run(logits):
        loss = loss_of(logits)
        logits.detach().numpy()[0] *= 2
        return loss

    return run


def under_identity_hooks(logits):
    with saved_tensors_hooks(torch.Tensor.detach, lambda t: t):
        return loss_of(logits)


def fused_by_the_guard(logits):
    with pg.guard(fuse=True):
        return F.cross_entropy(logits, torch.zeros(3, dtype=torch.int64))


def under_a_mode(logits):
    with torch.device("cpu"):
        return loss_of(logits)


ROUTES = {
    "eager": loss_of,
    "hooks": under_identity_hooks,
    "guard": fused_by_the_guard,
    "mode": under_a_mode,
    "compiled": lambda logits: torch.compile(pg.safe_cross_entropy, backend="aot_eager")(
        logits, torch.zeros(3, dtype=torch.int64)
    ),
}


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
@pytest.mark.parametrize(
    ("route", "create_graph"),
    [*((route, False) for route in ROUTES), ("eager", True), ("hooks", True), ("mode", True)],
)
def test_numpy_edits_on_every_route(route, create_graph):
    logits = torch.randn(3, 4, requires_grad=True)
    with pytest.raises(pg.GuardError, match="changed between the loss and its backward pass"):
        edited_after(ROUTES[route])(logits).backward(create_graph=create_graph)
    assert logits.grad is None


def test_an_edit_inside_a_checkpoint():
    def step(x):
        return edited_after(loss_of)(x * 1).exp()

    loss = checkpoint(step, torch.randn(3, 4, requires_grad=True), use_reentrant=False)
    assert report_of(loss.backward).kind == "edited"


@pytest.mark.parametrize("rounds", [lambda t: t.dim() > 1, lambda t: t.dim() == 1])
def test_a_hook_may_round_what_is_saved(backend, rounds):
    logits = torch.randn(3, 4, device=backend.device)

    def pack(t):
        return t.half().float() if t.is_floating_point() and rounds(t) else t.detach()

    with saved_tensors_hooks(pack, lambda t: t):
        loss = loss_of(logits)
    finish(loss)
    expected = torch.autograd.grad(loss_of(logits), logits)[0]
    torch.testing.assert_close(logits.grad, expected, rtol=0, atol=2e-3)


def test_the_default_mode_does_not_wait_and_still_holds_the_step_back(emulator):
    logits = torch.nn.Parameter(torch.randn(3, 4))
    loss, optimizer = edited_after(loss_of)(logits), torch.optim.SGD([logits], 1)
    waits, before = emulator.calls("wait"), logits.detach().clone()
    loss.backward()
    assert emulator.calls("wait") == waits
    assert report_of(optimizer.step).kind == "edited"
    assert torch.equal(logits, before)
