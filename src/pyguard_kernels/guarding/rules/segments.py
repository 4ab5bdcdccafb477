"""Ops whose counts or offsets must fit another tensor."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pyguard_kernels.diagnosis import structure
from pyguard_kernels.diagnosis.evidence import Facts, Position, Rule, Where
from pyguard_kernels.diagnosis.report import Report
from pyguard_kernels.guarding.call import INDEX_DTYPES, Call
from pyguard_kernels.guarding.rules.forms import Procedure, StandIns, changed, reads
from pyguard_kernels.ops.stand_ins import unexpanded
from pyguard_kernels.runtime import torch_private

_TMA_BYTES = 16


def misplaced(offsets: Tensor, size: int) -> Tensor:
    """Which offsets lie outside `0..size`, or below a valid one just before them."""
    offsets = offsets.long()
    outside = (offsets < 0) | (offsets > size)
    falls = (offsets[..., 1:] < offsets[..., :-1]) & ~outside[..., :-1]
    outside[..., 1:] |= falls
    return outside


def rising(offsets: Tensor, size: int) -> Tensor:
    return offsets.clamp(0, size).cummax(-1).values


@reads(1)
def masked_scatter(call: Call, t: Tensor, mask: Tensor, source: Tensor, **_: Any) -> StandIns:
    shape = _broadcast(t.shape, mask.shape)
    if shape is None or mask.dtype != torch.bool or source.numel() >= math.prod(shape):
        return None
    return changed((1, mask, _fitting_mask(call, mask, shape, source.shape)))


@reads(1)
def masked_scatter_backward(
    call: Call, gradient: Tensor, mask: Tensor, source: Sequence[int]
) -> StandIns:
    return changed((1, mask, _fitting_mask(call, mask, gradient.shape, source)))


def _broadcast(first: torch.Size, second: torch.Size) -> torch.Size | None:
    try:
        shape: torch.Size = torch_private.broadcast_sizes(first, second)
    except RuntimeError:
        return None
    return shape


def _fitting_mask(call: Call, mask: Tensor, shape: torch.Size, source: Sequence[int]) -> Tensor:
    available, whole = math.prod(source), mask.expand(shape)
    stored = unexpanded(whole)
    selected = stored.count_nonzero() * (whole.numel() // max(stored.numel(), 1))

    def explain(rule: Rule, facts: Facts, where: Where) -> Report:
        return structure.explain_short_source(
            rule.op,
            int(facts.values[0]),
            tuple(source),
            row=shape[-1] if shape and stored.shape[-1] == 1 else 1,
            first_unfilled=_nth_set(whole, available),
            where=where,
        )

    too_many = selected > available
    return mask if call.accepts_where(too_many, selected, "source", explain) else mask & ~too_many


def _nth_set(mask: Tensor, n: int) -> Position:
    flat = torch.searchsorted(mask.reshape(-1).cumsum(0), n + 1)
    return tuple(int(coordinate) for coordinate in torch.unravel_index(flat, mask.shape))


@reads(0)
def repeat_interleave(call: Call, given: Tensor, output_size: int | None = None) -> StandIns:
    if given.dim() != 1 or not len(given) or given.dtype not in INDEX_DTYPES:
        return None
    repeats = call.within(given, math.inf, "repeats")
    if output_size is not None and output_size >= 0:
        total = repeats.sum()
        explain = partial(structure.explain_total, f"output_size={output_size}")
        if not call.accepts_where(total != output_size, total, "repeats", explain):
            repeats = _summing_to(output_size, repeats)
    return changed((0, given, repeats))


def _summing_to(total: int, counts: Tensor) -> Tensor:
    """`counts`, cut short or with a longer last one if their sum is not `total`."""
    ends = counts.long().clamp(max=total).cumsum(-1).clamp(max=total)
    ends[..., -1] = total
    return ends.diff(prepend=torch.zeros_like(ends[..., :1])).to(counts.dtype)


@reads(0, elementwise=True)
def bincount(call: Call, t: Tensor, *_: Any) -> StandIns:
    if t.is_floating_point() or t.is_complex() or not t.dtype.is_signed:
        return None
    return changed((0, t, call.within(t, math.inf, "input")))


@reads("lengths", "offsets")
def segment_reduce(call: Call, data: Tensor, *_: Any, **options: Any) -> StandIns:
    axis, lengths, offsets = options.get("axis", 0), options.get("lengths"), options.get("offsets")
    given = lengths if offsets is None else offsets
    if given is None or not given.dim() or given.dtype not in INDEX_DTYPES or not given.numel():
        return None
    if not -data.dim() <= axis < data.dim():
        return None
    size = data.shape[axis]
    if offsets is not None:
        explain = partial(structure.explain_offsets, size, f"entries along axis {axis}")
        is_valid = call.accepts_where(misplaced(offsets, size), offsets, "offsets", explain)
        return None if is_valid else {"offsets": rising(offsets, size)}
    lengths = call.within(given, math.inf, "lengths")
    total = lengths.sum(-1)
    bad = total > size if options.get("unsafe") else total != size
    explain = partial(structure.explain_total, f"the {size} entries along axis {axis}")
    if not call.accepts_where(bad, total, "lengths", explain):
        lengths = _summing_to(size, lengths).where(bad.unsqueeze(-1), lengths)
    return changed(("lengths", given, lengths))


@reads("lengths", "offsets")
def segment_reduce_backward(call: Call, *args: Any, **options: Any) -> StandIns:
    return segment_reduce.check(call, args[2], **options, unsafe=True)


def grouped_mm(place: int) -> Procedure:
    """The rule for an op whose `offs` is at `place`."""
    return reads(place)(partial(_groups, place))


def _groups(place: int, call: Call, *args: Any, **_: Any) -> StandIns:
    left, right = args[:2]
    offs = args[place] if len(args) > place else None
    size = _split_size(left, right)
    if size is None or offs is None or offs.dim() != 1 or offs.dtype != torch.int32:
        return None
    alignment = _alignment(left, right) if _uses_tma(left.dtype, offs.device) else 1
    excess = offs % alignment
    excess[-1:] = 0  # the last group may end anywhere
    explain = partial(structure.explain_offsets, size, "rows or columns", multiple_of=alignment)
    if call.accepts_where(misplaced(offs, size) | (excess != 0), offs, "offs", explain):
        return None
    valid = rising(offs, size)
    valid[:-1] -= valid[:-1] % alignment
    return {place: valid}


def _split_size(left: Tensor, right: Tensor) -> int | None:
    """`offs` splits the 2-D operand, or the shared dimension if both are 2-D."""
    dims = left.dim(), right.dim()
    if dims == (2, 2):
        return left.shape[1] * (2 if left.dtype == torch.float4_e2m1fn_x2 else 1)
    return left.shape[0] if dims == (2, 3) else right.shape[1] if dims == (3, 2) else None


def _uses_tma(dtype: torch.dtype, device: torch.device) -> bool:
    """Other dtypes and cards take a loop of plain products, which needs no alignment."""
    is_fast_dtype = dtype == torch.bfloat16 or dtype.itemsize == 1
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and is_fast_dtype and torch.cuda.get_device_capability(device)[0] in (9, 10)


def _alignment(left: Tensor, right: Tensor) -> int:
    """In elements: a group must start on 16 bytes where the split dimension is contiguous."""
    step = _TMA_BYTES // left.element_size()
    if left.dim() == 3:  # the bfloat16 output is split along its rows in any case
        return step if right.stride(1) == 1 else _TMA_BYTES // 2
    if right.dim() == 3:
        return 1 if left.stride(1) == 1 else step
    return step if left.stride(1) == 1 or right.stride(1) != 1 else 1
