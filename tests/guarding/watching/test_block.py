"""What a `watch` block covers, and that it leaves the rest of the program as it is."""

import pickle
import warnings
from math import nan

import pytest
import torch
from torch import nn

import pyguard_kernels as pg
from pyguard_kernels.runtime.ledger import ledger
from pyguard_kernels.watching import watch_every_module
from tests.guarding.watching.models import Apply, chain


def test_a_forward_pass_never_waits_for_the_device(emulator):
    model = Apply(lambda x, child: (child(x) + 1).softmax(-1)[0].clone(), nn.Linear(2, 2))
    with pg.watch(model):
        output = model(torch.ones(2, 2))
        assert len(ledger.current().queue) == 4  # the input, linear, add and softmax
        output.nan_to_num()


def test_a_warning_still_points_at_the_users_line():
    shown = []
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, kind, path, *rest: shown.append(path)
        with pg.watch(nn.Identity()):
            torch.ones(1).std()
    assert shown == [__file__]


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


def test_other_models_are_left_alone_unless_every_module_is_watched():
    other, x = chain(tanh=nn.Tanh()), torch.tensor([nan], requires_grad=True)
    with pg.watch(nn.Linear(1, 1)):
        other(x).sum().backward()
        assert x.grad.isnan()
    with pytest.raises(pg.GuardError, match="input of Sequential"), watch_every_module():
        other(x)


def test_leaves_nothing_behind_even_after_an_error():
    model = nn.Linear(2, 2)
    call, scale, size = nn.Module.__call__, torch.amp.GradScaler.scale, len(pickle.dumps(model))
    with pytest.raises(pg.GuardError), pg.watch(model):
        output = model(torch.ones(2))
        assert len(pickle.dumps(model)) == size
        model(torch.full((2,), torch.nan))
    assert nn.Module.__call__ is call and torch.amp.GradScaler.scale is scale
    assert not torch.overrides.has_torch_function((output,))
    (output * torch.nan).sum().backward()
    assert model.bias.grad.isnan().all()


def test_other_modes_come_and_go_as_they_would():
    model = nn.MultiheadAttention(2, 1).eval()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pg.watch(model):
        with torch.device("meta"):
            optimizer.step()
            model(*[torch.ones(1, 2, device="cpu")] * 3)
            assert torch.ones(1).is_meta
        assert torch.ones(1).is_cpu
    assert not torch.overrides.has_torch_function((torch.ones(1),))


def test_works_under_inference_mode_and_leaves_transforms_alone():
    model = chain(log=Apply(lambda x, _: x.log()))
    with pg.watch(model):
        assert torch.vmap(model)(torch.ones(2, 2)).eq(0).all()
        with torch.inference_mode(), pytest.raises(pg.GuardError, match="from log"):
            model(-torch.ones(2)).tolist()


def test_what_is_not_a_module_is_refused():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, not Tensor"):
        pg.watch(torch.ones(1))
