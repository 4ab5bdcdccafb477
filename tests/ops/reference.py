"""Holds a loss and its gradient to float64 torch, and to the error of torch's own op."""

import torch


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
