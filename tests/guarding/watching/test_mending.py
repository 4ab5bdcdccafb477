"""A NaN gradient that the program may still mend in `.grad` is neither raised early nor lost."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import pyguard_kernels as pg
from tests.guarding.watching.models import Apply, chain

ORIGIN = r"backward pass of sqrt: input\[0\] = 0.0"


class Run:
    """The gradients of `early` are NaN, and those of `late` are finite."""

    def __init__(self):
        torch.manual_seed(0)
        root = Apply(lambda x, _: x + (x * 0).sqrt())
        self.model = chain(early=nn.Linear(2, 2), root=root, late=nn.Linear(2, 2))
        self.weights = [*self.model.parameters()][::-1]
        self.optimizer = torch.optim.SGD(self.weights, 0.1)
        self.start = copy.deepcopy(self.model.state_dict())

    def backward(self):
        self.model(torch.ones(2)).sum().backward()

    def mend(self, *_):
        for p in self.weights:
            p.grad.nan_to_num_(1)

    def assert_untouched(self):
        torch.testing.assert_close(self.model.state_dict(), self.start, rtol=0, atol=0)


def plainly(run, mend):
    run.backward()
    mend()
    run.optimizer.step()


def accumulating(run, mend):
    for _ in range(2):
        run.backward()
        mend()
    run.optimizer.step()


def in_a_closure(run, mend):
    run.optimizer.step(lambda: (run.backward(), mend()))


def in_a_step_hook(run, mend):
    with run.optimizer.register_step_pre_hook(lambda *_: mend()):
        plainly(run, lambda: None)


def by_hand(update):
    def step(run, mend):
        run.backward()
        mend()
        with torch.no_grad():
            norm = sum(p.grad.norm() for p in run.weights)  # it spreads the NaN to every update
            for p in run.weights:
                update(p, p.grad / norm)

    return step


def subtract(p, change):
    p -= change


STEPS = {
    "plain": plainly,
    "accumulated": accumulating,
    "closure": in_a_closure,
    "step hook": in_a_step_hook,
    "-=": by_hand(subtract),
    "a view of data": by_hand(lambda p, change: p.data.view(-1).sub_(change.view(-1))),
    "data =": by_hand(lambda p, change: setattr(p, "data", p - change)),
    "[...] =": by_hand(lambda p, change: p.__setitem__(..., p - change)),
    "out=": by_hand(lambda p, change: torch.sub(p, change, out=p)),
    "foreach": by_hand(lambda p, change: torch._foreach_sub_([p], [change])),
}


@pytest.mark.parametrize("step", STEPS)
def test_a_program_that_mends_it_is_left_as_it_is(place, step):
    def trained(block):
        run = Run()
        with block(run.model):
            for _ in range(2):
                run.optimizer.zero_grad()
                STEPS[step](run, run.mend)
        return run.model.state_dict()

    torch.testing.assert_close(trained(pg.watch), trained(nullcontext), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("step", "guard"), [*((s, nullcontext) for s in STEPS), ("plain", pg.guard)]
)
def test_one_that_is_not_mended_stops_the_update_and_training_can_go_on(place, step, guard):
    run = Run()
    with guard(), pg.watch(run.model):
        with pytest.raises(pg.GuardError, match=ORIGIN) as caught:
            STEPS[step](run, lambda: None)
        run.assert_untouched()
        run.optimizer.zero_grad()
        plainly(run, run.mend)
    assert "the gradient of early." in str(caught.value) and "also:" not in str(caught.value)
    assert run.model.early.bias.isfinite().all()


def test_one_that_no_step_follows_is_raised_when_the_block_ends(place):
    run = Run()
    with pytest.raises(pg.GuardError, match=ORIGIN), pg.watch(run.model):
        run.backward()
    assert run.model.early.weight.grad is None


def test_another_exception_does_not_hide_it(place):
    run = Run()
    with pytest.raises(KeyError) as caught, pg.watch(run.model):
        run.backward()
        raise KeyError
    assert "backward pass of sqrt" in str(caught.value.__cause__)
    with pytest.raises(pg.GuardError, match=ORIGIN):
        run.optimizer.step()
    run.assert_untouched()


def test_one_that_the_program_throws_away_is_a_warning(place):
    run = Run()
    with pytest.warns(pg.GuardWarning, match=ORIGIN), pg.watch(run.model):
        run.backward()
        if not nn.utils.clip_grad_norm_(run.weights, 1).isfinite():
            run.optimizer.zero_grad()


def test_with_no_step_to_judge_it_backward_raises(place):
    run = Run()
    with pg.watch(run.model):
        with pytest.raises(pg.GuardError, match=ORIGIN):
            torch.autograd.grad(run.model(torch.ones(2)).sum(), run.weights)
        run.optimizer.param_groups[0]["params"] = run.weights[:2]
        with pytest.raises(pg.GuardError, match=ORIGIN):
            run.backward()


def test_skipping_drops_only_the_step_that_is_not_mended(place):
    run = Run()
    with pg.skip_bad_batches() as skipped, pg.watch(run.model):
        plainly(run, lambda: None)
        run.assert_untouched()
        plainly(run, run.mend)
    assert [report.op for report in skipped.reports] == ["watch"]
