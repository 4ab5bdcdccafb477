"""Puts the table's rules in front of torch's kernels.

They are installed once and switched by `state.options`: removing one while another thread runs the
op would crash torch. No other op pays anything, as it would under a dispatch or function mode.
"""

import functools
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from pyguard_kernels.diagnosis.report import GuardError
from pyguard_kernels.guarding import state
from pyguard_kernels.guarding.eager import checked_call
from pyguard_kernels.guarding.errors import raise_if_context_is_dead
from pyguard_kernels.guarding.readable import is_readable
from pyguard_kernels.guarding.running import Overload, overloads
from pyguard_kernels.guarding.wrapped import handler_of
from pyguard_kernels.runtime import backend, checked, checkpoints, kinds, torch_private

_COMPOSITE = "CompositeImplicitAutograd"
_FUSING = state.GuardOptions(fuse=True, keep_compiled=False)
_own_code: set[int] = set()
_fuses = checkpoints.Choice(False)


@functools.cache
def install() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, overload in overloads().items():
            for key in (*keys_of(name), torch_private.ABOVE_AUTOGRAD):
                kernel: Any = torch.library.get_kernel(
                    f"aten::{name}", "CPU" if key == _COMPOSITE else key
                )
                if key == torch_private.ABOVE_AUTOGRAD:
                    override = _on_wrapped_tensors(overload, kernel.call_boxed)
                else:
                    override = _on_real_tensors(overload, kernel.call_boxed, key == _COMPOSITE)
                # A graph break can leave Dynamo watching for Python frames when torch calls the op.
                torch_private.never_compile(override.__code__)
                _own_code.add(id(override.__code__))
                library.impl(name, override, key, with_keyset=True, allow_override=True)
    return library


def keys_of(name: str) -> list[str]:
    """Any key but its own would break a composite op's autograd, or `torch.func`."""
    if torch_private.has_own_kernel(f"aten::{name}", _COMPOSITE):
        return [_COMPOSITE]
    devices = ["CPU", "CUDA"] if torch.backends.cuda.is_built() else ["CPU"]
    return [key for key in devices if torch_private.has_any_kernel(f"aten::{name}", key)]


def _on_real_tensors(
    overload: Overload, original: Callable[..., Any], is_composite: bool
) -> Callable[..., Any]:
    row, thread = overload.row, checked.thread
    can_check = _is_not_traced
    if is_composite:  # a sparse gradient is made by no kernel that could be checked instead
        can_check = _are_all_readable if row.is_backward else _is_seen_by_no_one

    def override(keys: Any, *args: Any, **kwargs: Any) -> Any:
        options = state.options
        fuses = row.can_fuse and _fuses.choose(state.wants_fusion(options))
        if fuses and options is None:  # a checkpoint is repeating a pass that the guard saw
            options = _FUSING
        if options is None or thread.is_checked or not can_check(args):
            return original(keys, *args, **kwargs)
        in_derivative = (
            torch_private.current_graph_task() >= 0
            and not row.checks_derivative
            and _called_by_autograd()
        )
        if (in_derivative or row.is_backward) and not state.has_stood_in:
            return original(keys, *args, **kwargs)
        if options.keep_compiled and state.is_left_alone(options):
            return original(keys, *args, **kwargs)
        thread.is_checked = row.covers_inner_ops  # for the ops that this one calls in turn
        try:
            kernel = partial(original, keys)
            return checked_call(overload, kernel, args, kwargs, fuses, in_derivative)
        except GuardError as error:
            error.__traceback__ = None  # the rule's frames would only bury the user's line
            raise
        except RuntimeError as error:
            raise_if_context_is_dead(error, overload.op)
            raise
        finally:
            thread.is_checked = False

    return override


def _on_wrapped_tensors(overload: Overload, original: Callable[..., Any]) -> Callable[..., Any]:
    thread = checked.thread

    def override(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if thread.is_checked or (handle := handler_of(overload, args, kwargs)) is None:
            return original(keys, *args, **kwargs)
        thread.is_checked = overload.row.covers_inner_ops
        try:
            return handle(partial(original, keys))
        finally:
            thread.is_checked = False

    return override


def _is_not_traced(args: tuple[Any, ...]) -> bool:
    return backend.native.is_plain(args[0]) or not kinds.is_tracing()


def _is_seen_by_no_one(args: tuple[Any, ...]) -> bool:
    """A composite op sits above modes and wrappers. With those, its inner ops do the checking."""
    return not torch_private.dispatch_mode_count() and _are_all_readable(args)


def _are_all_readable(args: tuple[Any, ...]) -> bool:
    for t in args:  # noqa: SIM110 (a generator would double the cost)
        if isinstance(t, torch.Tensor) and not is_readable(t):
            return False
    return True


def _called_by_autograd() -> bool:
    """Whether a derivative formula called the op, and not a hook or a custom Function."""
    caller = sys._getframe(1).f_back
    while caller is not None and id(caller.f_code) in _own_code:
        caller = caller.f_back
    return caller is None or caller.f_code is torch_private.ENGINE_CODE
