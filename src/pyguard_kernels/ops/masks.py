"""Segmentation masks: their shapes, and what torch's ops need of them where no kernel runs."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pyguard_kernels.diagnosis.evidence import FINITE, RANGE, WHOLE, Rule
from pyguard_kernels.diagnosis.shapes import explain_class_target_shape
from pyguard_kernels.ops import fusing
from pyguard_kernels.ops.stand_ins import poisoned, rounding_slack
from pyguard_kernels.runtime import shards
from pyguard_kernels.runtime.dispatch import enforce
from pyguard_kernels.runtime.failures import as_error
from pyguard_kernels.runtime.site import locate

_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}


def sizes_of(input: Tensor, target: Tensor) -> tuple[int, ...]:
    """The mask's own dimensions, after its batch and any channel."""
    return tuple(target.size()[2 if target.dim() == input.dim() else 1 :])


def is_dense(op: str, input: Tensor, target: Tensor, upsample: bool, is_sigmoid: bool) -> bool:
    """Whether `target` has a value for each class, and not ids. Raises if it fits neither way.

    Under a sigmoid, the mask of a single channel is dense.
    """
    shape = input.size()
    require_switch(op, upsample)
    if len(shape) < 2:
        raise ValueError(f"{op}: input must be (N, C, ...), and has shape {tuple(shape)}")
    if upsample and len(shape) - 2 not in _MODES:
        raise ValueError(f"{op}: upsample needs 1 to 3 dimensions after (N, C), not {tuple(shape)}")
    channels = target.size()[1] if target.dim() == len(shape) else 1
    dense = is_sigmoid and channels == shape[1]
    sizes = sizes_of(input, target)
    fits = len(sizes) == len(shape) - 2 and target.dim() > 0 and (dense or channels == 1)
    if fits and target.size()[0] == shape[0] and (upsample or sizes == tuple(shape[2:])):
        if sizes != tuple(shape[2:]) and any(size == 0 for size in (*sizes, *shape[2:])):
            raise ValueError(f"{op}: cannot resize {tuple(shape[2:])} to {sizes}: one is empty")
        return bool(dense)
    shapes = tuple(shape), tuple(target.shape)
    raise as_error([explain_class_target_shape(op, *shapes, locate(), resizes=bool(upsample))])


def require_switch(op: str, upsample: object) -> None:
    """A mode, a factor or a size would otherwise count as true."""
    if upsample not in (False, True):
        raise TypeError(
            f"{op}: upsample must be True or False, not {upsample!r}. The resize is always "
            "linear, and to the target's size"
        )


def resized(input: Tensor, sizes: tuple[int, ...], align_corners: bool) -> Tensor:
    if sizes == tuple(input.size()[2:]):
        return input
    result: Tensor = F.interpolate(
        input, sizes, mode=_MODES[len(sizes)], align_corners=align_corners
    )
    return result


class Mask(NamedTuple):
    """All broadcast against (N, C, ...)."""

    targets: Tensor  # one-hot or dense, and 0 where not counted
    counted: Tensor
    is_bad: Tensor


def judged(target: Tensor, rule: Rule) -> tuple[Tensor, Tensor]:
    """Where `target` is counted, and where it is bad."""
    values = target if target.is_floating_point() else target.long()
    if rule.test == WHOLE:
        is_valid = (values >= 0) & (values <= rule.high)
        is_valid = is_valid & (values == values.trunc()) if target.is_floating_point() else is_valid
    else:
        slack = rounding_slack(target.dtype)
        is_valid = (values >= -slack) & (values <= 1 + slack)
    if rule.ignore_index is None:
        return is_valid, ~is_valid
    is_kept = values != rule.ignore_index
    return is_valid & is_kept, ~is_valid & is_kept


def read(
    input: Tensor, target: Tensor, dense: bool, ignore_index: int | None, dtype: torch.dtype
) -> Mask:
    target = shards.replicated_beside(target, input)
    target = target if target.dim() == input.dim() else target.unsqueeze(1)
    high = 1 if dense else input.size()[1] - 1
    counted, is_bad = judged(target, Rule(RANGE if dense else WHOLE, 0, high, ignore_index, "", ""))
    if not dense:
        ids = target if target.is_floating_point() else target.long()
        target = ids.long() == shards.replicated_beside(fusing.class_numbers(input), input)
    return Mask(target.to(dtype).where(counted, 0), counted, is_bad)


def checked(target: Tensor, rule: Rule) -> Tensor:
    """`target`, or under a tracer the copy that must be used."""
    if rule.test == WHOLE:
        return enforce(target, rule)
    slack = rounding_slack(target.dtype)
    rule = Rule(
        RANGE, -slack, 1 + slack, rule.ignore_index, rule.op, rule.name, rule.role, rule.origin
    )
    if rule.ignore_index is None or not target.is_floating_point():
        return enforce(target, rule)
    is_ignored = target == rule.ignore_index  # a range of floats has no ignored value
    return target.where(is_ignored, enforce(target.where(~is_ignored, 0), rule))


def reduced(terms: Tensor, weights: Tensor, is_bad: Tensor, reduction: int) -> Tensor:
    """As the kernels do it: a mean over no weight is NaN with a zero gradient."""
    name = fusing.REDUCTIONS[reduction]
    if name == "none":
        return poisoned(terms, is_bad.expand_as(terms), name)
    loss = terms.sum()
    if name == "mean":
        total = weights.sum().to(loss.dtype)
        loss = poisoned((loss / total.where(total != 0, 1)).where(total != 0, 0), total == 0, name)
    return poisoned(loss, is_bad, name)


def require_finite(
    input: Tensor, target: Tensor, loss: Tensor, of_target: Rule, name: str = "input"
) -> None:
    """If the loss is not finite for no fault of the mask's, names the inputs that are not."""
    counted, is_bad = judged(shards.local(target), of_target)
    loss = shards.local(loss.detach()).masked_fill(is_bad.any() | ~counted.any(), 0)
    op, suspects = of_target.op, shards.local(input.detach())
    enforce(suspects.masked_fill(loss.isfinite().all(), 0), Rule(FINITE, 0, 0, None, op, name))
    enforce(loss, Rule(FINITE, 0, 0, None, op, "loss"))
