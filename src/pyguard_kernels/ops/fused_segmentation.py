"""The kernels of csrc/core/segmentation.h that have a gradient: a mask's cross entropy and its
overlap sums, of logits in place or resized."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pyguard_kernels.diagnosis.evidence import FINITE, Rule
from pyguard_kernels.ops import fusing, masks
from pyguard_kernels.ops.empty_means import ignored_if_weightless, warn_if_empty
from pyguard_kernels.ops.fused import FusedLoss, Operands, Outputs
from pyguard_kernels.ops.labels import ClassRules, label_rule, soft_target_rule
from pyguard_kernels.runtime import backend, shards
from pyguard_kernels.runtime.checked import already_checked
from pyguard_kernels.runtime.verdicts import Result

SOFTMAX, SIGMOID, ARGMAX, IDS = range(4)  # in the order of Head


class Scoring(NamedTuple):
    """What the native call is told."""

    head: int
    classes: int
    ignore_index: int | None
    is_dense: bool = False
    align_corners: bool = False
    wants_loss: bool = False
    squares_target: bool = False
    label_smoothing: float = 0.0
    reduction: int = fusing.SUMMED
    allow_nonfinite: bool = False


class MaskOptions(NamedTuple):
    op: str  # as the user wrote it
    dtype: torch.dtype  # of the loss
    wants_sums: bool
    head: int
    ignore_index: int | None
    is_dense: bool
    align_corners: bool
    wants_loss: bool  # without it the loss is 0, or NaN while a failure is pending
    squares_target: bool = False
    label_smoothing: float = 0.0
    reduction: int = fusing.SUMMED
    allow_nonfinite: bool = False
    has_early_gradient: bool = False  # see Segmentation::early_gradient

    def scoring(self, input: Tensor) -> Scoring:
        return Scoring(self.head, input.shape[1], *self[4:-1])  # type: ignore[arg-type]


class FusedSegmentation(FusedLoss[MaskOptions]):
    """Its results are the loss, and the sums as (4, N, C) in the order of Sum."""

    name, operands, options = (
        "segmentation",
        "Tensor input, Tensor target, Tensor? weight",
        MaskOptions,
    )
    results, kept, fingerprints = 2, 2, True

    def allocate(self, operands: Operands, options: MaskOptions) -> Outputs:
        input, target, _ = operands
        is_reduced, real = options.reduction != fusing.UNREDUCED, fusing.real_dtype(input.dtype)
        shape = () if is_reduced else (input.shape[0], *masks.sizes_of(input, target))
        return (
            fusing.new_empty(input, shape, dtype=options.dtype),
            fusing.new_empty(input, (4 * options.wants_sums, *input.shape[:2]), dtype=real),
            fusing.new_empty(input, (backend.native.saved_header_size,), dtype=real),
            fusing.new_empty(
                input, input.shape if options.has_early_gradient else (0,), dtype=real
            ),
        )

    def forward(self, operands: Operands, outputs: Outputs, options: MaskOptions) -> Result | None:
        (input, target, weight), (loss, sums, saved, early_gradient) = operands, outputs
        return backend.native.segmentation_forward(
            input,
            target,
            fusing.class_weights(weight, input),
            options.scoring(input),
            saved,
            loss,
            sums if options.wants_sums else None,
            None,
            early_gradient if options.has_early_gradient else None,
            fusing.lender(input),
        )

    def allocate_gradient(self, operands: Operands, options: MaskOptions) -> Tensor:
        input, target, _ = operands
        if masks.sizes_of(input, target) == input.shape[2:]:
            return torch.empty_like(input)
        # Many positions add to each element. Autograd rounds the sum to the input's dtype.
        return fusing.new_empty(input, input.shape, dtype=fusing.real_dtype(input.dtype))

    def backward(
        self,
        upstreams: Outputs,
        operands: Operands,
        kept: Outputs,
        options: MaskOptions,
        gradient: Tensor,
    ) -> Result | None:
        (input, target, weight), (of_loss, of_sums) = operands, upstreams
        if options.has_early_gradient:
            denominator = kept[0][0]
            backend.native.prepare_output(gradient)
            torch.mul(kept[1], (of_loss / denominator).where(denominator != 0, 0), out=gradient)
            return None
        return backend.native.segmentation_backward(
            input,
            target,
            fusing.class_weights(weight, input),
            options.scoring(input),
            kept[0],
            of_loss if options.wants_loss else torch.zeros_like(of_loss),
            of_sums.contiguous() if options.wants_sums else None,
            gradient,
            fusing.lender(input),
        )

    def rereading(self, options: MaskOptions) -> MaskOptions:
        return options._replace(has_early_gradient=False)

    def rules(self, operands: Operands, options: MaskOptions) -> ClassRules:
        op = options.op
        return ClassRules(
            soft_target_rule(op, 0, options.ignore_index)
            if options.is_dense
            else label_rule(op, operands[0].size()[1], options.ignore_index),
            Rule(FINITE, 0, 0, None, op, "weight"),
            Rule(FINITE, 0, 0, None, op, "input"),
            Rule(FINITE, 0, 0, None, op, "loss"),
        )

    def torch_form(self, operands: Operands, options: MaskOptions) -> Outputs:
        input, target, weight = operands
        real = fusing.real_dtype(input.dtype)
        x = masks.resized(input.to(real), masks.sizes_of(input, target), options.align_corners)
        y, counted, is_bad = masks.read(x, target, options.is_dense, options.ignore_index, real)
        x = x.where(counted, 0)
        weight = (
            x.new_ones(()) if weight is None else weight.to(real).view(-1, *[1] * (x.dim() - 2))
        )
        weight = shards.replicated_beside(weight, x)
        if options.head == SIGMOID:
            p, weights = x.sigmoid(), counted.expand_as(x)
            terms = already_checked(F.binary_cross_entropy_with_logits, x, y, reduction="none")
        else:
            p, weights, smoothing = x.softmax(1), weight * y, options.label_smoothing
            shares = (1 - smoothing) * y + smoothing / x.size()[1]
            terms = -shares * x.log_softmax(1).where(shares != 0, 0)
        terms = (weight * terms if options.wants_loss else 0 * p.detach()).where(counted, 0)
        loss = masks.reduced(terms.sum(1), weights, is_bad.any(1), options.reduction)
        if not options.wants_sums:
            return loss.to(options.dtype), x.new_empty((0, *x.size()[:2]))
        p = p.where(counted, 0)
        parts = p * y, p, p * p, y * y if options.squares_target else y
        sums = [part.unsqueeze(-1).flatten(2).sum(2) for part in parts]
        return loss.to(options.dtype), torch.stack(sums)

    def portable(self, operands: Operands, options: MaskOptions) -> Outputs:
        input, target, weight = operands
        rules = self.rules(operands, options)
        target = masks.checked(target, rules.target)
        loss, sums = self.torch_form((input, target, weight), options)
        if options.reduction == fusing.MEAN and options.head == SOFTMAX and input.numel():
            ignore_index = -100 if options.ignore_index is None else options.ignore_index
            counted, is_bad = masks.judged(target, rules.target)
            labels = target.long().where(counted, ignore_index)
            weighted = already_checked(ignored_if_weightless, labels, weight, ignore_index)
            warn_if_empty(options.op, labels, weighted, ignore_index, is_bad)
            target = target.where(weighted == labels, ignore_index)
        if not options.allow_nonfinite:
            masks.require_finite(input, target, loss, rules.target)
        return loss, sums


fused_segmentation = FusedSegmentation()
