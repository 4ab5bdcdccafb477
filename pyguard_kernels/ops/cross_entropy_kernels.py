"""The fused cross entropy under autograd: called directly when eager, else as registered ops."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyguard_kernels.diagnosis.evidence import FINITE, Rule
from pyguard_kernels.ops import edits, fusing
from pyguard_kernels.ops.empty_means import ignored_if_weightless
from pyguard_kernels.ops.labels import class_count, label_rule
from pyguard_kernels.ops.stand_ins import ignoring_bad_labels
from pyguard_kernels.runtime import backend, kinds, torch_private
from pyguard_kernels.runtime.accounts import Account
from pyguard_kernels.runtime.checked import already_checked
from pyguard_kernels.runtime.library import define_op
from pyguard_kernels.runtime.pending import settle


class Options(NamedTuple):
    ignore_index: int
    label_smoothing: float
    reduction: int
    allow_nonfinite: bool
    dtype: torch.dtype  # of the loss


@functools.lru_cache(maxsize=256)
def _rules(classes: int, ignore_index: int, is_smoothed: bool) -> tuple[Rule, ...]:
    """In the order of CrossEntropy::Tensor."""
    op, origin = "cross_entropy", "label_smoothing" if is_smoothed else ""
    of_logits = Rule(FINITE, 0, 0, None, op, "input", "logit", origin)
    of_weight = Rule(FINITE, 0, 0, None, op, "weight")
    return label_rule(op, classes, ignore_index), of_weight, of_logits, of_logits


def torch_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None, options: Options, reduction: str = ""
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


def _allocate(input: Tensor, target: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    shape = target.shape if options.reduction == fusing.UNREDUCED else ()
    size = backend.native.saved_header_size + 2 * target.numel()
    saved = fusing.new_empty(input, (size,), dtype=fusing.real_dtype(input.dtype))
    return fusing.new_empty(input, shape, dtype=options.dtype), saved


def _forward(
    input: Tensor, target: Tensor, weight: Tensor | None, options: Options
) -> tuple[Tensor, Tensor]:
    ignore_index, smoothing, reduction, allow_nonfinite, _ = options
    partials = fusing.new_partials(input)
    loss, saved = _allocate(input, target, options)
    rules = _rules(class_count(input), ignore_index, bool(smoothing))
    bounds, *_ = rules
    result = backend.native.cross_entropy_forward(
        input, target, weight, bounds, smoothing, reduction, allow_nonfinite, saved, loss, partials
    )
    if result is not None:
        settle(result, rules)
    return loss, saved


def _backward(
    upstream: Tensor,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    saved: Tensor,
    options: Options,
    owner: Account | None = None,
) -> Tensor:
    ignore_index, smoothing, reduction, _, _ = options
    gradient = torch.empty_like(input)
    bounds, *_ = _rules(class_count(input), ignore_index, bool(smoothing))
    result = backend.native.cross_entropy_backward(
        input, target, weight, bounds, smoothing, reduction, saved, upstream, gradient
    )
    if result is not None:
        edits.settle_fingerprint(result, owner or edits.owner_of(input, saved))
    return gradient


def _gradient(ctx: Any, upstream: Tensor) -> Tensor:
    input, target, weight, saved = ctx.saved_tensors
    options = ctx.options
    if fusing.needs_torch_backward(upstream):
        if not kinds.is_tracing() and not kinds.is_wrapper(input):  # only for the fingerprint
            with torch_private.no_transforms():
                ones = fusing.new_empty(input, upstream.shape, dtype=options.dtype).fill_(1)
                _backward(ones, input, target, weight, saved, options, ctx.owner)
        labels, _ = ignoring_bad_labels(target, class_count(input), options.ignore_index)
        if fusing.REDUCTIONS[options.reduction] == "mean":
            labels = ignored_if_weightless(labels, weight, options.ignore_index)
        return fusing.torch_gradient(
            lambda x: torch_cross_entropy(x, labels, weight, options), input, upstream
        )
    if backend.native.is_plain(upstream):
        return _backward(upstream, input, target, weight, saved, options, ctx.owner)
    if ctx.owner:
        edits.note_originals(input, saved, owner=ctx.owner)
    gradient: Tensor = _backward_op(upstream, input, target, weight, saved, *options)
    return gradient


class FusedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, target: Tensor, weight: Tensor | None, options: Options
    ) -> Tensor:
        loss, saved = _forward(input, target, weight, options)
        ctx.save_for_backward(input, target, weight, saved)
        ctx.options, ctx.owner = options, edits.owner_if_unhooked(input, saved)
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        return _gradient(ctx, upstream), None, None, None


def _registered_forward(
    input: Tensor, target: Tensor, weight: Tensor | None, *options: Any
) -> tuple[Tensor, Tensor]:
    loss, saved = _forward(input, target, weight, Options(*options))
    edits.note_originals(input, saved)
    return loss, saved


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], output[1])
    ctx.options, ctx.owner = Options(*inputs[3:]), None
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


_TENSORS = "Tensor input, Tensor target, Tensor? weight"
_OPTIONS = (
    "SymInt ignore_index, float label_smoothing, int reduction, bool allow_nonfinite, "
    "ScalarType dtype"
)
_forward_op = define_op(
    f"cross_entropy({_TENSORS}, {_OPTIONS}) -> (Tensor, Tensor)",
    _registered_forward,
    fake=lambda input, target, weight, *options: _allocate(input, target, Options(*options)),
    backward=lambda ctx, upstream, _: (
        None if upstream is None else _gradient(ctx, upstream),
        *[None] * 7,
    ),
    setup_context=_setup_context,
)
_backward_op = define_op(
    f"cross_entropy_backward(Tensor upstream, {_TENSORS}, Tensor saved, {_OPTIONS}) -> Tensor",
    lambda *args: _backward(*args[:5], Options(*args[5:])),  # type: ignore[call-arg]
    fake=lambda upstream, input, *rest: torch.empty_like(input),
    raises=False,
)
_apply = fusing.direct_apply(FusedCrossEntropy)


def fused_cross_entropy(
    route: int, input: Tensor, target: Tensor, weight: Tensor | None, options: Options
) -> Tensor:
    if weight is not None:
        weight = weight.to(fusing.real_dtype(input.dtype)).contiguous()
    loss: Tensor = (
        _apply(input, target, weight, options)
        if route == fusing.EAGER
        else _forward_op(input, target, weight, *options)[0]
    )
    return loss
