"""One call of a guarded op: what a rule uses to check its arguments."""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from pyguard_kernels.diagnosis.evidence import RANGE, WHOLE, Facts, Role, Rule, Where
from pyguard_kernels.diagnosis.report import Report
from pyguard_kernels.diagnosis.structure import explain_no_choice
from pyguard_kernels.ops.stand_ins import clamped, zeroed_outside
from pyguard_kernels.runtime import backend, pending
from pyguard_kernels.runtime.casts import refuse_dtype
from pyguard_kernels.runtime.dispatch import enforce_with_verdict
from pyguard_kernels.runtime.failures import as_error, explained, renamed
from pyguard_kernels.runtime.site import locate

Explain = Callable[[Rule, Facts, Where], Report | None]

INDEX_DTYPES = (torch.int64, torch.int32)
_FINE = -(2**63)
_built_once = functools.lru_cache(maxsize=1024, typed=True)(Rule)


class Call:
    in_derivative = False  # forward has checked the values, but autograd saved no stand-in
    is_shard = False  # the tensors to check are this rank's part of larger ones
    is_fused = False  # the kernel that will run checks the values itself
    # Torch judges dtypes and shapes. If it refuses the call, this may raise a better error.
    diagnose: Callable[[], None] | None = None
    # A rule may find with its check whether a reduced loss is spoiled: this is then -0.0 or NaN.
    poison: Tensor | None = None
    afterwards: Callable[[Any], None] | None = None  # is shown the kernel's result

    def __init__(self, op: str, waits: bool) -> None:
        self.op, self._waits = op, waits

    def accepts(self, t: Tensor, rule: Rule) -> bool:
        """Checks `t`. If that neither raises nor gives True, the rule must give a stand-in."""
        if self.in_derivative:
            return False
        if self.is_shard:
            rule = renamed(rule, f"{rule.name} (local shard)")
        return enforce_with_verdict(t, rule, self._waits)[1]

    def accepts_worded(self, t: Tensor, rule: Rule, explain: Explain) -> bool:
        """As `accepts`, with a report that `explain` writes."""
        return self.accepts(t, explained(rule, explain))

    def accepts_where(self, bad: Tensor, values: Tensor, name: str, explain: Explain) -> bool:
        """As `accepts`, for a rule that is not element-wise: `values` fail where `bad` is set."""
        offenders = values.long().clamp(min=_FINE + 1).where(bad, _FINE)
        return self.accepts_worded(offenders, Rule(WHOLE, 1, 0, _FINE, self.op, name), explain)

    def ids(self, t: Tensor, low: int, high: int, name: str, role: Role, origin: str) -> Tensor:
        """`t` if every id is in `low..high`, and otherwise its stand-in."""
        rule = _built_once(WHOLE, low, high, None, self.op, name, role, origin)
        if t.dtype not in INDEX_DTYPES:
            self.diagnose = lambda: refuse_dtype(t, [torch.int64], self.op, name, rule)
            return t
        if low > high:
            self.require_empty(t, rule)
            return t
        if self.accepts(t, rule):
            return t
        if self.in_derivative and low == 0:  # index_fill's hands its negative ids to index_select
            t = t.where(t >= 0, t + (high + 1)) if self.op == "index_select" else t
        return clamped(t, low, high)

    def require_empty(self, t: Tensor, rule: Rule) -> None:
        """With no valid value there is no stand-in, so this raises at once in every mode."""
        if t.numel():
            if not backend.native.is_capturing():
                enforce_with_verdict(t, rule, wait=True)
            pending.raise_held()
            raise as_error([explain_no_choice(rule, t.numel(), locate())])

    def within(self, t: Tensor, high: float, name: str, role: Role = "value") -> Tensor:
        """`t` if every value is in `[0, high]`, and otherwise its stand-in."""
        return t if self.is_within(t, high, name, role) else zeroed_outside(t, high)

    def is_within(self, t: Tensor, high: float, name: str, role: Role) -> bool:
        return self.accepts(
            as_computed_with(t), _built_once(RANGE, 0, high, None, self.op, name, role)
        )


def as_computed_with(t: Tensor) -> Tensor:
    """`t` as torch's arithmetic reads it: after `set_flush_denormal`, a denormal is 0."""
    flushes_denormals = sys.float_info.min / 2 == 0
    return t * 1 if flushes_denormals and t.is_cpu and t.is_floating_point() else t


def frame_running(function: Callable[..., Any]) -> FrameType | None:
    """Some of torch's Python functions reshape an argument or split it between two ops."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not function.__code__:
        frame = frame.f_back
    return frame
