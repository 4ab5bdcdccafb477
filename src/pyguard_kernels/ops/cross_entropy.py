"""`safe_cross_entropy` and `safe_nll_loss`."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pyguard_kernels.diagnosis.evidence import FINITE, Rule
from pyguard_kernels.ops import fusing, masks, tensor_types
from pyguard_kernels.ops.fused_cross_entropy import (
    CrossEntropyOptions,
    fused_cross_entropy,
    portable_cross_entropy,
)
from pyguard_kernels.ops.fused_segmentation import SOFTMAX, MaskOptions, fused_segmentation
from pyguard_kernels.ops.labels import fitted_labels, require_class_weights, with_checked_labels
from pyguard_kernels.ops.sharded_classes import may_be_loss_parallel, weighted
from pyguard_kernels.runtime import arguments
from pyguard_kernels.runtime.casts import refuse_dtype
from pyguard_kernels.runtime.dispatch import enforce

# While the guard is on, this warns of likely mistakes, given the op, input, target, ignore_index
# and whether the target holds probabilities.
look_for_mistakes: Callable[[str, Tensor, Tensor, int, bool], None] | None = None


def safe_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    allow_nonfinite: bool = False,
    upsample: bool = False,
    align_corners: bool = False,
) -> Tensor:
    """Computes `F.cross_entropy` in one fused pass that also checks the labels.

    The arguments and the result are torch's, and the labels may have any integer dtype. A label
    that is neither a class nor `ignore_index` raises `GuardError`. A loss that is NaN or Inf raises
    too and names the logit behind it, unless you pass `allow_nonfinite=True`.

    >>> logits = torch.zeros(2, 3)
    >>> pg.safe_cross_entropy(logits, torch.tensor([0, 2]))
    tensor(1.0986)
    >>> pg.safe_cross_entropy(logits, torch.tensor([0, 3]))
    Traceback (most recent call last):
    pyguard_kernels.GuardError: cross_entropy: 1 of 2 target values is not a class in 0..2
    ...
      found:   target[1] = 3
    ...

    With `upsample=True` the logits may be smaller than the mask. The result is then the loss after
    a linear, bilinear or trilinear `F.interpolate` with your `align_corners`. For a mask of class
    ids, the resized logits are never built.

    >>> logits, masks = torch.zeros(1, 3, 8, 8), torch.ones(1, 32, 32, dtype=torch.uint8)
    >>> pg.safe_cross_entropy(logits, masks, upsample=True)
    tensor(1.0986)
    """
    op = "cross_entropy"
    reduction = fusing.reduction_name(op, reduction, size_average, reduce)
    if upsample:
        masks.require_switch(op, upsample)
    if tensor_types.can_unwrap(input, target, weight):
        same = partial(safe_cross_entropy, allow_nonfinite=allow_nonfinite)
        if upsample:
            same = partial(same, upsample=True, align_corners=align_corners)
            rest = None, ignore_index, None, reduction, label_smoothing
            return tensor_types.on_plain_operands(same, input, target, weight, *rest)
        return tensor_types.on_plain_data(
            same,
            F.cross_entropy,
            input,
            target,
            weight=weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
        )
    ignore_index = _validated(op, input, target, weight, ignore_index)
    if type(label_smoothing) is not float:
        label_smoothing = float(arguments.real(label_smoothing, op, "label_smoothing"))
    if not 0.0 <= label_smoothing <= 1.0:
        raise ValueError(f"{op}: label_smoothing must be in [0, 1], and is {label_smoothing}")
    dtype = fusing.autocast_dtype(input, input.dtype)
    options = CrossEntropyOptions(
        ignore_index, label_smoothing, fusing.REDUCTIONS.index(reduction), allow_nonfinite, dtype
    )

    if upsample:
        return _upsampled(input, target, weight, options, bool(align_corners))
    if target.is_floating_point() and target.size() == input.size() and input.dim() > 0:
        require_class_weights(op, input, weight)
        loss = portable_cross_entropy(input, target, weight, options)
        if not is_dynamo_compiling() and look_for_mistakes:  # a bad target has raised by now
            look_for_mistakes(op, input, target, ignore_index, True)
        return loss
    target = fitted_labels(op, input, target, weight, ignore_index)
    if not is_dynamo_compiling() and look_for_mistakes:
        look_for_mistakes(op, input, target, ignore_index, False)
    return fused_cross_entropy((input, target, weight), options)[0]


def _upsampled(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    options: CrossEntropyOptions,
    align_corners: bool,
) -> Tensor:
    op = "cross_entropy"
    may_be_probabilities = target.is_floating_point() and input.dim() > 1 and input.size()[1] > 1
    is_probabilities = masks.is_dense(op, input, target, True, may_be_probabilities)
    require_class_weights(op, input, weight)
    if not is_dynamo_compiling() and look_for_mistakes:
        look_for_mistakes(op, input, target, options.ignore_index, is_probabilities)
    if is_probabilities:
        if not options.allow_nonfinite:  # here, where its positions are still the user's
            input = enforce(input, Rule(FINITE, 0, 0, None, op, "input"))
        logits = masks.resized(input, masks.sizes_of(input, target), align_corners)
        return portable_cross_entropy(logits, target, weight, options)
    resizes = masks.sizes_of(input, target) != tuple(input.size()[2:])
    if not resizes and target.dim() < input.dim() and not target.is_floating_point():
        return fused_cross_entropy((input, target, weight), options)[0]
    is_reduced = options.reduction != fusing.UNREDUCED
    needs_gradient = input.requires_grad and torch.is_grad_enabled()
    resizing = MaskOptions(
        op,
        options.dtype,
        wants_sums=False,
        head=SOFTMAX,
        ignore_index=options.ignore_index,
        is_dense=False,
        align_corners=align_corners,
        wants_loss=True,
        label_smoothing=options.label_smoothing,
        reduction=options.reduction,
        allow_nonfinite=options.allow_nonfinite,
        # For 16-bit logits it would be too large a part of their memory.
        has_early_gradient=bool(
            resizes and is_reduced and needs_gradient and input.dtype.itemsize > 2
        ),
    )
    return fused_segmentation((input, target, weight), resizing)[0]


def safe_nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Checks the labels, and then computes `F.nll_loss`.

    The arguments and the result are torch's, and the labels may have any integer dtype. A label
    that is neither a class nor `ignore_index` raises `GuardError`.

    >>> log_probabilities = torch.tensor([[0.5, 0.5], [0.9, 0.1]]).log()
    >>> pg.safe_nll_loss(log_probabilities, torch.tensor([0, 1]), reduction="none")
    tensor([0.6931, 2.3026])
    >>> pg.safe_nll_loss(log_probabilities, torch.tensor([-1, 1]))
    Traceback (most recent call last):
    pyguard_kernels.GuardError: nll_loss: 1 of 2 target values is not a class in 0..1
    ...
    """
    op = "nll_loss"
    reduction = fusing.reduction_name(op, reduction, size_average, reduce)
    if tensor_types.can_unwrap(input, target, weight):
        return tensor_types.on_plain_data(
            safe_nll_loss,
            F.nll_loss,
            input,
            target,
            weight=weight,
            ignore_index=ignore_index,
            reduction=reduction,
        )
    ignore_index = _validated(op, input, target, weight, ignore_index)
    target = fitted_labels(op, input, target, weight, ignore_index)
    if not is_dynamo_compiling() and look_for_mistakes:
        look_for_mistakes(op, input, target, ignore_index, False)

    def compute(labels: Tensor) -> Tensor:
        if weight is not None and may_be_loss_parallel(input, reduction):
            terms = F.nll_loss(input, labels, ignore_index=ignore_index, reduction="none")
            return weighted(terms, labels, weight, ignore_index, reduction)
        return F.nll_loss(input, labels, weight, ignore_index=ignore_index, reduction=reduction)

    return with_checked_labels(op, input, target, weight, ignore_index, reduction, compute)


def _validated(
    op: str, input: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int
) -> int:
    fusing.require_tensors(op, input=input, target=target, weight=weight)
    if not input.is_floating_point():
        refuse_dtype(input, [torch.float32], op, "input")
    checked: int = arguments.integer(ignore_index, op, "ignore_index")
    return checked
