"""`overlap_sums`, and `safe_dice_loss` from them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pyguard_kernels.ops import fusing, masks, tensor_types
from pyguard_kernels.ops.fused_segmentation import SIGMOID, SOFTMAX, MaskOptions, fused_segmentation
from pyguard_kernels.ops.labels import require_class_weights
from pyguard_kernels.runtime import arguments, kinds
from pyguard_kernels.runtime.casts import refuse_dtype

_HEADS = {"softmax": SOFTMAX, "sigmoid": SIGMOID}


class OverlapSums(NamedTuple):
    """The named tuple that `overlap_sums` returns.

    Let p be the probability of a class at a position, and y its target there. The first four fields
    are sums over the positions that are not ignored, shaped (N, C) for N samples and C classes:
    `intersection` is the sum of p * y, `predicted` of p, `predicted_squared` of p * p and `target`
    of y. `cross_entropy` is the batch's mean cross entropy.

    >>> sums = pg.overlap_sums(torch.zeros(1, 2, 4), torch.tensor([[0, 1, 1, 1]]))
    >>> sums.intersection, sums.predicted, sums.target
    (tensor([[0.5000, 1.5000]]), tensor([[2., 2.]]), tensor([[1., 3.]]))
    >>> sums.cross_entropy
    tensor(0.6931)
    """

    intersection: Tensor
    predicted: Tensor
    predicted_squared: Tensor
    target: Tensor
    cross_entropy: Tensor


def overlap_sums(
    input: Tensor,
    target: Tensor,
    *,
    activation: str = "softmax",
    weight: Tensor | None = None,
    ignore_index: int | None = -100,
    upsample: bool = False,
    align_corners: bool = False,
) -> OverlapSums:
    """Computes the sums from which Dice, Jaccard and Tversky losses are made, with their gradients.

    Use it to write a loss of your own. The arguments and the checks are those of `safe_dice_loss`.
    The result is an `OverlapSums` in float32, or in float64 for float64 logits. This is a Jaccard
    loss:

    >>> logits, masks = torch.zeros(1, 2, 4, requires_grad=True), torch.tensor([[0, 0, 1, 1]])
    >>> sums = pg.overlap_sums(logits, masks)
    >>> union = sums.predicted + sums.target - sums.intersection
    >>> 1 - (sums.intersection / union).mean()
    tensor(0.6667, grad_fn=<RsubBackward1>)
    """
    loss, sums = _score(
        input, target, weight, "overlap_sums", activation, ignore_index, upsample, align_corners
    )
    targeted = sums[3] if target.requires_grad else sums[3].detach()
    return OverlapSums(sums[0], sums[1], sums[2], targeted, loss)


def safe_dice_loss(
    input: Tensor,
    target: Tensor,
    *,
    activation: str = "softmax",
    cross_entropy: float = 0.0,
    weight: Tensor | None = None,
    ignore_index: int | None = -100,
    include_background: bool = True,
    batch: bool = False,
    squared: bool = False,
    smooth: float = 1e-5,
    upsample: bool = False,
    align_corners: bool = False,
) -> Tensor:
    """Computes the Dice loss of logits against a mask, in one fused pass that also checks both.

    `input` holds logits shaped (N, C, ...). `target` holds class ids shaped (N, ...) or
    (N, 1, ...), as integers or whole floats. An id that is neither a class nor `ignore_index`
    raises `GuardError`, and so does a NaN logit at a position that is not ignored.

    With p the probability of a class and y its target, let I, P and Y be the sums of p * y, p and y
    over one sample. The loss is the mean over samples and classes of
    `1 - (2 * I + smooth) / (P + Y + smooth)`.

    Args:
        activation: "softmax" or "sigmoid". With a sigmoid, `target` may also have a channel for
            each class and values in [0, 1]. Logits with one channel need the sigmoid.
        cross_entropy: Adds this many times the mean cross entropy, the binary one with a sigmoid.
        weight: A weight for each class in that cross entropy. The Dice term is not weighted.
        ignore_index: Positions with this id are left out of every sum.
        include_background: If false, class 0 is left out of the Dice term.
        batch: If true, the sums run over the whole batch and not over each sample.
        squared: If true, P and Y are sums of squares.
        smooth: Keeps the quotient defined for a class that is absent.
        upsample: If true, the logits are resized to the mask's size, as by a linear, bilinear or
            trilinear `F.interpolate`, without being built at that size.
        align_corners: The option of that resize.

    >>> logits, masks = torch.zeros(1, 2, 2, 2), torch.tensor([[[0, 0], [1, 1]]])
    >>> pg.safe_dice_loss(logits, masks)
    tensor(0.5000)
    >>> pg.safe_dice_loss(logits, masks, cross_entropy=1.0)
    tensor(1.1931)
    >>> pg.safe_dice_loss(logits, masks * 255)
    Traceback (most recent call last):
    pyguard_kernels.GuardError: dice_loss: 2 of 4 target values are not a class in 0..1
    ...
    """
    op = "dice_loss"
    cross_entropy = arguments.real(cross_entropy, op, "cross_entropy")
    smooth = arguments.real(smooth, op, "smooth")
    if not (0 <= cross_entropy < math.inf and 0 <= smooth < math.inf):
        raise ValueError(f"{op}: cross_entropy and smooth must be finite, and must not be negative")
    if weight is not None and not cross_entropy:
        raise ValueError(f"{op}: weight is the cross entropy's, and cross_entropy is 0")
    loss, sums = _score(
        input,
        target,
        weight,
        op,
        activation,
        ignore_index,
        upsample,
        align_corners,
        wants_loss=cross_entropy > 0,
        squares_target=bool(squared),
    )
    if not include_background:
        if input.size()[1] == 1:
            raise ValueError(f"{op}: input has one channel, so it has no background to leave out")
        sums = sums[..., 1:]
    sums = sums.sum(1) if batch else sums
    hits, predicted, of_squares, targeted = _unbound(sums)
    dice = 1 - _dice_scores(hits, of_squares if squared else predicted, targeted, smooth).mean()
    # Unwanted, the loss is 0, or NaN while a failure is pending.
    total: Tensor = dice.add(loss, alpha=cross_entropy or 1)
    return total.to(fusing.autocast_dtype(input, input.dtype))


def _unbound(sums: Tensor) -> tuple[Tensor, ...]:
    # One step for autograd, but a DTensor cannot differentiate it if a part goes unused.
    return tuple(sums[i] for i in range(4)) if kinds.is_dtensor(sums) else sums.unbind()


def _dice_scores(hits: Tensor, predicted: Tensor, targeted: Tensor, smooth: float) -> Tensor:
    sizes = predicted + targeted
    if smooth > 0:
        return (2 * hits + smooth) / (sizes + smooth)
    # An absent class gets the limit of a vanishing `smooth`, where the quotient may be 0 / 0.
    is_absent = targeted == 0
    return torch.where(
        is_absent, (sizes == 0).to(hits.dtype), 2 * hits / sizes.masked_fill(is_absent, 1)
    )


def _score(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    op: str,
    activation: str,
    ignore_index: int | None,
    upsample: bool,
    align_corners: bool,
    wants_loss: bool = True,
    squares_target: bool = False,
) -> tuple[Tensor, ...]:
    if tensor_types.can_unwrap(input, target, weight):
        rest = op, activation, ignore_index, upsample, align_corners, wants_loss, squares_target
        return tensor_types.on_plain_operands(_score, input, target, weight, *rest)
    fusing.require_tensors(op, input=input, target=target, weight=weight)
    if activation not in _HEADS:
        raise ValueError(f"{op}: activation must be 'softmax' or 'sigmoid', not {activation!r}")
    if not input.is_floating_point():
        refuse_dtype(input, [torch.float32], op, "input")
    is_dense = masks.is_dense(op, input, target, upsample, activation == "sigmoid")
    if activation == "softmax" and input.size()[1] == 1:
        raise ValueError(
            f"{op}: input has one channel, and a softmax over one channel is always 1, so the "
            'model would learn nothing. Pass activation="sigmoid", or give the model two channels'
        )
    require_class_weights(op, input, weight)
    options = MaskOptions(
        op,
        fusing.real_dtype(input.dtype),
        True,
        _HEADS[activation],
        None if ignore_index is None else arguments.integer(ignore_index, op, "ignore_index"),
        is_dense,
        bool(align_corners),
        wants_loss,
        squares_target,
        reduction=fusing.MEAN if wants_loss else fusing.SUMMED,
    )
    return fused_segmentation((input, target, weight), options)[:2]
