"""Holds a loss and its gradient to float64 torch, and to the error of torch's own op."""

import torch
import torch.nn.functional as F

ULPS = 6  # the bound that docs/reference.md states
# Over fewer terms, which of two nearly exact results is the closer is a matter of luck.
ENOUGH_TO_COMPARE = 16


def loss_and_gradient(function, input, upstream):
    input = input.detach().requires_grad_()
    loss = function(input)
    (gradient,) = torch.autograd.grad(loss, input, upstream.to(loss))
    return loss.detach().cpu(), gradient.cpu()


def relative_error(value, exact):
    return float((value.double() - exact).norm() / exact.norm().clamp(min=1e-300))


def assert_as_accurate(ours, torchs, exact):
    """Within twice torch's error. Where torch happens to be exact, a few roundings are allowed."""
    for mine, theirs, truth in zip(ours, torchs, exact, strict=True):
        assert (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype)
        assert torch.equal(mine.isnan(), truth.isnan())
        mine, theirs, truth = (t.nan_to_num(0.0) for t in (mine, theirs, truth))
        # A 16-bit result is rounded once; float64 is compared with torch's own roundings.
        roundings = {2: 0.51, 4: 2, 8: 16}[mine.dtype.itemsize]
        floor = max(
            roundings * torch.finfo(mine.dtype).eps, relative_error(truth.to(mine.dtype), truth)
        )
        assert relative_error(mine, truth) <= max(2 * relative_error(theirs, truth), floor)


def assert_within_bound(ours, exact, scales):
    """Every element is within ULPS roundings of its scale, and then rounded once to its dtype."""
    for mine, truth, scale in zip(ours, exact, scales, strict=True):
        stored = torch.finfo(mine.dtype)
        # The float64 reference has roundings of its own.
        eps = 2 * stored.eps if mine.dtype == torch.float64 else torch.finfo(torch.float32).eps
        allowed = ULPS * eps * scale + stored.eps / 2 * (truth.abs() + stored.tiny) + 2.0**-126
        assert torch.equal(mine.isnan(), truth.isnan())
        assert not ((mine.double() - truth).abs() > allowed).any()


def cross_entropy_scales(
    logits, labels, upstream, weight, ignore_index=-100, label_smoothing=0.0, reduction="mean"
):
    """The magnitudes that a loss and its gradient are sums of, and so may err in proportion to."""
    x = logits.double().movedim(min(logits.dim() - 1, 1), -1)
    classes, counted = x.shape[-1], (labels != ignore_index).unsqueeze(-1)
    weight = torch.ones(classes) if weight is None else weight.double()
    of_label = F.one_hot(labels.where(counted[..., 0], 0), classes) * weight * counted
    target = (1 - label_smoothing) * of_label + label_smoothing / classes * weight * counted
    if reduction == "mean":
        target = (target / of_label.sum()).nan_to_num(0.0)
    surprise = 1 - x.log_softmax(-1).nan_to_num()
    loss = (target * surprise).sum(-1)
    gradient = target.sum(-1, keepdim=True) * x.softmax(-1) * surprise + target
    gradient = (gradient * upstream.unsqueeze(-1)).movedim(-1, min(logits.dim() - 1, 1))
    return loss if reduction == "none" else loss.sum(), gradient
