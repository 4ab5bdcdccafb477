"""Ops that take positions in a tensor."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pyguard_kernels.diagnosis.evidence import WHOLE, Facts, Rule, Where
from pyguard_kernels.diagnosis.message import explain
from pyguard_kernels.diagnosis.report import Report
from pyguard_kernels.guarding import suspicions
from pyguard_kernels.guarding.call import Call, frame_running
from pyguard_kernels.guarding.rules.forms import Ids, Limits, StandIns, changed, reads

_LARGEST = 2**63 - 1
Subscript = Sequence[Tensor | None]


def _along(wraps: bool, t: Tensor, dim: int, index: Tensor, *_: Any) -> Limits:
    shape = t.shape or (1,)
    if not -len(shape) <= dim < len(shape):
        return None
    size = shape[dim]
    # With empty slices CUDA looks at no index, and the CPU has its own way with each empty case.
    if 0 in shape and (index.is_cpu or shape.count(0) > (size == 0)):
        return None
    origin = f"dim {dim} has size {size}" + ("" if wraps else "; no negative indices")
    return -size if wraps else 0, size - 1, origin


def _flat(wraps: bool, t: Tensor, *_: Any) -> Limits:
    size = t.numel()
    return -size if wraps else 0, size - 1, f"input has {size} elements"


def _along_or_flat(t: Tensor, indices: Tensor, dim: int | None = None) -> Limits:
    return _flat(False, t) if dim is None else _along(True, t, dim, indices)


def _plane(gradient: Tensor, t: Tensor, *_: Any) -> Limits:
    plane = tuple(t.shape[-2:])
    return 0, math.prod(plane) - 1, f"a plane is {plane}"


along_dim = Ids(2, "index", "index", partial(_along, False))
index_fill = Ids(2, "index", "index", partial(_along, True))
take_or_put = Ids(1, "index", "index", partial(_flat, True))
take_along_dim = Ids(1, "indices", "index", _along_or_flat)
fractional_max_pool_backward = Ids(4, "indices", "index", _plane)


def _has_more_than_masks(t: Tensor, indices: Subscript, *_: Any, **__: Any) -> bool:
    return any(index is not None and index.dtype != torch.bool for index in indices)


@reads(1, when=_has_more_than_masks, elementwise=True)
def subscript(call: Call, t: Tensor, indices: Subscript, *_: Any, **__: Any) -> StandIns:
    """`t[indices]`, read or assigned. None skips a dimension, and a mask takes all of its own."""
    positional, masks, dim = [], [], 0
    for place, index in enumerate(indices):
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            if index.dtype == torch.uint8 and not call.in_derivative:
                suspicions.ids_read_as_mask(call.op, _name(place, indices), index)
            masks.append(index)
            dim += index.dim()
            continue
        if index is not None:
            positional.append((place, dim, index))
        dim += 1
    shape, stand_ins = t.shape, {}
    if positional and dim <= len(shape) and _selects_anything(shape, positional, masks):
        for place, dim, index in positional:
            size, name = shape[dim], _name(place, indices)
            valid = call.ids(index, -size, size - 1, name, "index", f"dim {dim} has size {size}")
            if valid is not index:
                stand_ins[place] = valid
    return {1: [stand_ins.get(*entry) for entry in enumerate(indices)]} if stand_ins else None


def _name(place: int, indices: Subscript) -> str:
    return "index" if len(indices) == 1 else f"indices[{place}]"


def _selects_anything(
    shape: torch.Size, positional: list[tuple[int, int, Tensor]], masks: list[Tensor]
) -> bool:
    """With an empty result torch reads no index. It waits for a mask's count in any case."""
    for _, _, index in positional:
        if not index.numel():
            return False
    if 0 in shape and all(shape[dim] for _, dim, _ in positional):
        return False
    return not masks or all(mask.any() for mask in masks)


@reads(0, elementwise=True)
def one_hot(call: Call, ids: Tensor, num_classes: int = -1) -> StandIns:
    if num_classes >= 0:
        origin = f"num_classes={num_classes}"
        return changed((0, ids, call.ids(ids, 0, num_classes - 1, "input", "label", origin)))
    if num_classes != -1 or ids.dtype != torch.int64:
        return None
    origin = "num_classes is inferred"
    rule = Rule(WHOLE, 0, _LARGEST, None, call.op, "input", "label", origin)
    is_valid = call.accepts_worded(ids, rule, _explain_up_to_highest)
    return None if is_valid else {0: ids.clamp(min=0)}


def _explain_up_to_highest(rule: Rule, facts: Facts, where: Where) -> Report:
    return explain(rule._replace(high=max(facts.highest or 0, 0)), facts, where)


def unpool_as_written(*_: Any, **__: Any) -> dict[str, Any]:
    """`F.max_unpool1d` has no op of its own: it adds a dimension and calls the 2-D one."""
    return {"is_1d": True} if frame_running(F.max_unpool1d) else {}


@reads(1, elementwise=True)
def max_unpool(
    call: Call,
    t: Tensor,
    indices: Tensor,
    size: Sequence[int],
    *_: Any,
    is_1d: bool = False,
    **__: Any,
) -> StandIns:
    written = indices
    if is_1d:
        call.op, written, size = "max_unpool1d", indices.squeeze(-1), size[:-1]
    origin = f"output_size is {tuple(size)}"
    valid = call.ids(written, 0, math.prod(size) - 1, "indices", "index", origin)
    return None if valid is written else {1: valid.view_as(indices)}
