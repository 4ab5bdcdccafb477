"""Which values survive a cast, and the error for a tensor of the wrong dtype."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from pyguard_kernels.diagnosis.dtypes import explain_dtype
from pyguard_kernels.diagnosis.evidence import NO_OVERFLOW, WHOLE, Rule
from pyguard_kernels.runtime import kinds
from pyguard_kernels.runtime.failures import as_error
from pyguard_kernels.runtime.reading import describe_values, find_offenders
from pyguard_kernels.runtime.site import locate

# The largest doubles that do not round to Inf. Torch rounds to float32 on the way to a 16-bit
# type, so those two stop half a float32 step short of the halfway point.
_LARGEST_SURVIVOR = {
    torch.float16: float.fromhex("0x1.ffdffefffffffp+15"),
    torch.bfloat16: float.fromhex("0x1.fefffefffffffp+127"),
    torch.float32: float.fromhex("0x1.fffffefffffffp+127"),
    torch.float64: torch.finfo(torch.float64).max,
}
_BY_NAME = {kinds.dtype_name(dtype): dtype for dtype in kinds.FLOATS + kinds.INTEGERS}


def torch_dtype(dtype: Any, op: str, name: str) -> torch.dtype:
    """Torch's dtype for a torch or NumPy one."""
    if isinstance(dtype, torch.dtype):
        key = kinds.dtype_name(dtype)
    else:
        is_numpy = (
            type(dtype).__module__.startswith("numpy")
            or getattr(dtype, "__module__", "") == "numpy"
        )
        key = getattr(dtype, "__name__", None) or getattr(dtype, "name", "") if is_numpy else ""
        key = key.removesuffix("_")
    if key not in _BY_NAME:
        raise TypeError(
            f"{op}: {name} must be a bool, integer or 16- to 64-bit float dtype, not {dtype!r}"
        )
    return _BY_NAME[key]


def numpy_dtype(dtype: torch.dtype) -> str:
    if dtype == torch.bfloat16:
        raise TypeError("safe_cast: dtype is bfloat16, which NumPy does not have")
    return kinds.dtype_name(dtype)


def cast_rule(dtype: torch.dtype, op: str, name: str) -> Rule:
    origin = kinds.dtype_name(dtype)
    if dtype.is_floating_point:
        limit = _LARGEST_SURVIVOR[dtype]
        return Rule(NO_OVERFLOW, -limit, limit, None, op, name, "cast", origin)
    low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return Rule(WHOLE, low, high, None, op, name, "cast", origin)


def refuse_dtype(
    t: Any, wanted: Sequence[torch.dtype], op: str, name: str, ids: Rule | None = None
) -> NoReturn:
    """Raises the GuardError for a wrong dtype. `ids` is the rule that class ids must also meet."""
    rule = cast_rule(wanted[0], op, name)
    has_values = not kinds.is_tracing() and not (isinstance(t, torch.Tensor) and t.is_meta)
    lost = find_offenders(t, rule) if has_values else None
    report = explain_dtype(
        rule,
        kinds.dtype_name(torch_dtype(t.dtype, op, name)),
        [kinds.dtype_name(dtype) for dtype in wanted],
        everything=describe_values(t) if has_values else None,
        lost=lost,
        bad_ids=(ids, facts) if has_values and ids and (facts := find_offenders(t, ids)) else None,
        where=locate(),
    )
    raise as_error([report])
