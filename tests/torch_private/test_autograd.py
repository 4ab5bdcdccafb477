"""Torch's private names for autograd."""

import sys

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from pyguard_kernels.runtime import torch_private as private
from tests.torch_private.helpers import answer_inside


def in_backward(function, x):
    x.requires_grad_().register_hook(lambda gradient: function(gradient).expand(2))
    x.sum().backward()


@pytest.mark.parametrize("is_batched", [False, True])
def test_is_batched_by_autograd(is_batched):
    x, seen = torch.ones(2, requires_grad=True), []
    y = x * 2
    y.register_hook(lambda gradient: seen.append(private.is_batched_by_autograd(gradient)))
    upstream = torch.eye(2) if is_batched else torch.ones(2)
    torch.autograd.grad(y, x, upstream, is_grads_batched=is_batched)
    assert seen == [is_batched]


def test_current_graph_task():
    assert answer_inside(in_backward, private.current_graph_task) >= 0
    assert private.current_graph_task() == -1


def test_next_node_number():
    before = private.next_node_number()
    torch.ones(1, requires_grad=True).sin()
    assert private.next_node_number() == before + 1


def test_number_of_node():
    number = private.next_node_number()
    assert private.number_of_node(torch.ones(1, requires_grad=True).sin().grad_fn) == number


def test_engine_code():
    x, callers = torch.ones((), requires_grad=True), []
    x.register_hook(lambda _: callers.append(sys._getframe(1).f_code))
    x.sin().backward()
    assert callers == [private.ENGINE_CODE]


def test_is_in_forward_ad():
    with forward_ad.dual_level():
        assert private.is_in_forward_ad()
    assert not private.is_in_forward_ad()


def test_has_saved_tensor_hooks():
    assert not private.has_saved_tensor_hooks()
    with torch.autograd.graph.save_on_cpu():
        assert private.has_saved_tensor_hooks()


def test_run_backward(monkeypatch):
    calls, x = [], torch.ones((), requires_grad=True)
    monkeypatch.setattr(
        torch.autograd, private.RUN_BACKWARD, lambda *args, **kw: calls.append((args, kw)) or (x,)
    )
    x.exp().backward(inputs=[x], create_graph=True)
    torch.autograd.grad(x.exp(), x)
    seen = [(args[3], args[4][0] is x, options["accumulate_grad"]) for args, options in calls]
    assert seen == [(True, True, True), (False, True, False)]


def test_after_backward():
    x, seen = torch.ones((), requires_grad=True), []
    x.register_hook(lambda _: private.after_backward(lambda: seen.append(x.grad.item())))
    (x * 2).backward()
    assert seen == [2]


def test_is_inside_custom_function():
    class Asking(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * private.is_inside_custom_function()

    with torch.no_grad():
        assert Asking.apply(torch.ones(())) == 1 and not private.is_inside_custom_function()


def test_has_gradient_hooks():
    t = torch.ones(1, requires_grad=True)
    assert not private.has_gradient_hooks(t)
    t.register_hook(torch.nan_to_num)
    assert private.has_gradient_hooks(t)


@pytest.fixture
def places():
    seen = []

    def twice(x):
        for _ in range(2):
            seen.append(private.place_in_checkpoint())
            x = x.sin()
        return x

    checkpoint(twice, torch.ones((), requires_grad=True), use_reentrant=False).backward()
    return seen


def test_checkpointplace(places):
    assert [(place.saved, place.is_recomputing) for place in places] == [
        (saved, is_recomputing) for is_recomputing in (False, True) for saved in (0, 1)
    ]


def test_place_in_checkpoint(places):
    assert len({place.checkpoint for place in places}) == 1
    with torch.autograd.graph.save_on_cpu():
        assert private.place_in_checkpoint() is None
    assert private.place_in_checkpoint() is None
