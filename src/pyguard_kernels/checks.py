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
    """Checks that every value of `t` is a whole number from 0 to `n - 1`, and returns `t`.

    Use it on labels, token ids or indices before they reach a CUDA op. `t` is a tensor or a NumPy
    array. A value equal to `ignore_index` passes, and with `allow_negative` so do `-n` to -1.
    Any other value raises `GuardError`, whose message calls the tensor `name`.

    >>> labels = torch.tensor([0, 2, 255])
    >>> pg.check_index(labels, 3, ignore_index=255) is labels
    True
    >>> pg.check_index(labels, 3, name="labels")
    Traceback (most recent call last):
    pyguard_kernels.GuardError: check_index: 1 of 3 labels values is not a class in 0..2
    ...
      found:   labels[2] = 255
      help: 255 is the usual void label. Pass ignore_index=255.
    ...
    """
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
    """Checks that every value of `t` is between 0 and 1, both included, and returns `t`.

    `t` is a tensor or a NumPy array. Any other value, NaN too, raises `GuardError`, whose message
    calls the tensor `name`. It does not check that the values add up to 1.

    >>> pg.check_probability(torch.tensor([0.0, 0.5, 1.0]))
    tensor([0.0000, 0.5000, 1.0000])
    >>> pg.check_probability(torch.tensor([0.5, 1.5]), name="scores")
    Traceback (most recent call last):
    pyguard_kernels.GuardError: check_probability: 1 of 2 scores values is not in [0, 1]
    ...
    """
    return enforce(t, (RANGE, 0, 1, None, "check_probability", name, "probability", ""))


def check_range(t: T, low: float, high: float, *, name: str = "tensor") -> T:
    """Checks that every value of `t` is between `low` and `high`, both included, and returns `t`.

    `t` is a tensor or a NumPy array. Any other value, NaN too, raises `GuardError`, whose message
    calls the tensor `name`. The bounds are not rounded to the tensor's dtype, so float32's nearest
    value to 0.1 is above `high=0.1`.

    >>> image = torch.tensor([0.0, 255.0])
    >>> pg.check_range(image, 0, 255) is image
    True
    >>> pg.check_range(image, -1, 1, name="image")
    Traceback (most recent call last):
    pyguard_kernels.GuardError: check_range: 1 of 2 image values is not in [-1, 1]
    ...
    """
    low, high = (
        arguments.real(low, "check_range", "low"),
        arguments.real(high, "check_range", "high"),
    )
    if low > high:
        raise ValueError(f"check_range: low ({low}) must not exceed high ({high})")
    return enforce(t, (RANGE, low, high, None, "check_range", name, "value", ""))


def check_finite(t: T, *, name: str = "tensor") -> T:
    """Checks that `t` holds no NaN or Inf, and returns `t`.

    `t` is a tensor or a NumPy array, which the message of a `GuardError` calls `name`. It may also
    be a list, dict or iterator of tensors or of (name, tensor) pairs, and the first bad one is
    then reported. Entries that are None, as unused gradients are, pass. An iterator is used up.

    >>> model = torch.nn.Linear(2, 1)
    >>> _ = pg.check_finite(model.named_parameters())
    >>> model(torch.tensor([1.0, torch.nan])).backward()
    >>> pg.check_finite({name: p.grad for name, p in model.named_parameters()})
    Traceback (most recent call last):
    pyguard_kernels.GuardError: check_finite: 1 of 2 weight values is not finite (1 NaN)
    ...
    """
    if isinstance(t, torch.Tensor) or kinds.is_array(t):
        return enforce(t, (FINITE, 0, 0, None, "check_finite", name, "value", ""))
    checked: T = enforce_finite_in(t, name)
    return checked


def check_dtype(t: T, *dtypes: Any, name: str = "tensor") -> T:
    """Checks that the dtype of `t` is one of `dtypes`, and returns `t`.

    `t` is a tensor or a NumPy array. Another dtype raises `GuardError`, whose message calls the
    tensor `name` and says what a cast to the first of `dtypes` would lose.

    >>> pg.check_dtype(torch.tensor([1, 2]), torch.int64, torch.int32)
    tensor([1, 2])
    >>> pg.check_dtype(torch.tensor([1.0, 1.5]), torch.int64, name="mask")
    Traceback (most recent call last):
    pyguard_kernels.GuardError: check_dtype: mask has dtype float32, expected int64
    ...
      help: a cast to int64 would change 1 of the 2 values.
    ...
    """
    kinds.require_tensor(t, "check_dtype", name, arrays=True)
    if not dtypes:
        raise TypeError("check_dtype: dtypes must name at least one dtype")
    wanted = [torch_dtype(dtype, "check_dtype", "dtypes") for dtype in dtypes]
    if torch_dtype(t.dtype, "check_dtype", name) not in wanted:  # type: ignore[attr-defined]
        refuse_dtype(t, wanted, "check_dtype", name)
    return t


def safe_cast(t: T, dtype: Any, *, name: str = "tensor") -> T:
    """Returns `t.to(dtype)`, after checking that the new dtype can hold every value.

    `t` is a tensor or a NumPy array. A value that would wrap round, lose its fraction to an integer
    dtype or overflow to Inf raises `GuardError`, whose message calls the tensor `name`. Rounding to
    a narrower float is allowed.

    >>> pg.safe_cast(torch.tensor([3, 255]), torch.uint8)
    tensor([  3, 255], dtype=torch.uint8)
    >>> pg.safe_cast(torch.tensor([3, 300]), torch.uint8, name="ids")
    Traceback (most recent call last):
    pyguard_kernels.GuardError: safe_cast: 1 of 2 ids values would not survive a cast to uint8
    ...
    """
    kinds.require_tensor(t, "safe_cast", name, arrays=True)
    dtype = torch_dtype(dtype, "safe_cast", "dtype")
    checked: Any = enforce(t, cast_rule(dtype, "safe_cast", name))
    cast: T = (
        checked.to(dtype)
        if isinstance(t, torch.Tensor)
        else checked.astype(numpy_dtype(dtype), copy=False)
    )
    return cast
