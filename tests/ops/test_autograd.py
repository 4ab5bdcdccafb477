"""The losses under everything that autograd, autocast and torch.func can do."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import pyguard_kernels as pg

LABELS = torch.tensor([[0, 2], [-100, 1], [3, 3]])
SOFT = torch.linspace(0, 1, 24, dtype=torch.float64).view(3, 4, 2)


def pair(name, squash=lambda x: x, target=SOFT, **options):
    def bind(function):
        def loss(x):
            moved = {key: v.to(x) if torch.is_tensor(v) else v for key, v in options.items()}
            return function(
                squash(x),
                target.to(x) if target.is_floating_point() else target.to(x.device),
                **moved,
            )

        return loss

    return bind(getattr(pg, f"safe_{name}")), bind(getattr(F, name))


LOSSES = {
    "labels": pair("cross_entropy", target=LABELS, weight=SOFT[1, :, 0], label_smoothing=0.1),
    "probabilities": pair("cross_entropy", label_smoothing=0.1),
    "nll": pair("nll_loss", lambda x: x.log_softmax(1), LABELS),
    "bce": pair("binary_cross_entropy", torch.sigmoid, weight=SOFT[1]),
    "bce, unsquashed": pair("binary_cross_entropy"),
    "bce with logits": pair("binary_cross_entropy_with_logits", pos_weight=SOFT[1, 1]),
}


def tangent(loss, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(
            loss(forward_ad.make_dual(x, torch.ones_like(x).cumsum(1)))
        ).tangent


def twice(loss, x):
    value = loss(x.requires_grad_())
    return [torch.autograd.grad(value, x, retain_graph=True)[0] for _ in range(2)]


def with_other_saved_strides(loss, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().contiguous(), lambda t: t):
        value = loss(x.requires_grad_().mT.contiguous().mT)
    return torch.autograd.grad(value, x)


def checkpointed(loss, x):
    return torch.autograd.grad(
        torch.utils.checkpoint.checkpoint(loss, x.requires_grad_(), use_reentrant=False), x
    )


def under_a_mode(loss, x):
    with torch.device("cpu"):
        return twice(loss, x)


def hooked(loss, x):
    """What the hooks of the logits and of their node see, in two passes that build a graph."""
    seen, logits = [], x.requires_grad_() * 1
    logits.retain_grad()
    logits.register_hook(lambda gradient: seen.append(gradient) or -3 * gradient)
    logits.grad_fn.register_prehook(seen.append)
    loss(logits).backward(create_graph=True)
    first = x.grad.clone(), logits.grad.clone()
    return seen, first, torch.autograd.grad(first[0].square().sum(), x), logits.grad


def hooked_leaf(loss, x):
    seen = []
    x.requires_grad_().register_hook(lambda gradient: seen.append(gradient) or 2 * gradient)
    x.register_post_accumulate_grad_hook(lambda x: seen.append(x.grad.clone()))
    loss(x).backward(create_graph=True)
    return seen


def hooked_and_batched(loss, x):
    x.requires_grad_().register_hook(lambda gradient: 2 * gradient)
    return torch.autograd.grad(loss(x), x, x.new_tensor([1, 2]), is_grads_batched=True)


def hooked_under_a_mode(loss, x):
    with torch.device("cpu"):
        return hooked(loss, x)


USES = {
    "hooks": hooked,
    "hooks on a leaf": hooked_leaf,
    "hooks, batched": hooked_and_batched,
    "hooks, function mode": hooked_under_a_mode,
    "second backward": twice,
    "double backward": torch.autograd.functional.hessian,
    "batched backward": lambda loss, x: torch.autograd.functional.jacobian(loss, x, vectorize=True),
    "forward mode": tangent,
    "func.grad": lambda loss, x: torch.func.grad(loss)(x),
    "func.vmap": lambda loss, x: torch.vmap(torch.func.grad(loss))(torch.stack([x, 2 * x])),
    "saved tensor hooks": with_other_saved_strides,
    "checkpoint": checkpointed,
    "function mode": under_a_mode,
    "inference mode": lambda loss, x: torch.inference_mode()(loss)(x),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("name", LOSSES)
def test_torchs_results(backend, name, use):
    x = torch.randn(3, 4, 2, dtype=torch.float64, device=backend.device)
    x = x.sigmoid() / 2 if name == "bce, unsquashed" else x
    ours, torchs = (USES[use](loss, x.clone()) for loss in LOSSES[name])
    torch.testing.assert_close(ours, torchs, rtol=1e-11, atol=1e-13)


@pytest.mark.parametrize("name", ["labels", "bce with logits"])
def test_autocast_gives_float32_from_half_logits(backend, name):
    ours, torchs = LOSSES[name]
    x = torch.randn(3, 4, 2, device=backend.device).bfloat16().requires_grad_()
    with torch.autocast(backend.device, torch.bfloat16):
        loss = ours(x)
    loss.backward()
    assert (loss.dtype, x.grad.dtype) == (torch.float32, torch.bfloat16)
    torch.testing.assert_close(loss, torchs(x.float()), rtol=5e-3, atol=0)


@pytest.mark.parametrize(
    "name", ["cross_entropy", "binary_cross_entropy", "binary_cross_entropy_with_logits"]
)
def test_a_target_that_needs_a_gradient_gets_it(name):
    x, target = torch.rand(3, 4), torch.rand(3, 4, requires_grad=True)
    ours, torchs = (
        torch.autograd.grad(f(x, target), target)
        for f in (getattr(pg, f"safe_{name}"), getattr(F, name))
    )
    torch.testing.assert_close(ours, torchs)


def test_labels_changed_before_the_backward_pass_are_refused():
    x, labels = torch.zeros(2, 3, requires_grad=True), torch.tensor([0, 1])
    loss = pg.safe_cross_entropy(x, labels)
    labels.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_empty_meta_and_single_rows(reduction):
    cases = [
        (torch.zeros(0, 3), torch.zeros(0)),
        (torch.rand(3), torch.tensor([2])),
        (torch.rand(3), torch.tensor(2)),
    ]
    for x, labels in [*cases, (torch.rand(2, 3, device="meta"), torch.zeros(2, device="meta"))]:
        ours, torchs = (
            f(x, labels.long(), reduction=reduction)
            for f in (pg.safe_cross_entropy, F.cross_entropy)
        )
        torch.testing.assert_close(ours, torchs, equal_nan=True)


def test_only_two_numbers_a_position_are_saved():
    x, labels, saved = (
        torch.zeros(2, 50, 30, requires_grad=True),
        torch.zeros(2, 30, dtype=torch.uint8),
        [],
    )
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        pg.safe_cross_entropy(x, labels)
    assert sum(t.nbytes for t in saved if t is not x and t is not labels) == 8 * labels.numel() + 16
