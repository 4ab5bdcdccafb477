"""The report of `watch` names the op, the line and the values that made a NaN."""

import functools
import gc
from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import pyguard_kernels as pg
from pyguard_kernels.watching import steps
from tests.guarding.watching.models import Apply, chain


def failure(model, x, loss=torch.sum):
    with pytest.raises(pg.GuardError) as caught, pg.watch(model):
        loss(model(x.requires_grad_(x.is_floating_point()))).backward()
    assert caught.value.report.kind == "finite" and "also:" not in str(caught.value)
    assert f"--> {__file__}:" in str(caught.value) and caught.value.report.hints
    return " ".join(str(caught.value).split())


def failure_of(function, x):
    return failure(Apply(lambda x, _: function(x)), torch.as_tensor(x))


def attend(x):
    hidden = torch.tensor([[False, True], [True, True]])
    return x.masked_fill(hidden, -inf).softmax(-1)


def ctc(x):
    return F.ctc_loss(x.log_softmax(2), torch.tensor([[1, 1]]), [2], [2])


# The function, its input, and what the message must hold.
MADE = {
    "log": (torch.log, [[1.0, 2], [3, -0.5]], ["NaN comes from log: input[1, 1] = -0.5"]),
    "0 / 0": (lambda x: x / x.sum(1, True), [[1.0], [0]], ["input[1, 0] = 0.0, other[1, 0] = 0.0"]),
    "reflected": (lambda x: 2 / x, [1.0, 0], ["Inf comes from div: input = 2, other[1] = 0.0"]),
    "power": (lambda x: x**0.3, [-2.0], ["pow: input[0] = -2.0, exponent = 0.3", "negative"]),
    "acos": (torch.acos, [1.0000001], ["acos: input[0] = 1.0000001"]),
    "masked row": (attend, [[1.0, 2], [3, 4]], ["softmax: row [1] is all -inf"]),
    "one element": (lambda x: x[:1].std(), [1.0, 2], ["std: it is taken over one element"]),
    "empty": (lambda x: x[x > 5].mean(), [1.0], ["mean: input is empty"]),
    "0 * log 0": (
        lambda x: x * x.log(),
        [1.0, 0],
        ["mul: input[1] = 0.0, other[1] = -Inf", "Inf comes from log: input[1] = 0.0"],
    ),
    "NaN after many Infs": (
        lambda x: x / 0,
        [1.0] * 20 + [0],
        ["NaN comes from div: input[20] = 0.0"],
    ),
    "exp": (lambda x: x.exp() / x.exp().sum(), [1.0, 99], ["exp: input[1] = 99.0", "logsumexp"]),
    "float16": (
        lambda x: (x.half() * 6e4).relu().softmax(0),
        [2.0, 1],
        ["NaN comes from softmax", "Inf comes from mul", "bfloat16"],
    ),
    "cast": (lambda x: x.half(), [7e4], ["Inf comes from half: input[0] = 70000.0", "65504"]),
    "eps": (lambda x: F.normalize(x.half()), [[0.0, 0]], ["normalize", "eps is 0 in float16"]),
    "ctc": (ctc, [[[0.0, 0]]] * 2, ["ctc_loss", "zero_infinity"]),
    "through copies": (
        lambda x: torch.cat([x, x.sqrt().relu()]).flip(0).reshape(2, -1).T.contiguous() + 1,
        [1.0, -1],
        ["sqrt: input[1] = -1.0"],
    ),
    "through a long chain": (
        lambda x: functools.reduce(lambda y, _: y * 2 - y, range(99), x.sqrt()),
        [-1.0],
        ["sqrt: input[0] = -1.0"],
    ),
    "not the discarded one": (
        lambda x: x.detach().log().nan_to_num() + (x - 9).sqrt(),
        [-1.0],
        ["sqrt: input[0] = -10.0"],
    ),
    "written into a slice": (
        lambda x: torch.zeros(3).index_put_((torch.tensor([1]),), x.log()) * 2,
        [-1.0],
        ["log: input[0] = -1.0"],
    ),
    "in place": (lambda x: (x - 9).log_(), [1.0], ["comes from log", "overwritten in place"]),
    "backward": (
        lambda x: (x * 0).sqrt(),
        [1.0],
        ["backward pass of sqrt: input[0] = 0.0", "infinite at 0", "(x * 0).sqrt()"],
    ),
    "backward of a distance": (
        lambda x: (x - x.detach()).square().sum().pow(0.5),
        [1.0, 2],
        ["backward pass of pow: input = 0.0, exponent = 0.5"],
    ),
    "backward through complex numbers": (
        lambda x: torch.view_as_real(torch.fft.rfft(x * 2)).square().sum(-1).sqrt(),
        [1.0, 1],
        ["backward pass of sqrt: input[1] = 0.0"],
    ),
    "behind a where": (
        lambda x: torch.where(x > 0, x.sqrt(), 0),
        [1.0, -1],
        ["sqrt: input[1] = -1.0", "forward pass discards"],
    ),
    "with the data": (
        torch.tanh,
        [[1.0], [nan]],
        ["came with the data, in input", "row 1 of the batch"],
    ),
}


