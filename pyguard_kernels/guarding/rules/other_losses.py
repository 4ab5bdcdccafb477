"""The binary, margin and CTC losses."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyguard_kernels.diagnosis import structure
from pyguard_kernels.diagnosis.evidence import RANGE, WHOLE, RuleFields
from pyguard_kernels.guarding import suspicions
from pyguard_kernels.guarding.call import Call
from pyguard_kernels.guarding.rules.class_losses import MEAN
from pyguard_kernels.ops.fusing import REDUCTIONS, UNREDUCED
from pyguard_kernels.ops.stand_ins import clamped, ignoring_bad_terms, poisoned
from pyguard_kernels.runtime.casts import refuse_dtype

Lengths = Sequence[int] | Tensor


def _poisoned(result: Any, is_bad: Tensor, reduction: str, options: dict[str, Any]) -> Any:
    """An `out=` form must return its own tensor."""
    loss = poisoned(result, is_bad.to(result.device), reduction)
    return result.copy_(loss) if options else loss


def binary_cross_entropy(
    call: Call,
    p: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = MEAN,
    **options: Any,
) -> Any:
    if p.dtype != target.dtype or not p.is_floating_point():
        call.if_refused(lambda: _diagnose_binary(call.op, p, target))
        return call.run(p, target, weight, reduction, **options)
    is_p_valid = call.accepts(p, (RANGE, 0, 1, None, call.op, "input", "probability", ""))
    is_target_valid = call.accepts(target, (RANGE, 0, 1, None, call.op, "target", "target", ""))
    if is_p_valid and is_target_valid:
        return call.run(p, target, weight, reduction, **options)
    p, target, is_bad = ignoring_bad_terms(p, target.reshape(p.shape))
    loss = call.run(p, target, weight, reduction, **options)
    return _poisoned(loss, is_bad, REDUCTIONS[reduction], options)


def binary_cross_entropy_backward(
    call: Call, gradient: Tensor, p: Tensor, target: Tensor, *rest: Any
) -> Any:
    p, target, _ = ignoring_bad_terms(p, target.reshape(p.shape))
    return call.run(gradient, p, target, *rest)


def binary_cross_entropy_with_logits(
    call: Call,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    pos_weight: Tensor | None = None,
    reduction: int = MEAN,
    **options: Any,
) -> Any:
    if not (logits.is_floating_point() and target.is_floating_point()):
        call.if_refused(lambda: _diagnose_binary(call.op, logits, target))
    loss = call.run(logits, target, weight, pos_weight, reduction, **options)
    if reduction != UNREDUCED:  # else the caller may mask void pixels afterwards
        suspicions.targets_out_of_range(call.op, target, weight)
    return loss


def _diagnose_binary(op: str, scores: Tensor, target: Tensor) -> None:
    if not scores.is_floating_point():
        refuse_dtype(scores, [torch.float32], op, "input")
    refuse_dtype(target, [scores.dtype], op, "target")


def _margin_labels(call: Call, scores: Tensor, target: Tensor, low: int) -> Tensor:
    if scores.dim() > 2 or not scores.numel():
        return target
    classes = scores.shape[-1] if scores.dim() else 1
    origin = f"input has {classes} columns" + ("; -1 ends a row" if low else "")
    return call.ids(target, low, classes - 1, "target", "label", origin)


def multi_margin(call: Call, scores: Tensor, target: Tensor, *rest: Any, **options: Any) -> Any:
    labels = _margin_labels(call, scores, target, 0)
    loss = call.run(scores, labels, *rest, **options)
    return loss if labels is target else _poisoned(loss, labels != target, "sum", options)


def multi_margin_backward(
    call: Call, gradient: Tensor, scores: Tensor, target: Tensor, *rest: Any
) -> Any:
    return call.run(gradient, scores, _margin_labels(call, scores, target, 0), *rest)


def multilabel_margin(
    call: Call, scores: Tensor, target: Tensor, *rest: Any, **options: Any
) -> Any:
    labels = _margin_labels(call, scores, target, -1)
    loss = call.run(scores, labels, *rest, **options)
    if labels is target or isinstance(loss, tuple):  # the bare kernel, which has waited
        return loss
    return _poisoned(loss, labels != target, "sum", options)


def ctc(
    call: Call,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    *rest: Any,
    **options: Any,
) -> Any:
    labels, is_bad = targets, None
    classes = log_probs.shape[-1] if log_probs.dim() in (2, 3) else 0
    used = _used_labels(targets, target_lengths, blank) if 0 <= blank < classes else None
    if used is not None:
        fields: RuleFields = WHOLE, 0, classes - 1, None, call.op, "targets", "label", ""
        if not call.accepts_worded(used, fields, structure.ctc_explainer(blank)):
            labels, is_bad = clamped(targets, 0, classes - 1), (used < 0) | (used >= classes)
    loss = call.run(log_probs, labels, input_lengths, target_lengths, blank, *rest, **options)
    if is_bad is None or isinstance(loss, tuple):
        return loss
    return _poisoned(loss, is_bad, "sum", options)


def _used_labels(targets: Tensor, lengths: Lengths, blank: int) -> Tensor | None:
    """`targets` with blanks for its padding, which may hold anything. None if the shapes clash."""
    targets = targets.long()
    if targets.dim() == 1:
        return targets
    ends = torch.as_tensor(lengths, device=targets.device).reshape(-1, 1)
    if targets.dim() != 2 or len(ends) != len(targets):
        return None
    return targets.where(torch.arange(targets.shape[1], device=targets.device) < ends, blank)
