"""Puts the table's rules in front of torch's kernels.

They are installed once and switched by `options`: removing one while another thread runs the op
would crash torch. No other op pays anything, as it would under a dispatch or function mode.
"""

import functools
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch

from pyguard_kernels.diagnosis.report import GuardError
from pyguard_kernels.guarding.call import Call, Kernel, Options, Pending
from pyguard_kernels.guarding.errors import raise_if_context_is_dead
from pyguard_kernels.guarding.readable import is_readable
from pyguard_kernels.guarding.table import TABLE, Guarded
from pyguard_kernels.runtime import backend, kinds, pending, torch_private

options: Options | None = None  # None while the guard is off

_COMPOSITE = "CompositeImplicitAutograd"


class _Thread(threading.local):
    in_guarded_op = False  # the ops that it calls in turn are not checked again


_thread = _Thread()


@functools.cache
def install() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for row in TABLE:
            for name in row.overloads:
                for key in keys_of(name):
                    override = _override(row, _kernel(row, name, key), key == _COMPOSITE)
                    library.impl(name, override, key, with_keyset=True, allow_override=True)
    return library


def keys_of(name: str) -> list[str]:
    """Any key but its own would break a composite op's autograd, or `torch.func`."""
    if torch_private.has_own_kernel(f"aten::{name}", _COMPOSITE):
        return [_COMPOSITE]
    devices = ["CPU", "CUDA"] if torch.backends.cuda.is_built() else ["CPU"]
    return [key for key in devices if torch_private.has_any_kernel(f"aten::{name}", key)]


def _kernel(row: Guarded, name: str, key: str) -> Kernel:
    packet, _, overload = name.partition(".")
    schema = torch_private.schema_of(f"aten::{packet}", overload)
    original: Any = torch.library.get_kernel(f"aten::{name}", "CPU" if key == _COMPOSITE else key)
    writes = schema.is_mutable and row.pending is Pending.GOES_ON
    return Kernel(
        row.written_as or packet,
        original.call_boxed,
        Pending.WAITS if writes else row.pending,
        in_place=packet.endswith("_"),
        cpu_error=row.cpu_error,
    )


def _override(row: Guarded, kernel: Kernel, is_composite: bool) -> Callable[..., Any]:
    rule, original = row.rule, kernel.call
    can_check = _are_all_readable if is_composite else _is_not_traced

    def override(keys: Any, *args: Any, **kwargs: Any) -> Any:
        in_force = options
        if in_force is None or _thread.in_guarded_op or not can_check(args):
            return original(keys, *args, **kwargs)
        in_derivative = torch_private.current_graph_task() >= 0 and _called_by_autograd()
        if pending.ledger.is_idle() if in_derivative else row.only_in_derivative:
            return original(keys, *args, **kwargs)
        _thread.in_guarded_op = row.covers_inner_ops
        try:
            return rule(Call(kernel, keys, in_force, in_derivative), *args, **kwargs)
        except GuardError as error:
            error.__traceback__ = None  # the rule's frames would only bury the user's line
            raise
        except RuntimeError as error:
            raise_if_context_is_dead(error, kernel.op)
            raise
        finally:
            _thread.in_guarded_op = False

    # A graph break can leave Dynamo watching for Python frames when torch calls the op.
    torch_private.never_compile(override.__code__)
    return override


def _is_not_traced(args: tuple[Any, ...]) -> bool:
    return backend.native.is_plain(args[0]) or not kinds.is_tracing()


def _are_all_readable(args: tuple[Any, ...]) -> bool:
    """A composite op sits above modes and wrappers. With those, its inner ops do the checking."""
    if torch_private.dispatch_mode_count():
        return False
    for t in args:  # noqa: SIM110 (a generator would double the cost)
        if isinstance(t, torch.Tensor) and not is_readable(t):
            return False
    return True


def _called_by_autograd() -> bool:
    """Whether a derivative formula called the op, and not a hook or a custom Function."""
    caller = sys._getframe(1).f_back
    return caller is None or caller.f_code is torch_private.ENGINE_CODE
