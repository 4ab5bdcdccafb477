"""Valid values that take the place of bad ones while a verdict is pending.

With them torch's kernel cannot assert. A bad term then has no gradient and a NaN loss, as in the
fused kernels. The `safe_*` functions and the guard both get theirs here.
"""

import math

import torch
from torch import Tensor

from pyguard_kernels.diagnosis.evidence import Rule
from pyguard_kernels.runtime import backend, checkpoints, shards
from pyguard_kernels.runtime.pending import settle


def unexpanded(t: Tensor) -> Tensor:
    """`t` with each broadcast dimension cut to size 1."""
    return t[tuple(slice(None) if stride else slice(1) for stride in t.stride())]


def clamped(ids: Tensor, low: int, high: int) -> Tensor:
    """An expanded index stays so: a dense copy may be huge, and torch picks its kernel by it."""
    limits = torch.iinfo(ids.dtype)
    low, high = max(low, limits.min), min(high, limits.max)
    if torch.compiler.is_compiling() or ids.is_contiguous():
        return ids.clamp(low, high)
    return unexpanded(ids).clamp(low, high).expand_as(ids)


def zeroed_outside(t: Tensor, high: float) -> Tensor:
    """`t` with 0 for whatever is not in `[0, high]`."""
    return t.where((t >= 0) & (t <= high) if math.isfinite(high) else t >= 0, 0)


def ignoring_bad_labels(target: Tensor, classes: int, ignore_index: int) -> tuple[Tensor, Tensor]:
    """int64 labels that torch's kernels can take, and where they had to be changed."""
    labels = target.long()
    is_bad = ((labels < 0) | (labels >= classes)) & (labels != ignore_index)
    return labels.masked_fill(is_bad, ignore_index), is_bad


def stand_in_labels(target: Tensor, rule: Rule) -> tuple[Tensor, Tensor, bool] | None:
    """Checks int64 CUDA labels and ignores the bad ones, in one launch. None for any others.

    Gives the labels, a number that makes a loss NaN if one was bad, and what `settle` said.
    """
    native = backend.native
    if not native.is_plain(target) or not native.cuda_version:
        return None
    labels = target.new_empty(target.shape)
    poison = target.new_empty((), dtype=torch.float32)
    try:
        ticket = native.stand_in_labels(target, rule, labels, poison)
    except (native.Unserved, native.TooManyDims):
        return None
    if ticket is NotImplemented:
        return None
    return labels, poison, settle(ticket, (rule,), labels=target)


def rounding_slack(dtype: torch.dtype) -> float:
    """How far a loss of logits lets its target miss [0, 1], as the fused kernels do."""
    return 4 * torch.finfo(dtype).eps if dtype.is_floating_point else 0.0


def ignoring_bad_terms(
    input: Tensor, target: Tensor, from_logits: bool = False, slack: float = 0.0
) -> tuple[Tensor, Tensor, Tensor]:
    """A binary cross entropy's float input and target, and where they had to be changed.

    Both operands of a bad term are replaced, by a prediction that equals its target.
    """
    is_valid = (target >= -slack) & (target <= 1 + slack)
    if not from_logits:
        is_valid = is_valid & (input >= 0) & (input <= 1)
    even_odds = 0.0 if from_logits else 0.5
    with checkpoints.unseen():
        return input.where(is_valid, even_odds), target.where(is_valid, 0.5), ~is_valid


def poisoned(loss: Tensor, is_bad: Tensor, reduction: str) -> Tensor:
    """`loss` as NaN where `is_bad`, with its gradient untouched."""
    piece, is_bad = shards.local(loss.detach()), shards.local(is_bad)
    is_each = reduction == "none" and is_bad.numel() == piece.numel()
    is_bad = is_bad.reshape(piece.shape) if is_each else is_bad.any()
    poison: Tensor = shards.placed_like(
        torch.zeros_like(piece).masked_fill(is_bad, torch.nan), loss
    )
    return loss + poison
