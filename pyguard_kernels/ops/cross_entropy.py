"""`safe_cross_entropy` and `safe_nll_loss`."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from pyguard_kernels.ops import fusing, tensor_types
from pyguard_kernels.ops.cross_entropy_kernels import Options, fused_cross_entropy
from pyguard_kernels.ops.labels import fitted_labels, require_class_weights, with_checked_labels
from pyguard_kernels.ops.portable import portable_cross_entropy
from pyguard_kernels.ops.sharded_classes import may_be_loss_parallel, weighted
from pyguard_kernels.runtime import arguments
from pyguard_kernels.runtime.casts import refuse_dtype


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
) -> Tensor:
    """`F.cross_entropy`, checked and fused. Class labels may have any integer dtype.

    A NaN or Inf loss raises and names the logit behind it, unless `allow_nonfinite`.
    """
    op = "cross_entropy"
    reduction = fusing.reduction_name(op, reduction, size_average, reduce)
    if tensor_types.can_unwrap(input, target, weight):
        return tensor_types.on_plain_data(
            partial(safe_cross_entropy, allow_nonfinite=allow_nonfinite),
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
    options = Options(
        ignore_index, label_smoothing, fusing.REDUCTIONS.index(reduction), allow_nonfinite, dtype
    )

    if target.is_floating_point() and target.size() == input.size() and input.dim() > 0:
        require_class_weights(op, input, weight)
    else:
        target = fitted_labels(op, input, target, weight, ignore_index)
        route = fusing.route(input, target, weight)
        if route != fusing.PORTABLE:
            try:
                return fused_cross_entropy(route, input, target, weight, options)
            except (RuntimeError, ValueError) as error:
                if not fusing.is_unservable(error):
                    raise
    return portable_cross_entropy(input, target, weight, options)


def safe_nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`F.nll_loss` with its labels checked. They may have any integer dtype."""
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
