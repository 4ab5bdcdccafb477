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


def masked_scatter(call: Call, t: Tensor, mask: Tensor, source: Tensor, **options: Any) -> Any:
    shape = _broadcast(t.shape, mask.shape)
    if shape is not None and mask.dtype == torch.bool and source.numel() < math.prod(shape):
        mask = _fitting_mask(call, mask, shape, source.shape)
    return call.run(t, mask, source, **options)


def masked_scatter_backward(
    call: Call, gradient: Tensor, mask: Tensor, source: Sequence[int]
) -> Any:
    return call.run(gradient, _fitting_mask(call, mask, gradient.shape, source), source)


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


def repeat_interleave(call: Call, repeats: Tensor, **options: Any) -> Any:
    if repeats.dim() == 1 and len(repeats) and repeats.dtype in INDEX_DTYPES:
        repeats = call.within(repeats, math.inf, "repeats")
        wanted = options.get("output_size")
        if wanted is not None and wanted >= 0:
            total = repeats.sum()
            explain = partial(structure.explain_total, f"output_size={wanted}")
            if not call.accepts_where(total != wanted, total, "repeats", explain):
                repeats = repeats.where(total == wanted, 0)
                repeats[0] += wanted - repeats.sum()
    return call.run(repeats, **options)


def bincount(call: Call, t: Tensor, *rest: Any, **options: Any) -> Any:
    if not t.is_floating_point() and t.dtype.is_signed:
        t = call.within(t, math.inf, "input")
    return call.run(t, *rest, **options)


def segment_reduce(call: Call, data: Tensor, reduce: str, **options: Any) -> Any:
    axis, lengths, offsets = options.get("axis", 0), options.get("lengths"), options.get("offsets")
    if -data.dim() <= axis < data.dim():
        size = data.shape[axis]
        if offsets is not None:
            if offsets.dim() and offsets.dtype in INDEX_DTYPES:
                explain = partial(structure.explain_offsets, size, f"entries along axis {axis}")
                call.accepts_where(misplaced(offsets, size), offsets, "offsets", explain)
        elif lengths is not None and lengths.dim() and lengths.dtype in INDEX_DTYPES:
            total = call.within(lengths, math.inf, "lengths").sum(-1)
            bad = total > size if options.get("unsafe") else total != size
            explain = partial(structure.explain_total, f"the {size} entries along axis {axis}")
            call.accepts_where(bad, total, "lengths", explain)
    return call.run(data, reduce, **options)


def grouped_mm(offs_at: int, call: Call, *args: Any, **options: Any) -> Any:
    left, right = args[:2]
    offs = args[offs_at] if len(args) > offs_at else None
    size = _split_size(left, right)
    if size is not None and offs is not None and offs.dim() == 1 and offs.dtype == torch.int32:
        alignment = _alignment(left, right) if _uses_tma(left) else 1
        bad = misplaced(offs, size)
        bad[:-1] |= offs[:-1] % alignment != 0
        explain = partial(structure.explain_offsets, size, "rows or columns", multiple_of=alignment)
        call.accepts_where(bad, offs, "offs", explain)
    return call.run(*args, **options)


def _split_size(left: Tensor, right: Tensor) -> int | None:
    """`offs` splits the 2-D operand, or the shared dimension if both are 2-D."""
    dims = left.dim(), right.dim()
    if dims == (2, 2):
        return left.shape[1] * (2 if left.dtype == torch.float4_e2m1fn_x2 else 1)
    return left.shape[0] if dims == (2, 3) else right.shape[1] if dims == (3, 2) else None


def _uses_tma(t: Tensor) -> bool:
    """Other dtypes and cards take a loop of plain products, which needs no alignment."""
    is_fast_dtype = t.dtype == torch.bfloat16 or t.element_size() == 1
    is_nvidia = t.is_cuda and torch.version.hip is None
    return is_nvidia and is_fast_dtype and torch.cuda.get_device_capability(t.device)[0] in (9, 10)


def _alignment(left: Tensor, right: Tensor) -> int:
    """In elements: a group must start on 16 bytes where the split dimension is contiguous."""
    step = _TMA_BYTES // left.element_size()
    if left.dim() == 3:  # the bfloat16 output is split along its rows in any case
        return step if right.stride(1) == 1 else _TMA_BYTES // 2
    if right.dim() == 3:
        return 1 if left.stride(1) == 1 else step
    return step if left.stride(1) == 1 or right.stride(1) != 1 else 1
