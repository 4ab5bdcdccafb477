"""The Python side of the losses in csrc/core/terms.h, which have one term for each element."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from pyguard_kernels.diagnosis.evidence import FINITE, RANGE, Rule
from pyguard_kernels.ops import fusing
from pyguard_kernels.ops.fused import FusedLoss, Operands, Outputs
from pyguard_kernels.ops.labels import label_rule, soft_target_rule
from pyguard_kernels.runtime import backend
from pyguard_kernels.runtime.verdicts import Result


class Term(NamedTuple):
    name: str  # its kName, which is also the op's name in messages
    ignore_index: int | None = None
    first: float = 0.0  # its parameters
    second: float = 0.0


class PointwiseRules(NamedTuple):
    """In the order of Pointwise::Tensor."""

    probabilities: Rule
    target: Rule
    weight: Rule
    pos_weight: Rule
    logits: Rule
    loss: Rule


class PointwiseLoss(FusedLoss[Any]):
    """Its operands are an input and a target, then perhaps a weight and a `pos_weight`, all of one
    shape. A target of another shape holds class ids. Its options have `reduction`,
    `allow_nonfinite` and `dtype`. A term that ignores keeps one output, its count.
    """

    names: ClassVar[tuple[str, str]] = "input", "target"

    def term(self, options: Any) -> Term:
        raise NotImplementedError

    def takes_logits(self, options: Any) -> bool:
        return True

    def allocate(self, operands: Operands, options: Any) -> Outputs:
        input, dtype = operands[0], options.dtype
        is_reduced = options.reduction != fusing.UNREDUCED
        loss = (
            fusing.new_empty(input, (), dtype=dtype)
            if is_reduced
            else torch.empty_like(input, dtype=dtype)
        )
        return (loss, fusing.new_empty(input, (), dtype=torch.float64)) if self.kept else (loss,)

    def forward(self, operands: Operands, outputs: Outputs, options: Any) -> Result | None:
        broadcast, ids = _as_the_kernels_read(operands)
        return backend.native.pointwise_forward(
            broadcast,
            self.term(options),
            ids,
            options.reduction,
            options.allow_nonfinite,
            outputs[1] if self.kept else None,
            outputs[0],
            fusing.lender(operands[0]),
        )

    def backward(
        self,
        upstreams: Outputs,
        operands: Operands,
        kept: Outputs,
        options: Any,
        gradient: Tensor,
    ) -> None:
        broadcast, ids = _as_the_kernels_read(operands)
        backend.native.pointwise_backward(
            broadcast,
            self.term(options),
            ids,
            options.reduction,
            kept[0] if kept else None,
            upstreams[0],
            gradient,
        )

    def rules(self, operands: Operands, options: Any) -> PointwiseRules:
        (op, ignore_index, *_), (input, target) = self.term(options), self.names
        of_target = Rule(RANGE, 0, 1, None, op, target, "target")
        if operands[1].size() != operands[0].size():
            of_target = label_rule(op, operands[0].size()[1], ignore_index, target)
        elif self.takes_logits(options):
            of_target = soft_target_rule(op, 0, ignore_index, target)
        return PointwiseRules(
            Rule(RANGE, 0, 1, None, op, input, "probability"),
            of_target,
            Rule(FINITE, 0, 0, None, op, "weight"),
            Rule(FINITE, 0, 0, None, op, "pos_weight"),
            Rule(FINITE, 0, 0, None, op, input, "logit"),
            Rule(FINITE, 0, 0, None, op, "loss"),
        )


def _as_the_kernels_read(operands: Operands) -> tuple[Operands, Tensor | None]:
    """Four operands of one shape, and the class ids if there are any."""
    input, target = operands[:2]
    if target.shape == input.shape:
        return (*operands, None, None)[:4], None
    ids = target if target.dim() == input.dim() else target.unsqueeze(1)
    return (input, ids.expand_as(input), None, fusing.class_numbers(input).expand_as(input)), target
