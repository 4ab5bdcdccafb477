"""The fused binary cross entropies under autograd: called directly, or as registered ops."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pyguard_kernels.diagnosis.evidence import FINITE, RANGE, Rule
from pyguard_kernels.ops import fusing, stand_ins
from pyguard_kernels.ops.labels import soft_target_rule
from pyguard_kernels.runtime import backend
from pyguard_kernels.runtime.library import define_op
from pyguard_kernels.runtime.pending import settle

Operands = tuple[Tensor, Tensor, Tensor | None, Tensor | None]  # input, target, weight, pos_weight


class Options(NamedTuple):
    from_logits: bool
    reduction: int
    allow_nonfinite: bool
    dtype: torch.dtype  # of the loss


def _rules_of(op: str) -> tuple[Rule, ...]:
    """In the order of BinaryCrossEntropy::Tensor."""
    return (
        Rule(RANGE, 0, 1, None, op, "input", "probability"),
        soft_target_rule(op, 0)
        if op == OPS[1]
        else Rule(RANGE, 0, 1, None, op, "target", "target"),
        Rule(FINITE, 0, 0, None, op, "weight"),
        Rule(FINITE, 0, 0, None, op, "pos_weight"),
        Rule(FINITE, 0, 0, None, op, "input", "logit"),
        Rule(FINITE, 0, 0, None, op, "loss"),
    )


OPS = ("binary_cross_entropy", "binary_cross_entropy_with_logits")
RULES = tuple(_rules_of(op) for op in OPS)


def torch_loss(
    operands: Operands, options: Options, is_clean: bool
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


def _allocate(input: Tensor, options: Options) -> Tensor:
    if options.reduction == fusing.UNREDUCED:
        return torch.empty_like(input, dtype=options.dtype)
    return fusing.new_empty(input, (), dtype=options.dtype)


def _forward(operands: Any, options: Options) -> Tensor:
    partials, loss = fusing.new_partials(operands[0]), _allocate(operands[0], options)
    result = backend.native.binary_cross_entropy_forward(operands, *options[:3], loss, partials)
    if result is not None:
        settle(result, RULES[options.from_logits])
    return loss


def _backward(upstream: Tensor, operands: Any, options: Options) -> Tensor:
    gradient = torch.empty_like(operands[0])
    backend.native.binary_cross_entropy_backward(operands, *options[:2], upstream, gradient)
    return gradient


def _gradient(ctx: Any, upstream: Tensor) -> Tensor:
    operands, options = ctx.saved_tensors, ctx.options
    if fusing.needs_torch_backward(upstream):
        return fusing.torch_gradient(
            lambda x: torch_loss((x, operands[1], operands[2], operands[3]), options, False)[0],
            operands[0],
            upstream,
        )
    if backend.native.is_plain(upstream):
        return _backward(upstream, operands, options)
    gradient: Tensor = _backward_op(upstream, *operands, *options)
    return gradient


class FusedBinaryCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        operands, ctx.options = arguments[:4], arguments[4]
        ctx.save_for_backward(*operands)
        return _forward(operands, ctx.options)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None, None]:
        return _gradient(ctx, upstream), None, None, None, None


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = Options(*inputs[4:])


_ARGUMENTS = (
    "Tensor input, Tensor target, Tensor? weight, Tensor? pos_weight, "
    "bool from_logits, int reduction, bool allow_nonfinite, ScalarType dtype"
)
_forward_op = define_op(
    f"binary_cross_entropy({_ARGUMENTS}) -> Tensor",
    lambda *args: _forward(args[:4], Options(*args[4:])),
    fake=lambda *args: _allocate(args[0], Options(*args[4:])),
    backward=lambda ctx, upstream: (_gradient(ctx, upstream), *[None] * 7),
    setup_context=_setup_context,
)
_backward_op = define_op(
    f"binary_cross_entropy_backward(Tensor upstream, {_ARGUMENTS}) -> Tensor",
    lambda upstream, *args: _backward(upstream, args[:4], Options(*args[4:])),
    fake=lambda upstream, input, *rest: torch.empty_like(input),
    raises=False,
)
_apply = fusing.direct_apply(FusedBinaryCrossEntropy)


def fused_binary_cross_entropy(route: int, operands: Operands, options: Options) -> Tensor:
    loss: Tensor = (
        _apply(*operands, options) if route == fusing.EAGER else _forward_op(*operands, *options)
    )
    return loss
