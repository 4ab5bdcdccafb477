"""What the fused losses share: their arguments, and the dtypes that they work in."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pyguard_kernels.runtime import kinds, torch_private

REDUCTIONS = ("none", "mean", "sum")  # in the order of csrc/core/loss.h
UNREDUCED, MEAN, SUMMED = range(3)

new_empty = Tensor.new_empty  # not the method of that name, which MONAI's MetaTensor replaces


def reduction_name(op: str, reduction: str, size_average: bool | None, reduce: bool | None) -> str:
    if size_average is not None or reduce is not None:
        return str(torch_private.legacy_reduction(size_average, reduce))
    if reduction not in REDUCTIONS:
        raise ValueError(f"{op}: reduction must be 'none', 'mean' or 'sum', not {reduction!r}")
    return reduction


def require_tensors(op: str, **tensors: Any) -> None:
    """`input` and `target` must be tensors, the others may be None, and all share a device."""
    input = tensors["input"]
    for name, t in tensors.items():
        if t is not None or name in ("input", "target"):
            kinds.require_tensor(t, op, name)
            if t.device != input.device:
                raise ValueError(f"{op}: {name} is on {t.device}, but input is on {input.device}")


def autocast_dtype(input: Tensor, dtype: torch.dtype) -> torch.dtype:
    """The dtype of a loss that would be `dtype` without autocast."""
    if dtype.itemsize == 2 and not input.is_meta and torch.is_autocast_enabled(input.device.type):
        return torch.float32
    return dtype


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype == torch.float64 else torch.float32


def class_weights(weight: Tensor | None, input: Tensor) -> Tensor | None:
    """As the kernels read them."""
    return weight if weight is None else weight.to(real_dtype(input.dtype)).contiguous()


def class_numbers(input: Tensor) -> Tensor:
    """0, 1, ... along the class dimension of `input`."""
    numbers = torch.arange(input.size()[1], dtype=torch.int32, device=input.device)
    return numbers.view(-1, *[1] * (input.dim() - 2))


def lender(input: Tensor) -> Callable[[int], Tensor]:
    """Gives a CUDA call the doubles that it works in."""
    return lambda count: new_empty(input, (count,), dtype=torch.float64)
