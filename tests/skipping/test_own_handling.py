"""Programs that act on a bad batch themselves, before an optimizer step can see its gradients."""

import copy

import pytest
import torch

import pyguard_kernels as pg
from tests.skipping import runs
from tests.skipping.runs import loss_of

GOOD, NAN = (runs.batches(True)[i] for i in (0, 7))
HUGE = {**GOOD, "x": GOOD["x"] * 1e25}  # only the variance overflows


def leaves_the_batch_out(model, batch):
    if (loss := loss_of(model, batch)).isfinite():
        loss.backward()


def cleans_the_gradients(model, batch):
    loss_of(model, batch).backward()
    for p in model.parameters():
        p.grad.nan_to_num_()


def climbs_first(model, batch):
    """Sharpness-aware minimisation."""
    loss_of(model, batch).backward()
    moves = [(p.data, 0.05 * p.grad) for p in model.parameters()]
    for weight, move in moves:
        weight += move
    model.zero_grad()
    loss_of(model, batch).backward()
    for weight, move in moves:
        weight -= move


def trained(backward, batches):
    model = runs.network()
    optimizer = torch.optim.Adam(model.parameters())
    for batch in batches:
        optimizer.zero_grad()
        backward(model, batch)
        optimizer.step()
    return runs.state_of(model, optimizer)


@pytest.mark.parametrize("emulated", [False, True])
@pytest.mark.parametrize(
    ("backward", "bad", "name"),
    [
        (leaves_the_batch_out, NAN, "1.running_mean"),
        (leaves_the_batch_out, HUGE, "1.running_var"),
        (cleans_the_gradients, NAN, ".grad"),
        (climbs_first, NAN, ".grad"),
    ],
)
def test_the_batch_leaves_no_trace(request, emulated, backward, bad, name):
    if emulated:
        request.getfixturevalue("emulator")
    expected = trained(backward, [GOOD, GOOD])
    with pg.skip_bad_batches() as skipped:
        state = trained(backward, [GOOD, bad, GOOD])
    torch.testing.assert_close(state, expected, rtol=0, atol=0)
    assert skipped.count == 1 and skipped.reports[0].name.endswith(name)


@pytest.mark.parametrize("saves", [False, True])
def test_a_batch_that_no_step_follows_is_undone_and_raised(saves):
    model = runs.network()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(pg.GuardError, match="running_mean"), pg.skip_bad_batches():
        leaves_the_batch_out(model, NAN)
        if saves:
            torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_an_update_by_hand_gets_zeros_and_the_failure_is_raised():
    model = runs.network()
    before = copy.deepcopy(model.state_dict())
    words = "(?s)^backward: .*already NaN.*set to zero"
    with pytest.raises(pg.GuardError, match=words), pg.skip_bad_batches():
        for batch in NAN, NAN:
            loss_of(model, batch).backward()
            for p in model.parameters():
                p.data -= p.grad
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_buffers_that_are_infinite_by_design_neither_fail_nor_hide_others():
    model = runs.network()
    model.register_buffer("best", torch.tensor(torch.inf))
    model.register_buffer("mask", torch.zeros(2))
    model.register_forward_hook(lambda *_: [model.mask.fill_(-torch.inf), None][1])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pg.skip_bad_batches() as skipped:
        for batch in GOOD, GOOD, NAN, GOOD:
            leaves_the_batch_out(model, batch)
            optimizer.step()
    assert [report.name for report in skipped.reports] == ["1.running_mean"]


@pytest.mark.parametrize("block", [pg.guard, pg.skip_bad_batches])
def test_an_optimizers_own_hook_may_mend_the_gradients(block):
    weight = torch.zeros(3, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.5)

    def mend(*_):
        weight.grad.nan_to_num_(1, 1, 1)

    optimizer.register_step_pre_hook(mend)
    with block():
        weight.sqrt().sum().backward()
        optimizer.step()
    assert weight.tolist() == [-0.5] * 3


def test_an_optimizer_with_hooks_is_still_held_back():
    weight, errors = torch.zeros(3, requires_grad=True), [KeyError()]
    optimizer = torch.optim.SGD([weight], 0.5)

    def fail_once(*_):
        if errors:
            raise errors.pop()

    optimizer.register_step_pre_hook(fail_once)
    with pg.guard():
        weight.sqrt().sum().backward()
        with pytest.raises(KeyError):
            optimizer.step()
        with pytest.raises(pg.GuardError, match="grad"):
            optimizer.step()
    assert weight.tolist() == [0] * 3
    optimizer.step()
    assert weight.isinf().all()
