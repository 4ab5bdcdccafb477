"""The binary, margin and CTC losses."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pyguard_kernels.diagnosis import structure
from pyguard_kernels.diagnosis.evidence import WHOLE, Rule
from pyguard_kernels.guarding import suspicions
from pyguard_kernels.guarding.call import Call
from pyguard_kernels.guarding.rules.class_losses import MEAN
from pyguard_kernels.guarding.rules.forms import Ids, Limits, StandIns, reads
from pyguard_kernels.ops.fusing import UNREDUCED
from pyguard_kernels.ops.stand_ins import clamped, ignoring_bad_terms
from pyguard_kernels.runtime.casts import refuse_dtype

Lengths = Sequence[int] | Tensor


def _probabilities(place: int, call: Call, *args: Any, **options: Any) -> StandIns:
    p, target = args[place : place + 2]
    if p.dtype != target.dtype or not p.is_floating_point() or p.numel() != target.numel():
        call.diagnose = lambda: _diagnose_binary(call.op, p, target)
        return None
    is_p_valid = call.is_within(p, 1, "input", "probability")
    if call.is_within(target, 1, "target", "target") and is_p_valid:
        return None
    valid_p, valid_target, _ = ignoring_bad_terms(p, target.reshape(p.shape))
    return {place: valid_p, place + 1: valid_target.reshape(target.shape)}


# Where the dtypes differ, autocast calls the op again with equal ones.
binary_cross_entropy = reads(0, 1, when=lambda p, target, *_, **__: p.dtype == target.dtype)(
    partial(_probabilities, 0)
)
binary_cross_entropy_backward = reads(1, 2)(partial(_probabilities, 1))


def _is_reduced(*args: Any, **options: Any) -> bool:
    """If it is not, the caller may mask void pixels afterwards."""
    return (*args[4:], MEAN)[0] != UNREDUCED


@reads(1, 2, when=_is_reduced, elementwise=True)
def binary_cross_entropy_with_logits(call: Call, *args: Any, **options: Any) -> StandIns:
    logits, target, weight = args[0], args[1], args[2] if len(args) > 2 else None
    if not (logits.is_floating_point() and target.is_floating_point()):
        call.diagnose = lambda: _diagnose_binary(call.op, logits, target)
    elif _is_reduced(*args) and (weight is None or _broadcasts(weight, target)):
        suspicions.targets_out_of_range(call.op, target, weight)
    return None


def _broadcasts(weight: Tensor, target: Tensor) -> bool:
    sizes = zip(reversed(weight.shape), reversed(target.shape), strict=False)
    return weight.device == target.device and all(own in (1, size) for own, size in sizes)


def _diagnose_binary(op: str, scores: Tensor, target: Tensor) -> None:
    if not scores.is_floating_point():
        refuse_dtype(scores, [torch.float32], op, "input")
    if target.dtype != scores.dtype:
        refuse_dtype(target, [scores.dtype], op, "target")


def _columns(low: int, place: int, *args: Any) -> Limits:
    scores = args[place]
    if scores.dim() > 2 or not scores.numel():
        return None
    classes = scores.shape[-1] if scores.dim() else 1
    return low, classes - 1, f"input has {classes} columns" + ("; -1 ends a row" if low else "")


multi_margin = Ids(1, "target", "label", partial(_columns, 0, 0))
multi_margin_backward = Ids(2, "target", "label", partial(_columns, 0, 1))
multilabel_margin = Ids(1, "target", "label", partial(_columns, -1, 0))
multilabel_margin_backward = Ids(2, "target", "label", partial(_columns, -1, 1))


@reads(1, 3)
def ctc(
    call: Call, log_probs: Tensor, targets: Tensor, _: Lengths, lengths: Lengths, *rest: Any
) -> StandIns:
    return _ctc_labels(call, 1, log_probs, targets, lengths, blank=(*rest, 0)[0])


@reads(2, 4)
def ctc_backward(call: Call, *args: Any) -> StandIns:
    _, log_probs, targets, _, lengths, _, _, blank, *_ = args
    return _ctc_labels(call, 2, log_probs, targets, lengths, blank)


def _ctc_labels(
    call: Call, place: int, log_probs: Tensor, targets: Tensor, lengths: Lengths, blank: int
) -> StandIns:
    classes = log_probs.shape[-1] if log_probs.dim() in (2, 3) else 0
    used = _used_labels(targets, lengths, blank) if 0 <= blank < classes else None
    rule = Rule(WHOLE, 0, classes - 1, None, call.op, "targets", "label")
    if used is None or call.accepts_worded(used, rule, structure.ctc_explainer(blank)):
        return None
    valid = clamped(used, 0, classes - 1)
    return {place: targets.where(valid == used, valid.to(targets.dtype))}


def _used_labels(targets: Tensor, lengths: Lengths, blank: int) -> Tensor | None:
    """`targets` with blanks for its padding, which may hold anything. None if the shapes clash."""
    targets = targets.long()
    if targets.dim() == 1:
        return targets
    ends = torch.as_tensor(lengths, device=targets.device).reshape(-1, 1)
    if targets.dim() != 2 or len(ends) != len(targets):
        return None
    return targets.where(torch.arange(targets.shape[1], device=targets.device) < ends, blank)
