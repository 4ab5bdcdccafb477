"""Holds a loss and its gradient to exact values, and to the error of torch's own op."""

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


def exact_cross_entropy(
    logits, labels, upstream, weight, ignore_index=-100, label_smoothing=0.0, reduction="mean"
):
    """The loss and its gradient, and the magnitudes that each may err in proportion to.

    Torch's float64 op will not do: it adds classes one by one, and can be 30 roundings out.
    """
    class_dim = min(logits.dim() - 1, 1)
    x = logits.double().movedim(class_dim, -1).contiguous()
    classes, counted = x.shape[-1], (labels != ignore_index).unsqueeze(-1)
    weight = torch.ones(classes, dtype=torch.float64) if weight is None else weight.double()
    of_label = F.one_hot(labels.where(counted[..., 0], 0), classes) * weight * counted
    target = (1 - label_smoothing) * of_label + label_smoothing / classes * weight * counted
    divisor = of_label.sum() if reduction == "mean" else 1
    shifted = x - x.amax(-1, keepdim=True)
    total = shifted.exp().sum(-1, keepdim=True)
    surprise = (total.log() - shifted).nan_to_num()
    predicted = target.sum(-1, keepdim=True) * shifted.exp() / total

    def finished(terms, gradient):
        gradient = (gradient / divisor).nan_to_num(0.0) * upstream.unsqueeze(-1)
        loss = terms.sum(-1) if reduction == "none" else terms.sum() / divisor
        return loss, gradient.movedim(-1, class_dim)

    return (
        finished(target * surprise, predicted - target),
        finished(target * (1 + surprise), predicted * (1 + surprise) + target),
    )
