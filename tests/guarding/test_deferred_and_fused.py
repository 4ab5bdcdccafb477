"""`guard(deferred=True)`, `guard(fuse=True)`, and the `safe_*` ops under the guard."""

import copy
import warnings
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pyguard_kernels as pg
from pyguard_kernels.guarding import suspicions
from pyguard_kernels.ops.stand_ins import clamped

GOOD, BAD = torch.tensor([0, 3, 1]), torch.tensor([0, 4, 1])


@pytest.fixture
def past_the_first_calls(monkeypatch):
    """A site's first calls wait for the device, to look for likely mistakes."""
    monkeypatch.setattr(suspicions, "FIRST_CALLS", 0)


def test_a_bad_id_stops_the_step_and_names_its_line_and_module(emulator, past_the_first_calls):
    model = nn.Sequential(nn.Embedding(4, 8), nn.Linear(8, 4))
    before, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), lr=1)
    with pg.guard(deferred=True):
        logits = model(BAD)
        with pytest.raises(pg.GuardError) as caught:
            F.cross_entropy(logits, GOOD).backward()
        optimizer.step()
    text = str(caught.value)
    assert "logits = model(BAD)" in text and "0 (Embedding in Sequential)" in text
    assert "also" not in text
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("fuse", [False, True])
def test_a_pending_loss_is_nan_with_the_gradient_of_the_rest(emulator, past_the_first_calls, fuse):
    logits = torch.randn(3, 4, requires_grad=True)
    (expected,) = torch.autograd.grad(F.cross_entropy(logits, BAD, ignore_index=4), logits)
    logits.register_hook((gradients := []).append)
    with pytest.raises(pg.GuardError, match=r"target\[1\] = 4"), pg.guard(deferred=True, fuse=fuse):
        loss = F.cross_entropy(logits, BAD)
        loss.backward()
    assert loss.isnan()
    torch.testing.assert_close(gradients, [expected])


@pytest.mark.parametrize("bad", [(1.5, 1.0), (0.3, 2.0), (torch.nan, 0.0), (0.3, torch.nan)])
@pytest.mark.parametrize("loss_of", [F.binary_cross_entropy, pg.safe_binary_cross_entropy])
def test_a_pending_binary_loss_gives_a_bad_term_no_gradient(emulator, loss_of, bad):
    p, target = torch.tensor([0.25, bad[0]], requires_grad=True), torch.tensor([1.0, bad[1]])
    p.register_hook((gradients := []).append)
    with pytest.raises(pg.GuardError), pg.guard(deferred=True):
        loss = loss_of(p, target, reduction="none")
        loss.sum().backward()
    assert loss.isnan().tolist() == [False, True]
    assert gradients[0].tolist() == [pytest.approx(-4), 0]  # a card's division is not exact


def test_an_op_in_place_waits_for_its_verdict(emulator):
    t = torch.zeros(4)
    with pg.guard(deferred=True), pytest.raises(pg.GuardError, match=r"^scatter_: "):
        t.scatter_(0, BAD, 1)
    assert not t.any()


def test_a_held_failure_skips_the_op_in_place():
    t = torch.zeros(4)
    with pytest.raises(pg.GuardError), pg.guard(), pg.deferred(all_ranks=True):
        result = t.index_fill_(0, BAD, 1)
    assert result is t and not t.any()


def test_disable_raises_what_enable_deferred(emulator):
    pg.enable(deferred=True)
    torch.zeros(4)[BAD]
    with pytest.raises(pg.GuardError, match=r"^index: "):
        pg.disable()


def test_a_stand_in_for_an_expanded_index_is_not_dense():
    stand_in = clamped(BAD[:, None].expand(3, 10**9), 0, 3)
    assert stand_in.stride(1) == 0 and stand_in[:, 0].tolist() == [0, 3, 1]


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_fuse_gives_torchs_loss_through_the_fused_kernel(device, reduction):
    logits = torch.randn(2, 5, 3, 3, device=device, requires_grad=True)
    labels = torch.randint(5, (2, 3, 3), device=device)
    weight = torch.rand(5, device=device)
    criterion = nn.CrossEntropyLoss(
        weight, ignore_index=2, reduction=reduction, label_smoothing=0.1
    )

    def derivatives():
        loss = criterion(logits, labels)
        (first,) = torch.autograd.grad(loss.sum(), logits, create_graph=True)
        return loss, first, torch.autograd.grad(first.square().sum(), logits)[0]

    expected = derivatives()
    with pg.guard(fuse=True):
        results = derivatives()
    assert "Fused" in results[0].grad_fn.name()
    torch.testing.assert_close(results, expected)


def test_fuse_returns_a_nan_loss_as_torch_does():
    with pg.guard(fuse=True):
        assert F.cross_entropy(torch.full((3, 4), torch.nan), GOOD).isnan()


SAFE_OPS = {
    "cross_entropy": lambda ids: pg.safe_cross_entropy(torch.randn(3, 4), ids),
    "nll_loss": lambda ids: pg.safe_nll_loss(torch.randn(3, 4), ids),
    "embedding": lambda ids: pg.safe_embedding(ids, torch.randn(4, 2)),
    "one_hot": lambda ids: pg.safe_one_hot(ids, 4),
    "binary_cross_entropy": lambda ids: pg.safe_binary_cross_entropy(ids / 3, torch.ones(3)),
}


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("op", SAFE_OPS)
def test_a_safe_op_is_reported_once(op, fuse, emulator):
    with pg.guard(deferred=True, fuse=fuse):
        SAFE_OPS[op](GOOD)
    with pytest.raises(pg.GuardError) as caught, pg.guard(deferred=True, fuse=fuse):
        SAFE_OPS[op](torch.full((3,), 4))
    assert caught.value.report.op == op and "also:" not in str(caught.value)


@pytest.mark.parametrize("op", ["cross_entropy", "nll_loss"])
def test_a_safe_loss_over_nothing_warns_once(op):
    with warnings.catch_warnings(record=True) as seen, pg.guard():
        warnings.simplefilter("always")
        SAFE_OPS[op](torch.full((3,), -100))
    assert len(seen) == 1


class Launches(torch.profiler.profile):
    """Counts torch's ops, less views and allocations."""

    FREE = ("empty", "view", "as_strided", "resize_", "detach", "to", "reshape", "contiguous")

    def count(self):
        ops = [event for event in self.events() if event.name.startswith("aten::")]
        names = [event.name.removeprefix("aten::") for event in ops]
        return Counter(n for n in names if n not in self.FREE and "empty" not in n)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(6, 4), (2, 4, 3, 3)])
def test_the_guard_adds_three_launches_to_a_cross_entropy(
    emulator, past_the_first_calls, shape, dtype
):
    logits = torch.randn(shape, dtype=dtype, requires_grad=True)
    labels = torch.zeros_like(logits[:, 0], dtype=torch.int64)

    def run():
        with Launches() as launches:
            loss = F.cross_entropy(logits, labels)
            (gradient,) = torch.autograd.grad(loss, logits)
        return launches.count(), (loss, gradient)

    plain, expected = run()
    with pg.guard(deferred=True):
        guarded, results = run()
    # The profiler sees an op twice where the guard stands in front of it.
    added = {name: count for name, count in guarded.items() if name not in plain}
    if dtype != torch.float32:  # the CPU casts an operand first, which CUDA does inside the kernel
        added = {name: count for name, count in added.items() if "copy" not in name}
    assert added == {"add_": 1} and emulator.calls("launch") == 2
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
