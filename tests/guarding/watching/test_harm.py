"""When a NaN or an Inf becomes a failure, and when it does not."""

import contextlib
import copy

import pytest
import torch
from torch import nn

import pyguard_kernels as pg
from tests.guarding.watching.models import Apply, chain


def test_an_optimizer_step_is_named_at_that_step(place):
    model = nn.Linear(2, 2).half()
    optimizer = torch.optim.Adam(model.parameters())
    with pytest.raises(pg.GuardError) as caught, pg.watch(model):
        model(torch.zeros(2).half()).sum().backward()
        optimizer.step()
    assert "the step of Adam made weight NaN" in str(caught.value)
    assert "optimizer.step()" in str(caught.value) and "is 0 in float16" in str(caught.value)


@pytest.mark.parametrize("clips", [False, True])
def test_an_infinite_gradient_stops_the_step_unless_it_is_mended(place, clips):
    model = Apply(lambda x, child: child.bias.sqrt(), nn.Linear(1, 1))
    nn.init.zeros_(model.child.bias)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    refusal = pytest.raises(pg.GuardError, match="backward pass of sqrt")
    with contextlib.nullcontext() if clips else refusal, pg.watch(model):
        model(None).sum().backward()
        if clips:
            nn.utils.clip_grad_value_(model.parameters(), 1)
        optimizer.step()
    assert model.child.bias.item() == pytest.approx(-0.1 * clips)


DISCARDED = {
    "where": lambda x: torch.where(x > 0, x.detach().log(), x),
    "nan_to_num": lambda x: x + x.detach().sqrt().nan_to_num(),
    "a mask": lambda x: x * x.detach().log()[x > 0].sum(),
    "nanmean": lambda x: x * x.detach().log().nanmean(),
    "in the backward pass": lambda x: x.relu().sqrt(),
    "an Inf": lambda x: x * (-1 / (x.detach() * 0).abs()).exp(),
}


@pytest.mark.parametrize("case", DISCARDED)
def test_what_the_program_discards_raises_nothing(place, case):
    model, x = Apply(lambda x, _: DISCARDED[case](x)), torch.tensor([1.0, -1], requires_grad=True)
    with pg.watch(model):
        for _ in range(5):
            model(x).sum().backward()
    assert x.grad.isfinite().all()


def test_an_output_is_a_failure_unless_the_code_after_it_discards_the_nan(place):
    model, x = Apply(lambda x, _: {"parts": [x > 0, x.log()]}), torch.tensor([1.0, -1])
    with pg.watch(model):
        first, second = model(x)["parts"][1], model(x)["parts"][1]
        assert (first.nan_to_num() + (2 * second).nansum()).sum().item() == 0
    with pytest.raises(pg.GuardError, match=r"output\['parts'\]\[1\] of Apply"), pg.watch(model):
        model(x=x)
    with pytest.raises(pg.GuardError, match="reached: argmax"), pg.watch(model):
        model(x)["parts"][1][None][:, -1].argmax()


def test_a_report_is_not_repeated_when_the_block_ends():
    model = Apply(lambda x, _: x.log())
    with pg.watch(model):
        with pytest.raises(pg.GuardError, match="comes from log"):
            model(-torch.ones(1)).item()
        assert model(torch.ones(1)).item() == 0


def test_sampling_distributions_and_safe_losses_give_the_origin(place, monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    model, x = Apply(lambda x, _: x.log()), torch.tensor([[1.0, -1]])
    with pytest.raises(pg.GuardError, match="from log"), pg.guard(), pg.watch(model):
        model(x).softmax(1).multinomial(1)
    with pytest.raises(ValueError, match="from log"), pg.watch(model):
        torch.distributions.Normal(model(x), 1)
    with pytest.raises(pg.GuardError) as caught, pg.watch(model):
        pg.safe_cross_entropy(model(x), torch.tensor([0]))
    assert "from log" in f"{caught.value} {caught.value.__cause__}"


def test_the_weights_are_untouched(place):
    model = chain(a=nn.Linear(2, 2), norm=Apply(lambda x, _: (x * 0).sqrt()))
    before, optimizer = copy.deepcopy(model), torch.optim.Adam(model.parameters())
    with pytest.raises(pg.GuardError), pg.watch(model):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
    assert torch.equal(model.a.weight, before.a.weight)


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
    with pytest.raises(pg.GuardError, match="backward pass of sqrt"):
        _train_scaled(model, 2.0**-11, 5)


def test_a_step_that_overflows_to_minus_inf_is_named(place):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 3e38)
    with pytest.raises(pg.GuardError, match=r"step of SGD made weight -?Inf"), pg.watch(model):
        model(torch.tensor([100.0])).sum().backward()
        optimizer.step()


@pytest.mark.parametrize("masked_at", [0, 1])
def test_a_table_may_hold_minus_inf_and_hides_no_other_parameter(place, masked_at):
    table, other = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(()))
    model = Apply(
        lambda x, _: 100 * other - table.log_softmax(0)[0], nn.ParameterList([table, other])
    )
    optimizer = torch.optim.SGD([{"params": [table]}, {"params": [other]}], 0.1)
    with pg.watch(model):
        for step in range(3):
            if step == masked_at:
                table.data[1] = -torch.inf
            model(None).backward()
            optimizer.step()
        pg.flush()
        optimizer.param_groups[1]["lr"] = 3e38
        with pytest.raises(pg.GuardError, match=r"made child\.1 "):
            optimizer.step()
            pg.flush()


@pytest.mark.parametrize("log", [torch.Tensor.item, torch.Tensor.argmax, float])
def test_logging_the_loss_of_a_dropped_step_costs_no_other(place, log):
    model = chain(linear=nn.Linear(1, 1), root=Apply(lambda x, _: x.square()))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pg.skip_bad_batches() as skipped, pg.watch(model):
        for sign in 1, -1, 1, 1:
            output = model(torch.ones(1))
            loss = (sign * (output + 1)).sqrt()
            loss.backward()
            optimizer.step()
            log(loss.detach() * 2)
    assert skipped.count == 1