@pytest.mark.filterwarnings("ignore:std")
@pytest.mark.parametrize("case", MADE)
def test_names_the_op_its_operands_and_why(place, case):
    function, x, words = MADE[case]
    text = failure_of(function, x)
    assert [each for each in words if each not in text] == []


def test_names_the_line_and_the_module(place):
    block = chain(relu=nn.ReLU(), root=Apply(lambda x, _: (x - 9).sqrt()), after=nn.Linear(4, 4))
    text = failure(chain(stem=nn.Linear(4, 4), block=block), torch.ones(2, 4))
    assert "in <lambda> block = chain(" in text and "module: block.root (Apply in Seq" in text
    assert "8 NaN" in text and "reached: the loss" in text


def test_a_nan_made_in_a_loss_outside_the_model(place):
    text = failure(nn.Linear(2, 2), torch.ones(2), lambda y: (-y.abs() - 1).log().sum())
    assert "comes from log" in text and "module:" not in text
    text = failure(nn.Linear(2, 2), torch.ones(2), lambda y: (y * 0).sqrt().sum())
    assert "backward pass of sqrt" in text and "the gradient of" in text


def test_a_target_that_is_nan_came_from_outside(place):
    target = torch.tensor([1, nan])
    text = failure(nn.Linear(2, 2), torch.ones(2), lambda y: ((y - target) * ~target.isnan()).sum())
    assert "from outside" in text and "other[1] = NaN" in text and "NaN times 0" in text


@pytest.mark.parametrize("training", [False, True])
def test_a_row_of_padding(place, training):
    attention, padding = nn.MultiheadAttention(4, 2, batch_first=True), torch.eye(3, 1) > 0
    model = Apply(lambda x, c: c(x, x, x, key_padding_mask=padding.flip(0))[0], attention)
    text = failure(model.train(training), torch.ones(3, 1, 4))
    assert "key_padding_mask hides every key of row 2" in text


def test_says_that_a_parameter_or_a_buffer_was_already_bad(place):
    model = chain(linear=nn.Linear(4, 4), norm=nn.BatchNorm1d(4)).eval()
    model.norm.running_var[1] = nan
    assert "the buffer norm.running_var already held NaN" in failure(model, torch.ones(2, 4))
    model.linear.weight.data[0, 0] = nan
    assert "the parameter linear.weight already held NaN" in failure(model, torch.ones(2, 4))


def test_a_buffer_update_is_named_although_the_output_is_fine(place):
    class Averaging(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(()))
            self.register_buffer("unset", torch.tensor(nan))

        def forward(self, x):
            self.mean.lerp_(x.detach()[x > 5].mean(), 0.1)
            return x * 2

    text = failure(Averaging(), torch.ones(2))
    assert "mean: input is empty" in text and "reached: the buffer mean" in text
    norm = Apply(lambda x, child: child(x).nan_to_num(), nn.BatchNorm1d(1))
    assert "buffer child.running_mean" in failure(norm, torch.tensor([[1], [nan]]))


def test_of_two_users_of_a_tensor_the_guilty_one_is_named(place):
    block = Apply(lambda x, child: child(x) + (x * 0).sqrt(), nn.Linear(2, 2))
    text = failure(chain(a=nn.Linear(2, 2), block=block), torch.ones(2))
    assert "backward pass of sqrt" in text and "module: block (Apply" in text


def test_a_gradient_is_named_for_its_parameter_and_no_view_of_it(place):
    model = Apply(lambda x, child: x @ (child.weight.T * 0).sqrt(), nn.Linear(2, 2))
    text = failure(model, torch.ones(2))
    assert "the gradient of child.weight" in text and "view_of" not in text


def test_a_custom_functions_backward_pass_is_named(place):
    class Spoil(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: gradient * nan)

    assert "backward pass of Spoil" in failure_of(lambda x: Spoil.apply(x * 2).sin(), [1.0])


@pytest.mark.parametrize("reentrant", [False, True])
def test_sees_gradients_inside_a_checkpoint(place, reentrant):
    inner = chain(norm=Apply(lambda x, _: (x * 0).sqrt()))
    block = Apply(lambda x, child: checkpoint(child, x, use_reentrant=reentrant), inner)
    text = failure(chain(a=nn.Linear(2, 2), block=block), torch.ones(2))
    assert "backward pass of sqrt" in text and "block.child.norm" in text


def test_operands_are_let_go_and_never_fill_the_memory(place, monkeypatch):
    model, x = Apply(lambda x, _: (x * 2).sqrt() / 3), torch.ones(256, requires_grad=True)
    gc.collect()
    with pg.watch(model):
        losses = [model(x).sum() for _ in range(3)]
        for loss in losses:
            loss.backward()
        assert steps.Arguments.kept_bytes == 0
    monkeypatch.setattr(steps, "MOST_BYTES", 0)
    text = failure(model, -torch.ones(256))
    assert "comes from sqrt" in text and "too large to keep" in text
