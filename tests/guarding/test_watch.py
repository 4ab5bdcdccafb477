"""`watch`, with verdicts at once and, through the emulator, as late as they can come."""

import copy
import pickle
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import pyguard_kernels as pg
from pyguard_kernels.watching import watch_every_module
from tests.conftest import HAS_GPU


@pytest.fixture(
    params=["cpu", "emulator", *([pytest.param("cuda", marks=pytest.mark.gpu)] if HAS_GPU else [])]
)
def place(request):
    if request.param == "emulator":
        request.getfixturevalue("emulator")
    with torch.device("cuda" if request.param == "cuda" else "cpu"):
        yield


class Apply(nn.Module):
    """`function(x, child)`, as a module."""

    def __init__(self, function, child=None):
        super().__init__()
        self.function, self.child = function, child

    def forward(self, x):
        return self.function(x, self.child)


def chain(**modules):
    return nn.Sequential(OrderedDict(modules))


def failure(model, x, loss=torch.sum):
    with pytest.raises(pg.GuardError) as caught, pg.watch(model):
        loss(model(x.requires_grad_())).backward()
    assert caught.value.report.kind == "finite" and "also:" not in str(caught.value)
    return " ".join(str(caught.value).split())


def test_names_the_first_module_whose_output_is_nan(place):
    block = chain(relu=nn.ReLU(), root=Apply(lambda x, _: (x - 9).sqrt()), after=nn.Linear(4, 4))
    text = failure(chain(stem=nn.Linear(4, 4), block=block), torch.ones(2, 4))
    assert text.startswith("watch: the first NaN is in the output of block.root (Apply in Seq")
    assert "8 NaN" in text and "inputs: fine parameters: fine buffers: fine" in text
    assert "loss(model(x.requires_grad_()))" in text and "it made the NaN" in text


@pytest.mark.parametrize("child", [nn.Identity, nn.Tanh])
def test_a_parents_own_code_is_not_blamed_on_its_child(place, child):
    text = failure(chain(block=Apply(lambda x, c: c(x) / 0 * 0, child())), torch.ones(2))
    assert "output of block (Apply" in text and "own code, not a submodule" in text


@pytest.mark.parametrize("child", [nn.Identity, lambda: nn.ReLU(inplace=True)])
def test_says_that_the_input_was_already_bad(place, child):
    text = failure(chain(block=Apply(lambda x, c: c(x.log()), child())), -torch.ones(2))
    assert "block.child" in text and "inputs: already bad: input (2 NaN)" in text


def test_a_tensor_changed_in_place_is_read_again(place):
    model = Apply(
        lambda x, c: c[1](c[0](x).sub_(9).log_()), nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    )
    assert "inputs: already bad" in failure(model, torch.ones(2))


def test_says_that_a_parameter_or_a_buffer_was_already_bad(place):
    model = chain(linear=nn.Linear(4, 4), norm=nn.BatchNorm1d(4)).eval()
    model.norm.running_var[1] = torch.nan
    assert "buffers: already bad: running_var (1 NaN)" in failure(model, torch.ones(2, 4))
    model.linear.weight.data[0, 0] = torch.nan
    assert "parameters: already bad: weight (1 NaN)" in failure(model, torch.ones(2, 4))


def test_statistics_that_this_call_wrote_are_not_called_its_cause(place):
    text = failure(nn.BatchNorm1d(2), torch.full((3, 2), torch.nan))
    assert "perhaps from this call" in text and "was bad before" not in text


def test_points_to_an_earlier_inf(place):
    grow = Apply(lambda x, _: x.half() * 6e4)
    text = failure(chain(grow=grow, keep=nn.ReLU(), softmax=nn.Softmax(0)), torch.full((3,), 2.0))
    assert "output of softmax" in text and "earlier: 3 Inf in output of grow" in text
    assert "input before its ReLU (3 Inf)" in text
    assert "bfloat16" in text and "made the NaN" not in text


def test_looks_into_keywords_and_nested_outputs(place):
    model = Apply(lambda x, _: {"fine": x, "parts": [x > 0, x.log()]})
    with pytest.raises(pg.GuardError) as caught, pg.watch(model):
        model(x=torch.tensor([-1.0, torch.inf]))
    assert "output['parts'][1][0] = NaN" in str(caught.value)
    assert "x (1 Inf)" in str(caught.value)


def test_names_the_module_whose_gradient_is_nan(place):
    norm = Apply(lambda x, _: (x * 0).sqrt())
    text = failure(chain(a=nn.Linear(2, 2), norm=norm, b=nn.Linear(2, 2)), torch.ones(1, 2))
    assert text.startswith("watch: the first NaN is in a gradient from norm (Apply")


def test_of_two_users_of_a_tensor_the_guilty_one_is_named(place):
    block = Apply(lambda x, child: child(x) + (x * 0).sqrt(), nn.Linear(2, 2))
    assert "gradient from block (Apply" in failure(
        chain(a=nn.Linear(2, 2), block=block), torch.ones(2)
    )


