"""Cross entropy as checks around torch's op, for the calls that the fused kernels do not take."""

import torch
from torch import Tensor

from pyguard_kernels.diagnosis.evidence import FINITE, Rule
from pyguard_kernels.ops import fusing
from pyguard_kernels.ops.cross_entropy_kernels import Options, torch_cross_entropy
from pyguard_kernels.ops.labels import soft_target_rule, with_checked_labels
from pyguard_kernels.ops.sharded_classes import may_be_loss_parallel, weighted
from pyguard_kernels.ops.stand_ins import rounding_slack
from pyguard_kernels.runtime import shards
from pyguard_kernels.runtime.dispatch import enforce

_OP = "cross_entropy"


def portable_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None, options: Options
) -> Tensor:
    reduction = fusing.REDUCTIONS[options.reduction]
    if target.is_floating_point():
        if options.ignore_index >= 0:
            raise ValueError(f"{_OP}: ignore_index cannot be used with probabilities as the target")
        target = enforce(target, soft_target_rule(_OP, rounding_slack(target.dtype)))
        loss = torch.nn.functional.cross_entropy(
            input, target, weight, reduction=reduction, label_smoothing=options.label_smoothing
        )
        if not options.allow_nonfinite and input.numel():
            _require_finite(input, loss, None)
        return loss

    is_sharded = may_be_loss_parallel(input, reduction)

    def compute(labels: Tensor) -> Tensor:
        if weight is not None and is_sharded and not options.label_smoothing:
            terms = torch_cross_entropy(input, labels, None, options, "none")
            return weighted(terms, labels, weight, options.ignore_index, reduction).to(
                options.dtype
            )
        return torch_cross_entropy(input, labels, weight, options).to(options.dtype)

    def inspect(loss: Tensor, labels: Tensor) -> None:
        if not options.allow_nonfinite and input.numel():
            _require_finite(input, loss, labels != options.ignore_index)

    return with_checked_labels(
        _OP, input, target, weight, options.ignore_index, reduction, compute, inspect
    )


def _require_finite(input: Tensor, loss: Tensor, counted: Tensor | None) -> None:
    """Names a NaN or +Inf logit if there is one, and otherwise the loss itself."""
    input, loss = input.detach(), loss.detach()
    if counted is not None:
        is_ignored = shards.replicated_beside(~counted, input)
        input = input.masked_fill(is_ignored.unsqueeze(min(input.dim() - 1, 1)), 0)
        if loss.dim() == 0:  # a mean over nothing is NaN by right
            loss = shards.local(loss).masked_fill(~shards.local(counted).any(), 0)
    enforce(input.clamp(min=0), Rule(FINITE, 0, 0, None, _OP, "input"))
    enforce(loss, Rule(FINITE, 0, 0, None, _OP, "loss"))
