"""A checkpoint runs its function twice, and a block may hold only one of the two passes."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import pyguard_kernels as pg
from tests.guarding.trials import OVERLOADS, trials
from tests.helpers import report_of

pytestmark = [
    pytest.mark.filterwarnings("ignore::pyguard_kernels.GuardWarning"),
    pytest.mark.filterwarnings("ignore:.*(deprecated|beta|was resized)"),
]
LABELS = torch.tensor([0, 3, 1])
checkpointed = partial(checkpoint, use_reentrant=False)
fusing = partial(pg.guard, fuse=True)


def passes(function, forward=nullcontext, backward=nullcontext):
    x = torch.linspace(-1, 1, 12).view(3, 4).requires_grad_()
    with forward():
        loss = checkpointed(function, x)
    with backward():
        return loss, *torch.autograd.grad(loss, x)


def assert_either_pass_may_be_inside(block, function):
    expected = passes(function)
    for blocks in (block, nullcontext), (nullcontext, block), (block, block):
        torch.testing.assert_close(passes(function, *blocks), expected)


def loss_of(x):
    return F.cross_entropy(x.sin(), LABELS).square()


def fused_in_part(x):
    first = loss_of(x)
    with fusing():
        return first + loss_of(x * 2)


FUNCTIONS = {
    "one loss": loss_of,
    "nested": lambda x: loss_of(x) + checkpointed(loss_of, x * 2).exp(),
    "a block of its own": fused_in_part,
    "a gradient inside": lambda x: torch.autograd.grad(loss_of(x), x, create_graph=True)[0][0, 0],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_fuse(name):
    assert_either_pass_may_be_inside(fusing, FUNCTIONS[name])
    for blocks in (fusing, pg.guard), (pg.guard, fusing):
        torch.testing.assert_close(passes(FUNCTIONS[name], *blocks), passes(FUNCTIONS[name]))


def test_a_checkpointed_loss_is_still_fused():
    loss, _ = passes(lambda x: F.cross_entropy(x, LABELS), fusing)
    assert "Fused" in loss.grad_fn.name()


@pytest.mark.parametrize("name", OVERLOADS)
def test_the_stand_ins_of_a_pending_verdict(emulator, name):
    def inside_a_block(op):
        def run(**arguments):
            with pg.guard(deferred=True):
                return copying(op)(**arguments)

        return run

    def copying(op):  # an op in place must not write into a checkpoint's input
        def run(arguments):
            own = {"self": arguments["self"].clone()} if "self" in arguments else {}
            return op(**arguments | own)

        return lambda **arguments: checkpointed(run, arguments)

    valid = [trial for trial in trials(name, 12) if trial.verdict() is None][:3]
    for trial in valid:
        results = [trial.run(backward=True, through=way) for way in (inside_a_block, copying)]
        torch.testing.assert_close(*results, equal_nan=True)
    assert valid


SOFT = torch.linspace(0, 1, 12).view(3, 4)
SAFE_LOSSES = {
    "nll_loss": lambda x: pg.safe_nll_loss(x, LABELS, torch.ones(4)),
    "nll_loss of nothing": lambda x: pg.safe_nll_loss(x, LABELS * 0, ignore_index=0).nan_to_num(),
    "no weight": lambda x: pg.safe_nll_loss(x, LABELS, torch.zeros(4)).nan_to_num(),
    "embedding": lambda x: pg.safe_embedding(LABELS % 3, x).square().sum(),
    "binary": lambda x: pg.safe_binary_cross_entropy(x.sigmoid(), x.cos()),
    "with logits": lambda x: pg.safe_binary_cross_entropy_with_logits(x, x.cos()),
    "probabilities": lambda x: pg.safe_cross_entropy(x, SOFT),
    "focal": lambda x: pg.safe_sigmoid_focal_loss(x, x.cos(), reduction="sum"),
    "dice": lambda x: pg.safe_dice_loss(x[None], x[None].cos(), activation="sigmoid"),
}


@pytest.mark.parametrize("name", SAFE_LOSSES)
def test_a_deferred_safe_loss(emulator, name):
    assert_either_pass_may_be_inside(pg.deferred, SAFE_LOSSES[name])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x, ids):
        return self.linear(x[ids % 3] * x.gather(1, (ids + 0)[:, None])).exp()


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("tool", ["guard", "fuse", "watch"])
def test_compiled_code(tool):
    net, ids = Net(), LABELS.clone()
    compiled = torch.compile(
        lambda x: F.cross_entropy(net(x, ids).sin(), ids) ** 2, backend="aot_eager"
    )
    block = {"guard": pg.guard, "fuse": fusing, "watch": partial(pg.watch, net)}[tool]
    assert_either_pass_may_be_inside(block, compiled)
    if tool != "watch":
        ids[1] = 4
        assert report_of(passes, compiled, block).values == [4]
