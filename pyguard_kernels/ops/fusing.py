"""What the fused losses share: when the kernels can take a call, and in which dtypes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pyguard_kernels.runtime import backend, kinds, torch_private

REDUCTIONS = ("none", "mean", "sum")  # in the order of csrc/core/loss.h
UNREDUCED = 0

EAGER, REGISTERED, PORTABLE = range(3)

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


def route(input: Tensor, *others: Tensor | None) -> int:
    """EAGER calls the kernels, REGISTERED does so through torch.ops, and PORTABLE calls torch.

    The kernels differentiate with respect to `input` alone, and only in reverse mode.
    """
    if input.numel() == 0 or torch_private.is_in_forward_ad():
        return PORTABLE
    eager = not is_dynamo_compiling() and backend.native.is_plain(input)
    for t in others:
        if t is not None:
            if t.requires_grad:
                return PORTABLE
            eager = eager and backend.native.is_plain(t)
    if eager:
        return EAGER
    if torch_private.are_transforms_active() or any(map(kinds.is_dtensor, (input, *others))):
        return PORTABLE
    return REGISTERED if kinds.has_kernels(input.device.type) else PORTABLE


def autocast_dtype(input: Tensor, dtype: torch.dtype) -> torch.dtype:
    """The dtype of a loss that would be `dtype` without autocast."""
    if dtype.itemsize == 2 and not input.is_meta and torch.is_autocast_enabled(input.device.type):
        return torch.float32
    return dtype


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype == torch.float64 else torch.float32


def new_partials(input: Tensor) -> Tensor | None:
    size = backend.native.partials_size(input)
    return new_empty(input, (size,), dtype=torch.float64) if size else None


def is_unservable(error: Exception) -> bool:
    """Whether the kernels refused a call that the portable form can take."""
    native = backend.native
    if isinstance(error, native.Unserved):
        kinds.warn_unserved(str(error))
    return isinstance(error, (native.Unserved, native.Unreadable, native.TooManyDims))


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its preamble for `torch.func`, which `route` has ruled out."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply


def needs_torch_backward(upstream: Tensor) -> bool:
    """Whether the gradient is to be differentiated again, or is batched by `vmap`."""
    return (
        torch.is_grad_enabled()
        or torch_private.are_transforms_active()
        or torch_private.is_batched_by_autograd(upstream)
    )


def torch_gradient(loss_of: Callable[[Tensor], Tensor], input: Tensor, upstream: Tensor) -> Tensor:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(input.device.type, enabled=False):
        input = input.view_as(input)  # or its hooks would run here, and again in the outer pass
        loss = loss_of(input)
    return torch.autograd.grad(loss, input, upstream.to(loss.dtype), create_graph=create_graph)[0]
