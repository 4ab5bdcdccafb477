"""Copies a model's buffers before it runs, and keeps a failed batch's out of its checkpoints."""

import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from pyguard_kernels.diagnosis.report import GuardError
from pyguard_kernels.runtime import (
    attribution,
    kinds,
    omissions,
    recovery,
    sync_points,
    torch_private,
)
from pyguard_kernels.runtime.accounts import Mode
from pyguard_kernels.runtime.buffers import Buffer, buffers_in
from pyguard_kernels.runtime.hooks.patches import Function, Patch, Patches
from pyguard_kernels.runtime.ledger import ledger


class _Thread(threading.local):
    is_inside = False  # an outer call has seen to this module


_thread = _Thread()


def is_inside_a_call() -> bool:
    return _thread.is_inside


def _is_real() -> bool:
    return not (
        kinds.is_tracing()
        or torch_private.is_faking()
        or torch_private.are_transforms_active()
        or kinds.is_capturing()
    )


def before_call(called: object, buffers: Callable[[], Iterable[Buffer]]) -> None:
    """`called` is an outermost module, or a compiled graph outside any module."""
    account = ledger.current()
    if account.mode is Mode.AT_ONCE or not _is_real():
        return
    module = called if isinstance(called, Module) else None
    if module is not None and torch_private.is_replica(module):
        return
    if torch_private.current_graph_task() < 0:  # else a checkpoint is running it once more
        account.expect_update_by_hand(False)
        if account.skipper:
            account.skipper.saw_call(module)
            if module is None or _has_parameters(module):
                trains = attribution.before_call(account, module)
                omissions.before_call(account, called, trains)
        if (spoiled := account.progress.spoiled) and (module is None or _has_parameters(module)):
            spoiled.nodes = range(0)  # a new forward pass begins
    if module is None or module.training or torch.is_grad_enabled():
        account.progress.buffers.take(called, buffers)


def _has_parameters(module: Module) -> bool:
    return next(module.parameters(), None) is not None


def _enter(module: Module) -> None:
    before_call(module, lambda: buffers_in(module))


def _restore() -> None:
    """An error that a helper thread raised has come up through the module."""
    if (account := ledger.current()).mode is Mode.DEFERRED:
        recovery.restore_buffers(account)


def _if_outermost(before: Callable[[Module], None], method: Function) -> Function:
    """A module passes these calls on to its children, which `before` has then seen to."""

    def wrapper(module: Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or _thread.is_inside:
            return method(module, *args, **kwargs)
        _thread.is_inside = True
        try:
            before(module)
            return method(module, *args, **kwargs)
        except GuardError:
            _restore()
            raise
        finally:
            _thread.is_inside = False

    # Inside a compiled function Dynamo is to compile the module's code, and none of ours.
    torch_private.never_compile(wrapper.__code__, callees=False)
    return wrapper


def _mend(_: Module) -> None:
    account = ledger.current()
    if account.mode is Mode.AT_ONCE or not account.progress.buffers.step.copies or not _is_real():
        return
    if ledger.has_unread():
        sync_points.mend(account)
    if account.progress.bad_loss:
        recovery.restore_nonfinite_buffers(account)
    recovery.fail_spoiled_buffers(account)


def _forgetting_first(load: Function) -> Function:
    def load_module(module: Module, /, *args: Any, **kwargs: Any) -> Any:
        _mend(module)
        ledger.current().progress.buffers.forget(module)
        return load(module, *args, **kwargs)

    return load_module


_copying_buffers = partial(_if_outermost, _enter)
_mending_first = partial(_if_outermost, _mend)


def _wanted() -> list[Patch]:
    for own in _enter, _mend, _restore:
        torch_private.never_compile(own.__code__)
    return [
        Patch(Module, "__call__", _copying_buffers),
        Patch(Module, "state_dict", _mending_first),
        Patch(Module, "__getstate__", _mending_first),
        Patch(Module, "load_state_dict", _forgetting_first),
    ]


patches = Patches(_wanted)
