"""The targets of a loss: their shape, dtype and values."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyguard_kernels.diagnosis.evidence import FINITE, RANGE, WHOLE, Rule
from pyguard_kernels.diagnosis.shapes import explain_class_target_shape, explain_shape
from pyguard_kernels.ops.empty_means import ignored_if_weightless, warn_if_empty
from pyguard_kernels.ops.stand_ins import ignoring_bad_labels, poisoned
from pyguard_kernels.runtime import shards
from pyguard_kernels.runtime.casts import refuse_dtype
from pyguard_kernels.runtime.checked import already_checked
from pyguard_kernels.runtime.dispatch import enforce_with_verdict
from pyguard_kernels.runtime.failures import as_error
from pyguard_kernels.runtime.kinds import describe_size, is_wrapper, size_of
from pyguard_kernels.runtime.reading import find_offenders
from pyguard_kernels.runtime.site import locate
from pyguard_kernels.runtime.torch_private import has_saved_tensor_hooks

_IS_FINITE = Rule(FINITE, 0, 0, None, "", "loss")


class ClassRules(NamedTuple):
    """Of a native call with a class dimension, in the order of CrossEntropy::Tensor."""

    target: Rule
    weight: Rule
    logits: Rule
    loss: Rule


def class_count(input: Tensor) -> int:
    return size_of(input, 1 if input.dim() > 1 else 0)


def label_rule(op: str, classes: Any, ignore_index: int | None, name: str = "target") -> Rule:
    origin = describe_size("input has {} channels", classes)
    return Rule(WHOLE, 0, classes - 1, ignore_index, op, name, "class", origin)


def soft_target_rule(
    op: str, slack: float, ignore_index: int | None = None, name: str = "target"
) -> Rule:
    """For a loss of logits, which takes a target that misses [0, 1] by `slack` as it is."""
    return Rule(RANGE, -slack, 1 + slack, ignore_index, op, name, "target", "give or take rounding")


def fitted_labels(
    op: str, input: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int
) -> Tensor:
    """`target` in the shape of `input` less its classes, or an error that says why it is not."""
    shape = input.size()  # Dynamo cannot trace the `shape` of torchvision's subclasses
    if len(shape) == 0:
        raise ValueError(f"{op}: input must have a class dimension, and is a scalar")
    if len(shape) == 1 and target.size() == (1,):
        target = target[0]
    if target.size() != ((shape[0], *shape[2:]) if len(shape) > 1 else ()):
        raise as_error(
            [explain_class_target_shape(op, tuple(shape), tuple(target.shape), locate())]
        )
    if target.is_floating_point():
        refuse_dtype(
            target,
            [torch.int64],
            op,
            "target",
            label_rule(op, class_count(input), ignore_index),
        )
    require_class_weights(op, input, weight)
    return target


def require_class_weights(op: str, input: Tensor, weight: Tensor | None) -> None:
    if weight is not None and weight.shape != (class_count(input),):
        raise as_error(
            [explain_shape(op, "weight", tuple(weight.shape), (class_count(input),), locate())]
        )


def with_checked_labels(
    op: str,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    compute: Callable[[Tensor], Tensor],
    inspect: Callable[[Tensor, Tensor], None] | None = None,
) -> Tensor:
    """Checks the labels, then returns `compute(labels as int64)` after `inspect(loss, labels)`.

    While the verdict is pending, bad labels are ignored and make the loss NaN.
    """
    classes = class_count(input)
    target, is_clean = enforce_with_verdict(target, label_rule(op, classes, ignore_index))
    labels, is_bad = (
        (target.long(), None) if is_clean else ignoring_bad_labels(target, classes, ignore_index)
    )
    loss = None
    # A checkpoint would count the tensors of a loss that is dropped, which a deferred pass lacks.
    if is_clean and not is_wrapper(input) and (weight is None or not has_saved_tensor_hooks()):
        loss = already_checked(compute, labels)
        may_be_empty = reduction == "mean" and find_offenders(loss, _IS_FINITE) is not None
    else:  # with no weight to mend and no other check, a warning is not worth a second launch
        may_be_empty = weight is not None or inspect is not None
    if may_be_empty and reduction == "mean" and input.numel():
        given, labels = labels, already_checked(ignored_if_weightless, labels, weight, ignore_index)
        warn_if_empty(op, given, labels, ignore_index, is_bad)
        loss = loss if labels is given else None
    if loss is None:
        loss = already_checked(compute, labels)
    if inspect is not None:  # torch 2.10 cannot compile the truth of a function
        inspect(loss, labels)
    if shards.is_gathered(loss, target):  # every rank has this loss, so each must see any bad label
        own = torch.zeros_like(labels, dtype=torch.bool) if is_bad is None else is_bad
        is_bad = shards.whole(own)
    return loss if is_bad is None else poisoned(loss, is_bad, reduction)
