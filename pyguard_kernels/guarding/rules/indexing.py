"""Ops that take positions in a tensor."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyguard_kernels.diagnosis.evidence import WHOLE, Facts, Rule, RuleFields, Where
from pyguard_kernels.diagnosis.message import explain
from pyguard_kernels.diagnosis.report import Report
from pyguard_kernels.guarding import suspicions
from pyguard_kernels.guarding.call import Call

_LARGEST = 2**63 - 1


def _along(call: Call, t: Tensor, dim: int, index: Tensor, name: str, wraps: bool) -> Tensor:
    shape = t.shape or (1,)
    if not -len(shape) <= dim < len(shape):
        return index
    size = shape[dim]
    # With empty slices CUDA looks at no index, and the CPU has its own way with each empty case.
    if 0 in shape and (t.is_cpu or shape.count(0) > (size == 0)):
        return index
    origin = f"dim {dim} has size {size}" + ("" if wraps else "; no negative indices")
    return call.ids(index, -size if wraps else 0, size - 1, name, "index", origin)


def _flat(call: Call, t: Tensor, index: Tensor, name: str, wraps: bool) -> Tensor:
    size = t.numel()
    origin = f"input has {size} elements"
    return call.ids(index, -size if wraps else 0, size - 1, name, "index", origin)


def along_dim(call: Call, t: Tensor, dim: int, index: Tensor, *rest: Any, **options: Any) -> Any:
    return call.run(t, dim, _along(call, t, dim, index, "index", wraps=False), *rest, **options)


def index_fill(call: Call, t: Tensor, dim: int, index: Tensor, *rest: Any, **options: Any) -> Any:
    return call.run(t, dim, _along(call, t, dim, index, "index", wraps=True), *rest, **options)


def take_or_put(call: Call, t: Tensor, index: Tensor, *rest: Any, **options: Any) -> Any:
    return call.run(t, _flat(call, t, index, "index", wraps=True), *rest, **options)


def take_along_dim(
    call: Call, t: Tensor, indices: Tensor, dim: int | None = None, **options: Any
) -> Any:
    if dim is None:
        indices = _flat(call, t, indices, "indices", wraps=False)
    else:
        indices = _along(call, t, dim, indices, "indices", wraps=True)
    return call.run(t, indices, dim, **options)


def subscript(
    call: Call, t: Tensor, indices: Sequence[Tensor | None], *rest: Any, **options: Any
) -> Any:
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
    shape, checked = t.shape, list(indices)
    if positional and dim <= len(shape) and _selects_anything(shape, positional, masks):
        for place, dim, index in positional:
            size, name = shape[dim], _name(place, indices)
            origin = f"dim {dim} has size {size}"
            checked[place] = call.ids(index, -size, size - 1, name, "index", origin)
    return call.run(t, checked, *rest, **options)


def _name(place: int, indices: Sequence[Tensor | None]) -> str:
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


def one_hot(call: Call, ids: Tensor, num_classes: int = -1) -> Any:
    if num_classes >= 0:
        ids = call.ids(ids, 0, num_classes - 1, "input", "label", f"num_classes={num_classes}")
    elif num_classes == -1 and ids.dtype == torch.int64:
        fields: RuleFields = (
            WHOLE,
            0,
            _LARGEST,
            None,
            call.op,
            "input",
            "label",
            "num_classes is inferred",
        )
        if not call.accepts_worded(ids, fields, _explain_up_to_highest):
            ids = ids.clamp(min=0)
    return call.run(ids, num_classes)


def _explain_up_to_highest(rule: Rule, facts: Facts, where: Where) -> Report:
    return explain(rule._replace(high=max(facts.highest or 0, 0)), facts, where)


def max_unpool(
    call: Call, t: Tensor, indices: Tensor, size: Sequence[int], *rest: Any, **options: Any
) -> Any:
    is_1d = size[-1:] == [1] and indices.shape[-1:] == (1,) and _is_inside_max_unpool1d()
    if is_1d:
        call.op, indices = "max_unpool1d", indices.squeeze(-1)
    origin = f"output_size is {tuple(size[:-1] if is_1d else size)}"
    indices = call.ids(indices, 0, math.prod(size) - 1, "indices", "index", origin)
    return call.run(t, indices.unsqueeze(-1) if is_1d else indices, size, *rest, **options)


def _is_inside_max_unpool1d() -> bool:
    """That function has no op of its own: it adds a dimension and calls the 2-D one."""
    frame: Any = sys._getframe()
    while frame and frame.f_code is not torch.nn.functional.max_unpool1d.__code__:
        frame = frame.f_back
    return frame is not None


def fractional_max_pool_backward(
    call: Call,
    gradient: Tensor,
    t: Tensor,
    kernel_size: Sequence[int],
    output_size: Sequence[int],
    indices: Tensor,
    **options: Any,
) -> Any:
    plane = tuple(t.shape[-2:])
    indices = call.ids(indices, 0, math.prod(plane) - 1, "indices", "index", f"a plane is {plane}")
    return call.run(gradient, t, kernel_size, output_size, indices, **options)
