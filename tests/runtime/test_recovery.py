"""Loops and threads that the state machine in test_invariant.py does not make."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.optimizer import _global_optimizer_pre_hooks
from torch.utils.checkpoint import checkpoint

import pyguard_kernels as pg
from pyguard_kernels.runtime.ledger import ledger
from tests.helpers import report_of

X, NAN = torch.linspace(-1, 1, 12).view(4, 3) ** 3, torch.full((4, 3), torch.nan)
GOOD, BAD = torch.tensor([0, 1, 2, 0]), torch.tensor([0, 7, 2, 0])


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))


def state_of(model):
    return [t.detach().clone() for t in (*model.parameters(), *model.buffers())]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_backward_waits_only_after_it_has_queued_its_work(emulator, model):
    waits = []
    model[0].weight.register_hook(lambda _: waits.append(emulator.calls("wait")))
    with pg.deferred():
        pg.safe_cross_entropy(model(X), GOOD).backward()
    assert waits == [0]


@pytest.mark.parametrize("block", [pg.deferred, lambda: pg.deferred(all_ranks=True)])
@pytest.mark.parametrize("form", ["module", "compiled module", "compiled function", "checkpoint"])
def test_buffers_are_put_back(gpu, model, form, block):
    model, x, labels = model.to(gpu), X.to(gpu), GOOD.to(gpu)
    call = {
        "module": lambda: model,
        "compiled module": lambda: torch.compile(model, backend="aot_eager"),
        "compiled function": lambda: torch.compile(lambda x: model(x), backend="aot_eager"),
        "checkpoint": lambda: lambda x: checkpoint(model, x.requires_grad_(), use_reentrant=True),
    }[form]()
    call(x.clone())  # compiled before the block
    before, optimizer = state_of(model), torch.optim.SGD(model.parameters(), 1)
    with block():
        with pytest.raises(pg.GuardError):
            pg.safe_cross_entropy(call(x * torch.nan), labels).backward()
            optimizer.step()
        optimizer.step()
    assert_same(state_of(model), before)


def test_loaded_buffers_and_a_cache_that_grew_are_left_alone(model):
    other = copy.deepcopy(model)
    other(X)
    cached = nn.Identity()
    cached.register_buffer("cache", torch.zeros(1), persistent=False)
    with pg.deferred():
        model(X * 2), cached(X)
        model.load_state_dict(other.state_dict())
        cached.cache = torch.ones(2)
        report_of(pg.check_index, BAD, 3)
    assert_same(state_of(model), state_of(other))
    assert cached.cache.tolist() == [1, 1]


def test_every_loss_of_a_spoiled_stretch_is_refused(emulator, model):
    with pg.deferred():
        losses = [pg.safe_cross_entropy(model(X), labels) for labels in (GOOD, BAD)]
        assert [report_of((loss / 2).backward).values for loss in losses] == [[7], [7]]
        assert model[0].weight.grad is None
        pg.safe_cross_entropy(model(X), GOOD).backward()


def test_a_failure_raised_at_its_call_may_be_mended_by_the_caller(model):
    with pg.guard(deferred=True):
        logits = model(X)
        with pytest.raises(IndexError):
            F.cross_entropy(logits, BAD)
        F.cross_entropy(logits, BAD.clamp(max=2)).backward()
    assert model[0].weight.grad.any()


def test_the_default_mode_says_that_it_has_not_put_buffers_back(model):
    assert "running" in str(report_of(pg.safe_cross_entropy, model(NAN), GOOD))
    with pg.deferred():
        assert "running" not in str(report_of(pg.safe_cross_entropy, model(NAN), GOOD))


def test_a_look_at_the_gradients_comes_before_an_update_by_hand(emulator, model):
    with pg.deferred():
        model(NAN).sum().backward()
        report_of(pg.check_finite, [p.grad for p in model.parameters()])
    assert model[1].running_mean.isfinite().all()


def test_a_failure_outlives_the_block_that_a_handled_exception_left(emulator, model):
    with pytest.raises(KeyError) as caught, pg.deferred():
        loss = pg.safe_cross_entropy(model(X), BAD)
        raise KeyError
    assert report_of(loss.backward) == caught.value.__cause__.report
    assert model[0].weight.grad is None and model[1].num_batches_tracked == 0


def test_a_second_optimizer_drops_its_part_of_a_failed_step(model):
    optimizers = [torch.optim.SGD(part.parameters(), 1) for part in (model[0], model[2])]
    before = state_of(model)
    with pg.deferred(all_ranks=True):
        pg.check_index(BAD, 3)
        model.forward(X).square().sum().backward()
        report_of(optimizers[0].step)
        optimizers[1].step()
    assert_same(state_of(model), before)


def test_a_helper_threads_failure_reaches_the_thread_that_trains(emulator, model):
    before = state_of(model)
    with pg.deferred(), ThreadPoolExecutor(1) as pool:
        loss = pool.submit(lambda: pg.safe_cross_entropy(model(X), BAD)).result()
        assert report_of(loss.backward).values == [7]
    assert_same(state_of(model), before)


def test_backward_passes_that_overlap_keep_their_own_failures(emulator, monkeypatch):
    """Each runs on a thread of autograd's, and its check is made there."""
    engine, both = torch.autograd.graph._engine_run_backward, threading.Barrier(2, timeout=20)

    def elsewhere(*args, **kwargs):
        with ThreadPoolExecutor(1) as device:
            return device.submit(engine, *args, **kwargs).result()

    def train(value):
        def check(_):
            both.wait()
            pg.check_index(torch.tensor([value]), 3)

        weight = torch.ones(2, requires_grad=True)
        weight.register_hook(check)
        with pg.deferred():
            return report_of(weight.sum().backward).values, weight.grad

    monkeypatch.setattr(torch.autograd, "_engine_run_backward", elsewhere)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(train, [5, 6])) == [([5], None), ([6], None)]


