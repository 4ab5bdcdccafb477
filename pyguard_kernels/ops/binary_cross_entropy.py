"""Both binary cross entropies: their arguments, and their portable form."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from pyguard_kernels.diagnosis.shapes import explain_shape
from pyguard_kernels.ops import fusing, tensor_types
from pyguard_kernels.ops.binary_cross_entropy_kernels import (
    OPS,
    RULES,
    Operands,
    Options,
    fused_binary_cross_entropy,
    torch_loss,
)
from pyguard_kernels.ops.labels import soft_target_rule
from pyguard_kernels.ops.stand_ins import poisoned, rounding_slack
from pyguard_kernels.runtime.casts import refuse_dtype
from pyguard_kernels.runtime.dispatch import enforce, verify
from pyguard_kernels.runtime.failures import as_error
from pyguard_kernels.runtime.kinds import is_dtensor
from pyguard_kernels.runtime.site import locate


def safe_binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    *,
    allow_nonfinite: bool = False,
) -> Tensor:
    """`F.binary_cross_entropy`, checked and fused. The target may be bool or an integer."""
    reduction = fusing.reduction_name(OPS[0], reduction, size_average, reduce)
    if tensor_types.can_unwrap(input, target, weight):
        return tensor_types.on_plain_data(
            partial(safe_binary_cross_entropy, allow_nonfinite=allow_nonfinite),
            F.binary_cross_entropy,
            input,
            target,
            weight=weight,
            reduction=reduction,
        )
    return _loss((input, target, weight, None), False, reduction, allow_nonfinite)


def safe_binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
    *,
    allow_nonfinite: bool = False,
) -> Tensor:
    """`F.binary_cross_entropy_with_logits`, fused, with the target checked to lie in [0, 1].

    A NaN or Inf loss raises and names the logit behind it, unless `allow_nonfinite`.
    """
    reduction = fusing.reduction_name(OPS[1], reduction, size_average, reduce)
    if tensor_types.can_unwrap(input, target, weight, pos_weight):
        return tensor_types.on_plain_data(
            partial(safe_binary_cross_entropy_with_logits, allow_nonfinite=allow_nonfinite),
            F.binary_cross_entropy_with_logits,
            input,
            target,
            weight=weight,
            reduction=reduction,
            pos_weight=pos_weight,
        )
    return _loss((input, target, weight, pos_weight), True, reduction, allow_nonfinite)


def _loss(operands: Operands, from_logits: bool, reduction: str, allow_nonfinite: bool) -> Tensor:
    op = OPS[int(from_logits)]
    input, target, weight, pos_weight = operands
    fusing.require_tensors(op, input=input, target=target, weight=weight, pos_weight=pos_weight)
    if not input.is_floating_point():
        refuse_dtype(input, [torch.float32], op, "input")
    if target.size() != input.size():
        raise as_error(
            [explain_shape(op, "target", tuple(target.shape), tuple(input.shape), locate())]
        )
    operands = (
        input,
        target,
        _broadcast(op, "weight", weight, input),
        _broadcast(op, "pos_weight", pos_weight, input),
    )
    dtype = target.dtype if from_logits and target.is_floating_point() else input.dtype
    options = Options(
        from_logits,
        fusing.REDUCTIONS.index(reduction),
        allow_nonfinite,
        fusing.autocast_dtype(input, dtype),
    )
    route = fusing.route(*operands)
    if route != fusing.PORTABLE:
        try:
            return fused_binary_cross_entropy(route, operands, options)
        except (RuntimeError, ValueError) as error:
            if not fusing.is_unservable(error):
                raise
    return _portable(operands, options)


def _broadcast(op: str, name: str, weight: Tensor | None, input: Tensor) -> Tensor | None:
    if weight is None:
        return None
    sizes = zip(reversed(weight.shape), reversed(input.shape), strict=False)
    if weight.dim() > input.dim() or any(size != 1 and size != wanted for size, wanted in sizes):
        raise as_error([explain_shape(op, name, tuple(weight.shape), tuple(input.shape), locate())])
    return weight.expand(input.shape)


def _portable(operands: Operands, options: Options) -> Tensor:
    input, target, weight, pos_weight = operands
    rules = RULES[int(options.from_logits)]
    input, input_is_clean = (input, True) if options.from_logits else verify(input, rules[0])
    slack = rounding_slack(target.dtype)
    target_rule = soft_target_rule(OPS[1], slack) if options.from_logits else rules[1]
    target, target_is_clean = verify(target, target_rule)
    # Ranks may differ in their verdicts, and must not differ in the ops that they run.
    is_clean = input_is_clean and target_is_clean and not is_dtensor(input)
    loss, is_bad = torch_loss((input, target, weight, pos_weight), options, is_clean)
    loss = loss.to(options.dtype)
    if not options.allow_nonfinite and input.numel():
        if options.from_logits:
            enforce(input.detach(), rules[4])
        enforce(loss.detach(), rules[5])
    return loss if is_bad is None else poisoned(loss, is_bad, fusing.REDUCTIONS[options.reduction])
