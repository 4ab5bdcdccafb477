"""One call of a guarded op: what a rule uses to check its arguments and to run it."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyguard_kernels.diagnosis.evidence import RANGE, WHOLE, Facts, Role, Rule, RuleFields, Where
from pyguard_kernels.diagnosis.report import GuardError, Report
from pyguard_kernels.guarding.errors import also
from pyguard_kernels.ops.stand_ins import clamped, zeroed_outside
from pyguard_kernels.runtime import backend, pending
from pyguard_kernels.runtime.casts import refuse_dtype
from pyguard_kernels.runtime.dispatch import verify
from pyguard_kernels.runtime.failures import explained

Explain = Callable[[Rule, Facts, Where], Report | None]

INDEX_DTYPES = (torch.int64, torch.int32)
_FINE = -(2**63)


class Pending(enum.Enum):
    """What an op does in a deferred block, where a CUDA verdict is not known yet."""

    GOES_ON = "goes on"  # with valid stand-ins, and backward does too
    WAITS = "waits"  # and goes on with stand-ins if the failure is held for other ranks
    RAISES = "waits, raises alone"  # no stand-in would get it safely through backward


@dataclass(frozen=True, eq=False)
class Options:
    fuse: bool


@dataclass(frozen=True)
class Kernel:
    """Torch's own kernel for one overload on one device."""

    op: str  # as the user writes it
    call: Callable[..., Any]
    pending: Pending
    in_place: bool
    cpu_error: type  # what it raises for a bad value in a CPU tensor


class Call:
    __slots__ = ("_diagnose", "_kernel", "_keys", "_skipped", "in_derivative", "op", "options")

    def __init__(self, kernel: Kernel, keys: Any, options: Options, in_derivative: bool) -> None:
        self._kernel, self._keys, self.in_derivative = kernel, keys, in_derivative
        self.op, self.options = kernel.op, options
        self._skipped = False
        self._diagnose: Callable[[], None] | None = None

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Calls torch's kernel."""
        if self._skipped:
            return args[0]
        try:
            return self._kernel.call(self._keys, *args, **kwargs)
        except (RuntimeError, IndexError, ValueError) as refusal:
            try:
                if self._diagnose:
                    self._diagnose()
            except GuardError as error:
                raise also(type(refusal), error) from None
            raise

    def if_refused(self, diagnose: Callable[[], None]) -> None:
        """Leaves a dtype or shape for torch to judge. If it refuses, `diagnose` may say more."""
        self._diagnose = diagnose

    def accepts(self, t: Tensor, rule: RuleFields, has_stand_in: bool = True) -> bool:
        """Checks `t`. If that neither raises nor gives True, the rule must use a stand-in."""
        if self.in_derivative:  # forward checked it, but autograd saved no stand-in
            return False
        kernel = self._kernel
        waits = kernel.pending is not Pending.GOES_ON or not has_stand_in
        try:
            if verify(t, rule, waits)[1]:
                return True
            if waits and not backend.native.is_capturing():  # the failure is held for other ranks
                self._skipped = kernel.in_place
                is_stuck = kernel.pending is Pending.RAISES or not has_stand_in
                if is_stuck and not self._skipped and (held := pending.ledger.collect(agree=False)):
                    raise held
        except GuardError as error:
            raise self.as_torch_would(error, t) from error.__cause__
        return False

    def accepts_worded(self, t: Tensor, rule: RuleFields, explain: Explain) -> bool:
        """As `accepts`, with a report that `explain` writes."""
        return self.accepts(t, explained(rule, explain))

    def accepts_where(self, bad: Tensor, values: Tensor, name: str, explain: Explain) -> bool:
        """As `accepts`, for a rule that is not element-wise: `values` fail where `bad` is set."""
        offenders = values.long().clamp(min=_FINE + 1).where(bad, _FINE)
        return self.accepts_worded(
            offenders, (WHOLE, 1, 0, _FINE, self.op, name, "value", ""), explain
        )

    def ids(
        self, t: Tensor, low: int, high: int, name: str, role: Role = "index", origin: str = ""
    ) -> Tensor:
        """`t` if every id is in `low..high`, and otherwise its stand-in."""
        rule = WHOLE, low, high, None, self.op, name, role, origin
        if t.dtype not in INDEX_DTYPES:
            self.if_refused(lambda: refuse_dtype(t, [torch.int64], self.op, name, Rule(*rule)))
            return t
        return t if self.accepts(t, rule, low <= high) else clamped(t, low, high)

    def within(self, t: Tensor, high: float, name: str, role: Role = "value") -> Tensor:
        """`t` if every value is in `[0, high]`, and otherwise its stand-in."""
        if t.is_complex() or self.accepts(t, (RANGE, 0, high, None, self.op, name, role, "")):
            return t
        return zeroed_outside(t, high)

    def as_torch_would(self, error: GuardError, t: Tensor) -> GuardError:
        is_ours = error.report is not None and error.report.op == self.op
        return also(self._kernel.cpu_error if t.is_cpu and is_ours else GuardError, error)
