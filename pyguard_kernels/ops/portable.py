"""Cross entropy as checks around torch's op, for the calls that the fused kernels do not take."""

import torch
from torch import Tensor

from pyguard_kernels.diagnosis.evidence import FINITE, RANGE
from pyguard_kernels.ops import fusing
from pyguard_kernels.ops.cross_entropy_kernels import Options, torch_cross_entropy
from pyguard_kernels.ops.labels import with_checked_labels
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
        target = enforce(target, (RANGE, 0, 1, None, _OP, "target", "target", ""))
        loss = torch.nn.functional.cross_entropy(
            input, target, weight, reduction=reduction, label_smoothing=options.label_smoothing
        )
        if not options.allow_nonfinite and input.numel():
            _require_finite(input, loss, None)
        return loss

    def compute(labels: Tensor) -> Tensor:
        loss = torch_cross_entropy(input, labels, weight, options).to(options.dtype)
        if not options.allow_nonfinite and input.numel():
            _require_finite(input, loss, labels != options.ignore_index)
        return loss

    return with_checked_labels(_OP, input, target, options.ignore_index, reduction, compute)


def _require_finite(input: Tensor, loss: Tensor, counted: Tensor | None) -> None:
    """Names a NaN or +Inf logit if there is one, and otherwise the loss itself."""
    input, loss = input.detach(), loss.detach()
    if counted is not None:
        is_ignored = shards.replicated_beside(~counted, input)
        input = input.masked_fill(is_ignored.unsqueeze(min(input.dim() - 1, 1)), 0)
        if loss.dim() == 0:  # a mean over nothing is NaN by right
            loss = shards.local(loss).masked_fill(~shards.local(counted).any(), 0)
    enforce(input.clamp(min=0), (FINITE, 0, 0, None, _OP, "input", "value", ""))
    enforce(loss, (FINITE, 0, 0, None, _OP, "loss", "value", ""))
