"""An op's arguments, split into what a graph can hand to one op: tensors, sizes and a constant.

Only the tensors that a rule reads are handed over. The others come back as meta tensors, so the
compiler need never compute them in full.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pyguard_kernels.runtime.kinds import dtype_name


@dataclass
class Outliner:
    cuts_broadcasts: bool  # a dense copy of an expanded index may be huge
    tensors: list[Tensor] = field(default_factory=list)
    sizes: list[Any] = field(default_factory=list)

    def outline(self, value: Any, is_read: bool) -> Any:
        """`value` as JSON. Its tensors and its sizes are appended in the order that they occur."""
        if isinstance(value, Tensor):
            self.sizes += value.shape
            if not is_read:
                self.sizes += value.stride()
                return {"dims": value.dim(), "dtype": dtype_name(value.dtype)}
            self.tensors.append(self._stored(value.detach()))
            return {"dims": value.dim()}
        if isinstance(value, torch.SymInt):
            self.sizes.append(value)
            return {}
        if isinstance(value, (list, tuple)):
            return [self.outline(item, is_read) for item in value]
        return value if isinstance(value, (int, float, str)) else None

    def _stored(self, t: Tensor) -> Tensor:
        for dim, stride in enumerate(t.stride() if self.cuts_broadcasts else ()):
            if type(stride) is int and stride == 0:
                t = t[(slice(None),) * dim + (slice(1),)]
        return t


def filled_in(outline: Any, tensors: Iterator[Tensor], sizes: Iterator[int]) -> Any:
    if isinstance(outline, list):
        return [filled_in(item, tensors, sizes) for item in outline]
    if not isinstance(outline, dict):
        return outline
    if "dims" not in outline:
        return next(sizes)
    shape = [next(sizes) for _ in range(outline["dims"])]
    if "dtype" not in outline:
        return next(tensors).expand(shape)
    strides, dtype = [next(sizes) for _ in shape], getattr(torch, outline["dtype"])
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
