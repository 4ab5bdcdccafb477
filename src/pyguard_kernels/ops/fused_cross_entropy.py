"""The cross entropy of logits in place: its kernels, and its checks around torch's op."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyguard_kernels.diagnosis.evidence import FINITE, Rule
from pyguard_kernels.ops import fusing
from pyguard_kernels.ops.empty_means import ignored_if_weightless
from pyguard_kernels.ops.fused import FusedLoss, Operands, Outputs
from pyguard_kernels.ops.labels import (
    ClassRules,
    class_count,
    label_rule,
    soft_target_rule,
    with_checked_labels,
)
from pyguard_kernels.ops.sharded_classes import may_be_loss_parallel, weighted
from pyguard_kernels.ops.stand_ins import ignoring_bad_labels, rounding_slack
from pyguard_kernels.runtime import backend, shards
from pyguard_kernels.runtime.checked import already_checked
from pyguard_kernels.runtime.dispatch import enforce
from pyguard_kernels.runtime.verdicts import Result

_OP = "cross_entropy"


class CrossEntropyOptions(NamedTuple):
    ignore_index: int
    label_smoothing: float
    reduction: int
    allow_nonfinite: bool
    dtype: torch.dtype  # of the loss


class FusedCrossEntropy(FusedLoss[CrossEntropyOptions]):
    name, operands, options = (
        _OP,
        "Tensor input, Tensor target, Tensor? weight",
        CrossEntropyOptions,
    )
    kept, fingerprints = 1, True

    def allocate(self, operands: Operands, options: CrossEntropyOptions) -> Outputs:
        input, target, _ = operands
        shape = target.shape if options.reduction == fusing.UNREDUCED else ()
        size = backend.native.saved_header_size + 2 * target.numel()
        saved = fusing.new_empty(input, (size,), dtype=fusing.real_dtype(input.dtype))
        return fusing.new_empty(input, shape, dtype=options.dtype), saved

    def clear_unwritten(self, operands: Operands, outputs: Outputs) -> None:
        if operands[0].is_cpu and class_count(operands[0]) == 2:
            outputs[1].zero_()

    def forward(
        self, operands: Operands, outputs: Outputs, options: CrossEntropyOptions
    ) -> Result | None:
        (input, target, weight), (loss, saved) = operands, outputs
        _, smoothing, reduction, allow_nonfinite, _ = options
        return backend.native.cross_entropy_forward(
            input,
            target,
            fusing.class_weights(weight, input),
            self.known_rules(operands, options).target,
            smoothing,
            reduction,
            allow_nonfinite,
            saved,
            loss,
            fusing.lender(input),
        )

    def backward(
        self,
        upstreams: Outputs,
        operands: Operands,
        kept: Outputs,
        options: CrossEntropyOptions,
        gradient: Tensor,
    ) -> Result | None:
        input, target, weight = operands
        return backend.native.cross_entropy_backward(
            input,
            target,
            fusing.class_weights(weight, input),
            self.known_rules(operands, options).target,
            options.label_smoothing,
            options.reduction,
            kept[0],
            upstreams[0],
            gradient,
        )

    def rules(self, operands: Operands, options: CrossEntropyOptions) -> ClassRules:
        origin = "label_smoothing" if options.label_smoothing else ""
        of_logits = Rule(FINITE, 0, 0, None, _OP, "input", "logit", origin)
        of_target = label_rule(_OP, class_count(operands[0]), options.ignore_index)
        return ClassRules(of_target, Rule(FINITE, 0, 0, None, _OP, "weight"), of_logits, of_logits)

    def torch_form(self, operands: Operands, options: CrossEntropyOptions) -> Outputs:
        input, target, weight = operands
        labels, _ = ignoring_bad_labels(target, class_count(input), options.ignore_index)
        if options.reduction == fusing.MEAN:
            labels = ignored_if_weightless(labels, weight, options.ignore_index)
        return (torch_cross_entropy(input, labels, weight, options),)

    def portable(self, operands: Operands, options: CrossEntropyOptions) -> Outputs:
        input, target, weight = operands
        return (portable_cross_entropy(input, target, weight, options),)


fused_cross_entropy = FusedCrossEntropy()


def torch_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    options: CrossEntropyOptions,
    reduction: str = "",
) -> Tensor:
    """Torch's own, in the precision that the kernels work in."""
    real = fusing.real_dtype(input.dtype)
    return already_checked(
        torch.nn.functional.cross_entropy,
        input.to(real),
        target,
        weight if weight is None else weight.to(real),
        ignore_index=options.ignore_index,
        reduction=reduction or fusing.REDUCTIONS[options.reduction],
        label_smoothing=options.label_smoothing,
    )


def portable_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None, options: CrossEntropyOptions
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
