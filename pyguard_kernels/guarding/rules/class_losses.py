"""`cross_entropy` and `nll_loss`."""

import os
import sys
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from pyguard_kernels import ops
from pyguard_kernels.diagnosis.evidence import Rule
from pyguard_kernels.diagnosis.report import GuardError
from pyguard_kernels.guarding import suspicions
from pyguard_kernels.guarding.call import Call
from pyguard_kernels.ops.fusing import REDUCTIONS
from pyguard_kernels.ops.labels import (
    class_count,
    fitted_labels,
    label_rule,
    require_class_weights,
)
from pyguard_kernels.ops.stand_ins import ignoring_bad_labels, poisoned
from pyguard_kernels.runtime import pending
from pyguard_kernels.runtime.casts import refuse_dtype

MEAN = REDUCTIONS.index("mean")
_LABEL_DTYPES = (torch.int64, torch.uint8)
_SAFE_OPS = os.path.dirname(ops.__file__) + os.sep


def class_loss(
    call: Call,
    scores: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = MEAN,
    ignore_index: int = -100,
    *smoothing: float,
) -> Any:
    op, shape = call.op, scores.shape
    settings = weight, reduction, ignore_index, *smoothing
    if not shape or ((call.options.fuse or pending.ledger.blocks) and _is_inside_safe_op()):
        return call.run(scores, target, *settings)
    call.if_refused(lambda: _diagnose(op, scores, target, weight, ignore_index))
    if not _are_labels_of(shape, target):
        if op == "cross_entropy" and target.shape == shape and target.is_floating_point():
            suspicions.probability_targets(op, scores, target)
        return call.run(scores, target, *settings)
    if not scores.is_floating_point():
        return call.run(scores, target, *settings)

    suspicions.class_loss(op, scores, target, ignore_index)
    if (
        call.options.fuse
        and op == "cross_entropy"
        and _can_fuse(scores, target, weight, *smoothing)
    ):
        try:
            return ops.safe_cross_entropy(
                scores,
                target,
                weight,
                ignore_index=ignore_index,
                reduction=REDUCTIONS[reduction],
                label_smoothing=smoothing[0] if smoothing else 0.0,
                allow_nonfinite=True,
            )
        except GuardError as error:
            raise call.as_torch_would(error, target) from error.__cause__
    classes = shape[len(shape) > 1]
    rule = label_rule(op, classes, ignore_index)
    if call.accepts(target, rule):
        loss = result = call.run(scores, target, *settings)
    else:
        labels, is_bad = ignoring_bad_labels(target, classes, ignore_index)
        loss = call.run(scores, labels, *settings)
        result = poisoned(loss, is_bad, REDUCTIONS[reduction])
    if reduction == MEAN:
        suspicions.empty_mean(loss, target, rule)
    return result


def nll_kernel(
    call: Call,
    scores: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    **options: Any,
) -> Any:
    """What both losses come down to, seen alone under a dispatch mode or `torch.func`."""
    if scores.dim() and target.dtype in _LABEL_DTYPES:
        call.accepts(target, label_rule(call.op, class_count(scores), ignore_index))
    return call.run(scores, target, weight, reduction, ignore_index, **options)


def _are_labels_of(shape: torch.Size, target: Tensor) -> bool:
    if target.dtype not in _LABEL_DTYPES:
        return False
    if len(shape) == 1:
        return target.shape in ((), (1,))
    return target.shape == (shape[0], *shape[2:])


def _can_fuse(scores: Tensor, target: Tensor, weight: Tensor | None, smoothing: float = 0) -> bool:
    """Whatever torch might refuse, or read in its own way, stays with torch."""
    if weight is not None and (weight.requires_grad or weight.device != scores.device):
        return False
    is_usual = target.dtype == torch.int64 and scores.dim() > 1 and target.device == scores.device
    return is_usual and 0 <= smoothing <= 1


def _is_inside_safe_op() -> bool:
    """Those call torch with labels that they have checked, and must not be sent to themselves."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and not frame.f_code.co_filename.startswith(_SAFE_OPS):
        frame = frame.f_back
    return frame is not None


def _diagnose(op: str, scores: Tensor, target: Tensor, weight: Tensor | None, ignore: int) -> None:
    if not scores.is_floating_point():
        refuse_dtype(scores, [torch.float32], op, "input")
    if op == "cross_entropy" and target.shape == scores.shape and target.is_floating_point():
        return require_class_weights(op, scores, weight)
    fitted_labels(op, scores, target, weight, ignore)
    if target.dtype != torch.int64 and (target.dtype != torch.uint8 or scores.dim() > 2):
        ids = Rule(*label_rule(op, class_count(scores), ignore))
        refuse_dtype(target, [torch.int64], op, "target", ids)
