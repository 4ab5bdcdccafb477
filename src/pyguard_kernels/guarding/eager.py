"""One call of a guarded op on real tensors: checks it, and runs torch's kernel."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from pyguard_kernels.diagnosis.report import GuardError
from pyguard_kernels.guarding import state
from pyguard_kernels.guarding.call import Call
from pyguard_kernels.guarding.errors import also, class_raised_by
from pyguard_kernels.guarding.rules import class_losses
from pyguard_kernels.guarding.running import Overload, by_place, run_standing_in, run_with


def checked_call(
    overload: Overload,
    kernel: Callable[..., Any],
    args: tuple[Any, ...],
    options: dict[str, Any],
    fuses: bool,
    in_derivative: bool,
) -> Any:
    row, call = overload.row, Call(overload.op, overload.waits)
    if in_derivative:
        call.in_derivative = True
    if fuses and class_losses.can_fuse(*args):
        call.is_fused = True
    written = options if row.as_written is None else overload.as_written(args, options)
    try:
        stand_ins = row.rule.check(call, *args, **written)
        if call.is_fused:
            return class_losses.fused(*args)
    except GuardError as error:
        if error.report is None or error.report.op != call.op or not _is_on_cpu(args):
            raise
        kind = row.cpu_error or class_raised_by(kernel, args, options, overload.in_place)
        raise also(kind, error) from error.__cause__
    try:
        if stand_ins is None:
            result = kernel(*args, **options)
        elif in_derivative:
            return run_with(kernel, {**by_place(args, options), **stand_ins}, options)
        else:
            state.has_stood_in = True
            given = by_place(args, written)
            result = run_standing_in(overload, kernel, given, stand_ins, options, call.poison)
    except (RuntimeError, IndexError, ValueError) as refusal:
        try:
            if call.diagnose:
                call.diagnose()
        except GuardError as error:
            raise also(type(refusal), error) from None
        raise
    if call.afterwards:
        call.afterwards(result)
    return result


def _is_on_cpu(args: tuple[Any, ...]) -> bool:
    return next(t for t in args if isinstance(t, Tensor)).is_cpu
