"""Torch's private names for modules, loaders, optimizers, scalers and distributions."""

import sys
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from pyguard_kernels.runtime import torch_private as private


def test_module_call_code():
    class Caller(nn.Module):
        def forward(self):
            return sys._getframe(2)

    module = Caller()
    frame = module()
    assert frame.f_code is private.MODULE_CALL_CODE and frame.f_locals["self"] is module


def test_legacy_reduction():
    with pytest.warns(UserWarning, match="deprecated"):
        assert private.legacy_reduction(False, None) == "sum"


def test_is_replica():
    module = nn.Identity()
    assert private.is_replica(module._replicate_for_data_parallel())
    assert not private.is_replica(module)


def test_make_iterator(monkeypatch):
    monkeypatch.setattr(DataLoader, private.MAKE_ITERATOR, lambda loader: iter("ab"))
    assert list(DataLoader([1])) == ["a", "b"]


def test_being_fetched():
    def collate(samples):
        return private.being_fetched()

    options = {"sampler": [2, 0], "collate_fn": collate}
    assert list(DataLoader("abc", 2, **options)) == [([2, 0], True)]
    assert list(DataLoader("abc", None, **options)) == [(2, False), (0, False)]


def exclaimed(collate, samples):
    return collate(samples) + "!"


@pytest.mark.parametrize("workers", [0, 1])
def test_iterator_maker(workers):
    make = private.iterator_maker(
        lambda collate: partial(exclaimed, collate),  # a worker may get it by pickle
        lambda dataset: lambda batch, is_first: (dataset, batch, is_first),
    )
    loader = DataLoader("abc", 2, collate_fn="".join, num_workers=workers)
    assert list(make(loader)) == [("abc", "ab!", True), ("abc", "c!", False)]


def test_is_mid_step():
    scaler, weight = torch.amp.GradScaler("cpu"), torch.ones((), requires_grad=True)
    scaler.scale(weight * 2).backward()
    assert not private.is_mid_step(scaler)
    scaler.unscale_(torch.optim.SGD([weight]))
    assert private.is_mid_step(scaler)
    scaler.update()
    assert not private.is_mid_step(scaler)


def test_buffers_of():
    norm = nn.BatchNorm1d(2)
    private.buffers_of(norm)["running_mean"] = other = torch.ones(2)
    assert norm.running_mean is other


def test_transient_buffers_of():
    norm = nn.BatchNorm1d(2)
    norm.register_buffer("cache", torch.ones(1), persistent=False)
    assert private.transient_buffers_of(norm) == {"cache"}


def test_children_of():
    child = nn.Tanh()
    assert private.children_of(nn.Sequential(child)) == {"0": child}


@pytest.mark.parametrize("gradient", [1.0, torch.inf])
def test_overflow_found(gradient):
    weight, scaler = nn.Parameter(torch.ones(())), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD([weight], 1)
    scaler.scale(weight * gradient).backward()
    assert private.overflow_found(scaler, optimizer) is None and not private.is_mid_step(scaler)
    scaler.unscale_(optimizer)
    assert private.overflow_found(scaler, optimizer) is (gradient != 1)


@pytest.fixture
def refusals(monkeypatch):
    seen = []

    def error(message):
        seen.append(private.refusal_in(sys._getframe(1)))
        return ValueError(message)

    monkeypatch.setattr(torch.distributions.distribution, "ValueError", error, raising=False)
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    return seen


def test_refusal(refusals):
    logits = torch.full((2,), -torch.inf)
    with pytest.raises(ValueError):
        torch.distributions.Categorical(logits=logits)
    (refusal,) = refusals
    assert refusal.name == "logits" and refusal.given is logits and refusal.checked.isnan().all()


def test_refusal_in(refusals):
    for value in torch.tensor([-1.0, 1]), torch.ones(3):
        with pytest.raises(ValueError):
            torch.distributions.Exponential(torch.ones(2)).log_prob(value)
    assert refusals[0].constraint is torch.distributions.constraints.nonnegative
    assert refusals[0].checked[0] == -1 and refusals[1] is None


def test_has_step_hooks():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    assert not private.has_step_hooks(optimizer)
    optimizer.register_step_pre_hook(print)
    assert private.has_step_hooks(optimizer)
