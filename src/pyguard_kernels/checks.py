"""The `check_*` functions and `safe_cast`. Each check returns its first argument."""

from typing import Any, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from pyguard_kernels.diagnosis.evidence import FINITE, RANGE, WHOLE
from pyguard_kernels.runtime import arguments, backend, kinds
from pyguard_kernels.runtime.casts import cast_rule, numpy_dtype, refuse_dtype, torch_dtype
from pyguard_kernels.runtime.collections import enforce_finite_in
from pyguard_kernels.runtime.dispatch import enforce

T = TypeVar("T")


def check_index(
    t: T,
    n: int,
    *,
    ignore_index: int | None = None,
    allow_negative: bool = False,
    name: str = "tensor",
) -> T:
    """Every value is a whole number in `[0, n)`, or `[-n, n)`, or equals `ignore_index`."""
    if not is_dynamo_compiling() and backend.native.holds_labels(t, n, ignore_index):
        return t
    if type(n) is not int or n < 0:
        n = arguments.count(n, "check_index", "n")
    if ignore_index is not None and type(ignore_index) is not int:
        ignore_index = arguments.integer(ignore_index, "check_index", "ignore_index")
    if allow_negative:
        return enforce(t, (WHOLE, -n, n - 1, ignore_index, "check_index", name, "index", ""))
    return enforce(t, (WHOLE, 0, n - 1, ignore_index, "check_index", name, "class", ""))


def check_probability(t: T, *, name: str = "tensor") -> T:
    """Every value is in `[0, 1]`. NaN fails."""
    return enforce(t, (RANGE, 0, 1, None, "check_probability", name, "probability", ""))


def check_range(t: T, low: float, high: float, *, name: str = "tensor") -> T:
    """Every value is in `[low, high]`, compared exactly. NaN fails."""
    low, high = (
        arguments.real(low, "check_range", "low"),
        arguments.real(high, "check_range", "high"),
    )
    if low > high:
        raise ValueError(f"check_range: low ({low}) must not exceed high ({high})")
    return enforce(t, (RANGE, low, high, None, "check_range", name, "value", ""))


def check_finite(t: T, *, name: str = "tensor") -> T:
    """No value is NaN or Inf.

    Also takes a list, dict or iterator of tensors or (name, tensor) pairs, and reports the first
    bad one. Entries that are None, as unused gradients are, pass. An iterator is used up.
    """
    if isinstance(t, torch.Tensor) or kinds.is_array(t):
        return enforce(t, (FINITE, 0, 0, None, "check_finite", name, "value", ""))
    checked: T = enforce_finite_in(t, name)
    return checked


def check_dtype(t: T, *dtypes: Any, name: str = "tensor") -> T:
    """The dtype is one of `dtypes`. The error says what a cast to the first would lose."""
    kinds.require_tensor(t, "check_dtype", name, arrays=True)
    if not dtypes:
        raise TypeError("check_dtype: dtypes must name at least one dtype")
    wanted = [torch_dtype(dtype, "check_dtype", "dtypes") for dtype in dtypes]
    if torch_dtype(t.dtype, "check_dtype", name) not in wanted:  # type: ignore[attr-defined]
        refuse_dtype(t, wanted, "check_dtype", name)
    return t


def safe_cast(t: T, dtype: Any, *, name: str = "tensor") -> T:
    """`t.to(dtype)`, unless a value would wrap, be truncated to an integer or overflow to Inf."""
    kinds.require_tensor(t, "safe_cast", name, arrays=True)
    dtype = torch_dtype(dtype, "safe_cast", "dtype")
    checked: Any = enforce(t, cast_rule(dtype, "safe_cast", name))
    cast: T = (
        checked.to(dtype)
        if isinstance(t, torch.Tensor)
        else checked.astype(numpy_dtype(dtype), copy=False)
    )
    return cast