def test_a_scaler_class_from_after_the_block_began(emulator, model):
    with pg.deferred():

        class Own(torch.amp.GradScaler):
            def step(self, optimizer):  # never reaches the base class, or the optimizer
                return None

        scaler, optimizer = Own("cpu"), torch.optim.SGD(model.parameters(), 1)
        scaler.scale(model(X).sum()).backward()
        scaler.unscale_(optimizer)
        pg.check_index(BAD, 3)
        report_of(scaler.step, optimizer)
        scaler.update()
        scaler.scale(model(X).sum()).backward()
        scaler.unscale_(optimizer)
    assert scaler.state_dict() == Own("cpu").state_dict()


def test_a_nan_batch_that_a_scaler_skips_leaves_no_nan_buffer(gpu, model):
    model, scaler = model.to(gpu), torch.amp.GradScaler(gpu)
    before, optimizer = state_of(model), torch.optim.SGD(model.parameters(), 1)
    with pg.guard(deferred=True):
        with pytest.warns(pg.GuardWarning, match="the loss is NaN"):
            scaler.scale(model(NAN.to(gpu)).sum()).backward()
        scaler.step(optimizer)
    assert_same(state_of(model), before)


def edited_loss(logits):
    loss = pg.safe_cross_entropy(logits, GOOD)
    logits.data[0] += torch.arange(3)
    return loss


def test_an_edit_is_raised_by_backward_if_known_and_else_by_the_next_check(emulator):
    logits = X.clone().requires_grad_()
    edited_loss(logits).backward()
    assert report_of(pg.check_index, GOOD, 3).kind == "edited"
    logits.register_hook(lambda _: emulator.catch_up())
    assert report_of(edited_loss(logits).backward).kind == "edited"
    with pg.deferred():
        assert report_of(edited_loss(X.clone().requires_grad_()).backward).kind == "edited"
    assert not _global_optimizer_pre_hooks


def test_the_default_mode_leaves_no_hook_and_no_queue_behind(emulator, model):
    for _ in range(50):
        pg.safe_cross_entropy(model(X), GOOD).backward()
    assert len(ledger.current().queue) == 1
    torch.optim.SGD(model.parameters(), 1).step()
    assert not _global_optimizer_pre_hooks and ledger.is_idle()


@pytest.mark.parametrize("closure", [False, True])
def test_the_guard_stops_a_step_with_a_bad_gradient(backend, model, closure):
    model = model.to(backend.device)
    before, optimizer = model[2].bias.detach().clone(), torch.optim.SGD(model.parameters(), 1)

    def backward():
        (model(X.to(backend.device)).sum() + (model[2].bias * 0).sqrt().sum()).backward()

    with pg.guard():
        report = report_of(optimizer.step, backward if closure else backward())
    assert (report.name, report.count) == ("2.bias.grad", 3) and "--watch" in str(report)
    assert torch.equal(model[2].bias, before)


@pytest.mark.parametrize("kind", ["sparse", "complex"])
def test_the_guard_reads_gradients_of_other_kinds(kind):
    weight = torch.ones(2, 2, dtype=torch.cfloat if kind == "complex" else None, requires_grad=True)
    optimizer, gradient = torch.optim.SGD([weight], 1), torch.ones_like(weight)
    as_kind = torch.Tensor.to_sparse if kind == "sparse" else torch.clone
    with pg.guard():
        weight.grad = as_kind(gradient)
        optimizer.step()
        weight.grad = as_kind(gradient * torch.inf)
        assert report_of(optimizer.step).name.startswith("parameters[0].grad")
    assert not weight.any()


def test_a_bad_loss_warns_once(model, recwarn):
    with pg.guard():
        for _ in range(3):
            F.cross_entropy(model(NAN), GOOD).backward()
    (warning,) = [w for w in recwarn if w.category is pg.GuardWarning]
    assert str(warning.message).startswith("backward: the loss is NaN")
