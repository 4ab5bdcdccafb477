"""`safe_sigmoid_focal_loss`. Its kernels are FocalTerm in csrc/core/terms.h."""

import math
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pyguard_kernels.ops import fusing, masks, tensor_types
from pyguard_kernels.ops.fused import Operands, Outputs
from pyguard_kernels.ops.pointwise import PointwiseLoss, Term
from pyguard_kernels.runtime import arguments
from pyguard_kernels.runtime.casts import refuse_dtype
from pyguard_kernels.runtime.checked import already_checked

_OP = "sigmoid_focal_loss"


def safe_sigmoid_focal_loss(
    inputs: Tensor,
    targets: Tensor,
    alpha: float = 0.25,
    gamma: float = 2,
    reduction: str = "none",
    *,
    ignore_index: int | None = None,
) -> Tensor:
    """Computes torchvision's `sigmoid_focal_loss` in one fused pass that also checks the inputs.

    `inputs` holds logits. `targets` has their shape and values in [0, 1], or it holds class ids for
    logits shaped (N, C, ...), and each class is then scored against the rest. Any other target
    raises `GuardError`, and so does a loss that is NaN or Inf.

    `alpha` is the weight of the positives, and -1 turns that weighting off. A larger `gamma` gives
    easy examples less weight. A target equal to `ignore_index` has a loss of 0, and a mean does not
    count it.

    >>> logits = torch.zeros(1, 3)
    >>> pg.safe_sigmoid_focal_loss(logits, torch.tensor([[0.0, 1.0, 0.0]]))
    tensor([[0.1300, 0.0433, 0.1300]])
    >>> pg.safe_sigmoid_focal_loss(logits, torch.tensor([1]))
    tensor([[0.1300, 0.0433, 0.1300]])
    """
    if tensor_types.can_unwrap(inputs, targets):
        same = partial(safe_sigmoid_focal_loss, ignore_index=ignore_index)
        return tensor_types.on_plain_operands(same, inputs, targets, alpha, gamma, reduction)
    reduction = fusing.reduction_name(_OP, reduction, None, None)
    fusing.require_tensors(_OP, input=inputs, target=targets)
    if not inputs.is_floating_point():
        refuse_dtype(inputs, [torch.float32], _OP, "inputs")
    alpha, gamma = arguments.real(alpha, _OP, "alpha"), arguments.real(gamma, _OP, "gamma")
    if not (0 <= alpha <= 1 or alpha == -1) or not 0 <= gamma < math.inf:
        raise ValueError(
            f"{_OP}: alpha must be in [0, 1] or -1, and gamma finite and at least 0: "
            f"they are {alpha} and {gamma}"
        )
    if ignore_index is not None:
        ignore_index = arguments.integer(ignore_index, _OP, "ignore_index")
    is_dense = targets.size() == inputs.size() or masks.is_dense(_OP, inputs, targets, False, True)
    is_soft = is_dense and targets.is_floating_point()
    dtype = torch.promote_types(inputs.dtype, targets.dtype) if is_soft else inputs.dtype
    options = FocalOptions(
        ignore_index,
        float(alpha),
        float(gamma),
        fusing.REDUCTIONS.index(reduction),
        False,
        fusing.autocast_dtype(inputs, dtype),
    )
    if not is_dense or targets.dim() == inputs.dim():
        return _focal((inputs, targets), options)[0]
    loss = _focal((inputs.squeeze(1), targets), options)[0]  # one channel, and a binary mask
    return loss.unsqueeze(1) if reduction == "none" else loss


class FocalOptions(NamedTuple):
    ignore_index: int | None
    alpha: float
    gamma: float
    reduction: int
    allow_nonfinite: bool
    dtype: torch.dtype


class FusedFocalLoss(PointwiseLoss):
    name, operands, options, kept = _OP, "Tensor input, Tensor target", FocalOptions, 1
    names = "inputs", "targets"

    def term(self, options: FocalOptions) -> Term:
        return Term(_OP, options.ignore_index, options.alpha, options.gamma)

    def torch_form(self, operands: Operands, options: FocalOptions) -> Outputs:
        input, target = operands
        real = fusing.real_dtype(torch.promote_types(input.dtype, options.dtype))
        mask = masks.read(input, target, target.size() == input.size(), options.ignore_index, real)
        x, t = input.to(real).where(mask.counted, 0), mask.targets
        miss = x.sigmoid() * (1 - t) + (-x).sigmoid() * t
        terms = already_checked(F.binary_cross_entropy_with_logits, x, t, reduction="none")
        terms = terms * miss.clamp(min=torch.finfo(real).tiny) ** options.gamma
        if options.alpha >= 0:
            terms = terms * (options.alpha * t + (1 - options.alpha) * (1 - t))
        counted = mask.counted.expand_as(terms)
        loss = masks.reduced(terms.where(counted, 0), counted, mask.is_bad, options.reduction)
        return (loss.to(options.dtype),)

    def portable(self, operands: Operands, options: FocalOptions) -> Outputs:
        input, target = operands
        rules = self.rules(operands, options)
        target = masks.checked(target, rules.target)
        (loss,) = self.torch_form((input, target), options)
        masks.require_finite(input, target, loss, rules.target, "inputs")
        return (loss,)


_focal = FusedFocalLoss()
