"""Both binary cross entropies: their arguments, and their form in torch's ops."""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pyguard_kernels.diagnosis.shapes import explain_shape
from pyguard_kernels.ops import fusing, stand_ins, tensor_types
from pyguard_kernels.ops.fused import Operands, Outputs
from pyguard_kernels.ops.labels import soft_target_rule
from pyguard_kernels.ops.pointwise import PointwiseLoss, Term
from pyguard_kernels.runtime.casts import refuse_dtype
from pyguard_kernels.runtime.dispatch import enforce, enforce_with_verdict
from pyguard_kernels.runtime.failures import as_error
from pyguard_kernels.runtime.kinds import is_dtensor
from pyguard_kernels.runtime.site import locate

OPS = "binary_cross_entropy", "binary_cross_entropy_with_logits"
_TERMS = Term(OPS[0]), Term(OPS[1])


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
    """Computes `F.binary_cross_entropy` in one fused pass that also checks the inputs.

    The arguments and the result are torch's, and the target may also be bool or an integer. An
    input or a target outside [0, 1] raises `GuardError`. So does a loss that is NaN or Inf, unless
    you pass `allow_nonfinite=True`.

    >>> target = torch.tensor([False, True])
    >>> pg.safe_binary_cross_entropy(torch.tensor([0.5, 0.5]), target)
    tensor(0.6931)
    >>> pg.safe_binary_cross_entropy(torch.tensor([0.5, 2.0]), target)
    Traceback (most recent call last):
    pyguard_kernels.GuardError: binary_cross_entropy: 1 of 2 input values is not in [0, 1]
    ...
      help: these look like logits, with no sigmoid: use binary_cross_entropy_with_logits.
    """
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
    """Computes `F.binary_cross_entropy_with_logits` in one fused pass that also checks the target.

    The arguments and the result are torch's, and the target may also be bool or an integer. A
    target outside [0, 1], for which torch returns a meaningless loss, raises `GuardError`. A loss
    that is NaN or Inf raises too and names the logit behind it, unless `allow_nonfinite=True`.

    >>> logits, mask = torch.zeros(2), torch.tensor([0, 255], dtype=torch.uint8)
    >>> pg.safe_binary_cross_entropy_with_logits(logits, mask > 0)
    tensor(0.6931)
    >>> pg.safe_binary_cross_entropy_with_logits(logits, mask)
    Traceback (most recent call last):
    pyguard_kernels.GuardError: binary_cross_entropy_with_logits: 1 of 2 target values is not in ...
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
    options = BinaryOptions(
        from_logits,
        fusing.REDUCTIONS.index(reduction),
        allow_nonfinite,
        fusing.autocast_dtype(input, dtype),
    )
    return _binary(operands, options)[0]


def _broadcast(op: str, name: str, weight: Tensor | None, input: Tensor) -> Tensor | None:
    if weight is None:
        return None
    sizes = zip(reversed(weight.shape), reversed(input.shape), strict=False)
    if weight.dim() > input.dim() or any(size != 1 and size != wanted for size, wanted in sizes):
        raise as_error([explain_shape(op, name, tuple(weight.shape), tuple(input.shape), locate())])
    return weight.expand(input.shape)


class BinaryOptions(NamedTuple):
    from_logits: bool
    reduction: int
    allow_nonfinite: bool
    dtype: torch.dtype  # of the loss


class FusedBinaryCrossEntropy(PointwiseLoss):
    name, options = OPS[0], BinaryOptions
    operands = "Tensor input, Tensor target, Tensor? weight, Tensor? pos_weight"

    def term(self, options: BinaryOptions) -> Term:
        return _TERMS[int(options.from_logits)]

    def takes_logits(self, options: BinaryOptions) -> bool:
        return options.from_logits

    def torch_form(self, operands: Operands, options: BinaryOptions) -> Outputs:
        return _torch_loss(operands, options, False)[:1]

    def portable(self, operands: Operands, options: BinaryOptions) -> Outputs:
        input, target, weight, pos_weight = operands
        rules = self.rules(operands, options)
        input, input_is_clean = (
            (input, True)
            if options.from_logits
            else enforce_with_verdict(input, rules.probabilities)
        )
        slack = stand_ins.rounding_slack(target.dtype)
        target_rule = soft_target_rule(OPS[1], slack) if options.from_logits else rules.target
        target, target_is_clean = enforce_with_verdict(target, target_rule)
        # Ranks may differ in their verdicts, and must not differ in the ops that they run.
        is_clean = input_is_clean and target_is_clean and not is_dtensor(input)
        loss, is_bad = _torch_loss((input, target, weight, pos_weight), options, is_clean)
        loss = loss.to(options.dtype)
        if not options.allow_nonfinite and input.numel():
            if options.from_logits:
                enforce(input.detach(), rules.logits)
            enforce(loss.detach(), rules.loss)
        reduction = fusing.REDUCTIONS[options.reduction]
        return (loss if is_bad is None else stand_ins.poisoned(loss, is_bad, reduction),)


_binary = FusedBinaryCrossEntropy()


def _torch_loss(
    operands: Operands, options: BinaryOptions, is_clean: bool
) -> tuple[Tensor, Tensor | None]:
    """Torch's own in the kernels' precision, and where it needed stand-ins, unless `is_clean`."""
    is_double = any(t is not None and t.dtype == torch.float64 for t in operands)
    real = torch.float64 if is_double else torch.float32
    input, target = operands[0].to(real), operands[1].to(real)
    weight, pos_weight = (t if t is None else t.to(real) for t in operands[2:])
    is_bad = None
    if not is_clean:
        slack = stand_ins.rounding_slack(operands[1].dtype) if options.from_logits else 0.0
        input, target, is_bad = stand_ins.ignoring_bad_terms(
            input, target, options.from_logits, slack
        )
    reduction = fusing.REDUCTIONS[options.reduction]
    if options.from_logits:
        loss = F.binary_cross_entropy_with_logits(
            input, target, weight, reduction=reduction, pos_weight=pos_weight
        )
        return loss, is_bad
    with torch.autocast("cuda" if input.is_cuda else "cpu", enabled=False):  # CUDA's refuses it
        return F.binary_cross_entropy(input, target, weight, reduction=reduction), is_bad
