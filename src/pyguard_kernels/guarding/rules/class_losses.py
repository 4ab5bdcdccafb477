"""`cross_entropy` and `nll_loss`."""

import weakref
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from pyguard_kernels import ops
from pyguard_kernels.guarding import suspicions
from pyguard_kernels.guarding.call import Call
from pyguard_kernels.guarding.rules.forms import StandIns, reads
from pyguard_kernels.ops.empty_means import ignored_if_weightless, warn_if_empty
from pyguard_kernels.ops.fusing import REDUCTIONS
from pyguard_kernels.ops.labels import class_count, fitted_labels, label_rule, require_class_weights
from pyguard_kernels.ops.stand_ins import ignoring_bad_labels, stand_in_labels
from pyguard_kernels.runtime import backend, kinds, pending
from pyguard_kernels.runtime.casts import refuse_dtype

MEAN = REDUCTIONS.index("mean")
_LABEL_DTYPES = (torch.int64, torch.uint8)
# Stand-ins that autograd has saved, so that backward needs none of its own.
_valid_labels: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()


@reads(1, when=lambda scores, target, *_: target.dtype in _LABEL_DTYPES)
def class_loss(
    call: Call,
    scores: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = MEAN,
    ignore_index: int = -100,
    smoothing: float = 0.0,
) -> StandIns:
    op, shape = call.op, scores.shape
    if not shape:
        return None
    call.diagnose = lambda: _diagnose(op, scores, target, weight, ignore_index)
    if target.dtype not in _LABEL_DTYPES or not (call.is_shard or _fits(shape, target)):
        if op == "cross_entropy" and target.shape == shape and target.is_floating_point():
            suspicions.probability_targets(op, scores, target)
        return None
    if not scores.is_floating_point():
        return None
    if call.is_fused:  # the safe loss gives the warnings too
        return None
    suspicions.class_loss(op, scores, target, ignore_index)
    classes = shape[len(shape) > 1]
    stand_ins = _labels_and_poison(call, target, classes, ignore_index) if reduction else None
    if call.poison is None:
        stand_ins = _labels(call, 1, target, classes, ignore_index)
    if reduction != MEAN:
        return stand_ins
    counted = target
    # In a compiled graph the weights are meta tensors here, and `traced_weightless` does this.
    if has_class_weights(scores, target, weight) and (stand_ins or _may_sum_to_zero(weight)):
        counted = ignored_if_weightless(stand_ins[1] if stand_ins else target, weight, ignore_index)
        if stand_ins or not torch.equal(counted, target):
            stand_ins = {1: counted}
    rule = label_rule(op, classes, ignore_index)
    call.afterwards = lambda loss: suspicions.empty_mean(loss, target, counted, rule)
    return stand_ins


def has_class_weights(scores: Tensor, target: Tensor, weight: Tensor | None) -> bool:
    """Whether these are int64 labels with weights that torch will take, and none is a DTensor."""
    if weight is None or weight.is_meta or any(map(kinds.is_dtensor, (scores, target, weight))):
        return False
    fits = scores.dim() > 0 and weight.shape == (class_count(scores),) and weight.numel() > 0
    return fits and target.dtype == torch.int64 and weight.device == target.device


def _may_sum_to_zero(weight: Any) -> bool:
    return weight.is_floating_point() and not bool(weight.min() > 0)


def traced_weightless(
    op: str,
    scores: Tensor,
    labels: Tensor,
    weight: Tensor | None = None,
    reduction: int = MEAN,
    ignore_index: int = -100,
    smoothing: float = 0.0,
) -> Tensor:
    """The checked labels for a graph, all ignored if their weights sum to 0."""
    if reduction != MEAN or not has_class_weights(scores, labels, weight):
        return labels
    counted = ignored_if_weightless(labels, weight, ignore_index)
    # Labels that are all ignored may be stand-ins for bad ones, so those give no warning.
    warn_if_empty(op, labels, counted, ignore_index, labels.eq(ignore_index).all())
    return counted


@reads(1)
def nll_kernel(call: Call, *args: Any, **options: Any) -> StandIns:
    """What both losses come down to, seen alone under a dispatch mode or `torch.func`."""
    return _kernel_labels(call, 1, *args)


@reads(2)
def nll_backward(call: Call, gradient: Tensor, *args: Any) -> StandIns:
    return _kernel_labels(call, 2, *args[:5])


def _kernel_labels(
    call: Call, place: int, scores: Tensor, target: Tensor, _: Any, __: int, ignore_index: int
) -> StandIns:
    if not scores.dim() or target.dtype not in _LABEL_DTYPES:
        return None
    return _labels(call, place, target, class_count(scores), ignore_index)


def _labels_and_poison(call: Call, target: Tensor, classes: int, ignore_index: int) -> StandIns:
    """For a reduced loss whose verdict would be pending, one launch does the work of twelve."""
    if call.in_derivative or call.is_shard or not classes or not pending.defers():
        return None
    rule = label_rule(call.op, classes, ignore_index)
    if (made := stand_in_labels(target, rule)) is None:
        return None
    labels, call.poison, is_clean = made
    _valid_labels.add(labels.untyped_storage())
    return None if is_clean else {1: labels}


def _labels(call: Call, place: int, target: Tensor, classes: int, ignore_index: int) -> StandIns:
    if call.in_derivative and _valid_labels and _is_valid(target):
        return None
    rule = label_rule(call.op, classes, ignore_index)
    can_ignore = target.dtype == torch.int64 or 0 <= ignore_index <= 255
    if not classes and not can_ignore:
        call.require_empty(target, rule)
    if call.accepts(target, rule):
        return None
    labels, _ = ignoring_bad_labels(target, classes, ignore_index if can_ignore else 0)
    return {place: labels.to(target.dtype)}


def _is_valid(labels: Tensor) -> bool:
    return backend.native.is_plain(labels) and labels.untyped_storage() in _valid_labels


def _fits(shape: torch.Size, target: Tensor) -> bool:
    if len(shape) == 1:
        return target.shape in ((), (1,))
    return target.shape == (shape[0], *shape[2:])


def can_fuse(
    scores: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = MEAN,
    ignore_index: int = -100,
    smoothing: float = 0.0,
) -> bool:
    """Whatever torch might refuse, or read in its own way, stays with torch."""
    if weight is not None and (weight.requires_grad or weight.device != scores.device):
        return False
    if scores.dim() < 2 or not scores.is_floating_point() or not 0 <= smoothing <= 1:
        return False
    is_usual = target.dtype == torch.int64 and target.device == scores.device
    return is_usual and _fits(scores.shape, target)


def fused(
    scores: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = MEAN,
    ignore_index: int = -100,
    smoothing: float = 0.0,
) -> Tensor:
    return ops.safe_cross_entropy(
        scores,
        target,
        weight,
        ignore_index=ignore_index,
        reduction=REDUCTIONS[reduction],
        label_smoothing=smoothing,
        allow_nonfinite=True,
    )


def _diagnose(op: str, scores: Tensor, target: Tensor, weight: Tensor | None, ignore: int) -> None:
    if not scores.is_floating_point():
        refuse_dtype(scores, [torch.float32], op, "input")
    if op == "cross_entropy" and target.shape == scores.shape and target.is_floating_point():
        return require_class_weights(op, scores, weight)
    fitted_labels(op, scores, target, weight, ignore)
    if target.dtype != torch.int64 and (target.dtype != torch.uint8 or scores.dim() > 2):
        ids = label_rule(op, class_count(scores), ignore)
        refuse_dtype(target, [torch.int64], op, "target", ids)