def test_names_the_parameter_whose_gradient_is_nan(place):
    model = Apply(lambda x, child: x * (child.bias * 0).sqrt(), nn.Linear(2, 2))
    assert "child.bias.grad[0] = NaN" in failure(model, torch.ones(2))


def test_a_gradient_seen_through_a_transpose_is_called_a_view(place):
    text = failure(nn.Linear(2, 1), torch.tensor([[1, torch.inf]]), lambda y: y.clamp(0, 1).sum())
    assert "view_of_weight.grad[1, 0] = NaN" in text and "1 Inf in input of Linear" in text


def test_a_nan_from_the_loss_is_not_blamed_on_the_model(place):
    text = failure(nn.Linear(2, 2), torch.ones(2), lambda y: (y * 0).sqrt().sum())
    assert "already NaN when it reaches Linear" in text and "look at the loss" in text


@pytest.mark.parametrize("reentrant", [False, True])
def test_sees_gradients_inside_a_checkpoint(place, reentrant):
    inner = chain(norm=Apply(lambda x, _: (x * 0).sqrt()))
    block = Apply(lambda x, child: checkpoint(child, x, use_reentrant=reentrant), inner)
    assert "from block.child.norm" in failure(chain(a=nn.Linear(2, 2), block=block), torch.ones(2))


def test_the_weights_are_untouched(place):
    model = chain(a=nn.Linear(2, 2), norm=Apply(lambda x, _: (x * 0).sqrt()))
    before, optimizer = copy.deepcopy(model), torch.optim.Adam(model.parameters())
    with pytest.raises(pg.GuardError), pg.watch(model):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
    assert torch.equal(model.a.weight, before.a.weight)


def test_is_quiet_on_masks_and_changes_no_bit(place):
    mask = nn.Transformer.generate_square_subsequent_mask(4)
    layer = nn.TransformerEncoderLayer(8, 2, 8, dropout=0)
    scores = Apply(lambda x, softmax: softmax(x[:, :4] + mask), nn.Softmax(-1))
    model, x = nn.ModuleList([layer, scores]), torch.randn(4, 8)

    def step():
        loss = scores(layer(x, src_mask=mask)).square().sum()
        return loss, torch.autograd.grad(loss, layer.linear1.weight)

    expected = step()
    with pg.watch(model):
        for _ in range(5):
            torch.testing.assert_close(step(), expected, rtol=0, atol=0)


def _train_scaled(model, scale, steps):
    x = torch.ones(2)
    scaler = torch.amp.GradScaler(x.device.type, init_scale=scale)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    with pg.watch(model):
        for _ in range(steps):
            optimizer.zero_grad()
            scaler.scale(model(x).float().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
    return scaler.get_scale()


def test_is_quiet_on_the_overflows_that_a_scaler_expects(place):
    model = chain(a=nn.Linear(2, 2), narrow=Apply(lambda x, _: x.half() - x.half().mean()))
    assert _train_scaled(model, 2.0**18, 6) == 2.0**14


def test_a_nan_that_no_scale_cures_is_reported(place):
    model = chain(a=nn.Linear(2, 2), norm=Apply(lambda x, _: (x * 0).sqrt()))
    with pytest.raises(pg.GuardError, match="gradient from norm"):
        _train_scaled(model, 2.0**-11, 5)


def test_other_models_are_left_alone_unless_every_module_is_watched():
    other, nan = chain(tanh=nn.Tanh()), torch.tensor([torch.nan])
    with pg.watch(nn.Linear(1, 1)):
        assert other(nan).isnan()
    with pytest.raises(pg.GuardError, match=r"tanh \(Tanh in Sequential\)"), watch_every_module():
        other(nan)


def test_leaves_nothing_behind_even_after_an_error():
    model = nn.Linear(2, 2)
    call, scale, size = nn.Module.__call__, torch.amp.GradScaler.scale, len(pickle.dumps(model))
    with pytest.raises(pg.GuardError), pg.watch(model):
        output = model(torch.ones(2))
        assert len(pickle.dumps(model)) == size
        model(torch.full((2,), torch.nan))
    assert nn.Module.__call__ is call and torch.amp.GradScaler.scale is scale
    (output * torch.nan).sum().backward()
    assert model.bias.grad.isnan().all()


def test_works_under_inference_mode_and_leaves_transforms_alone():
    model = chain(log=Apply(lambda x, _: x.log()))
    with pg.watch(model):
        assert torch.vmap(model)(torch.ones(2, 2)).eq(0).all()
        with torch.inference_mode(), pytest.raises(pg.GuardError, match="output of log"):
            model(-torch.ones(2))


def test_what_is_not_a_module_is_refused():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, not Tensor"):
        pg.watch(torch.ones(1))
