"""Follows every `GradScaler`, of any subclass: its losses, its steps and its updates."""

import threading
from collections.abc import Iterator
from typing import Any

from torch.amp.grad_scaler import GradScaler
from torch.compiler import is_dynamo_compiling

from pyguard_kernels.runtime import gradients, kinds, steps, torch_private
from pyguard_kernels.runtime.hooks.patches import Function, Patch, Patches
from pyguard_kernels.runtime.ledger import ledger

_MAX_LOSSES = 16  # that are scaled before one backward pass


class _Thread(threading.local):
    method = ""  # the outermost of a scaler's that is running. A subclass calls its base's.


_thread = _Thread()
_in_graph: list[GradScaler | None] = [None]  # Dynamo can replay a store here, and into no set


def is_stepping() -> bool:
    """Whether an optimizer is being stepped by a scaler, whose own step has judged it."""
    return _thread.method == "step"


def overflow_is_expected() -> bool:
    """Whether this thread's gradients are scaled, and a lower scale may yet cure them."""
    scalers = [*ledger.current().progress.scalers, *filter(None, _in_graph)]
    return any(map(steps.can_back_off, scalers))


def _scale(original: Function, scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
    progress, outputs = ledger.current().progress, (*args, *kwargs.values())[0]
    is_real = not kinds.is_tracing() and not kinds.is_capturing()
    if ledger.guards and is_real and len(progress.scaled_losses) < _MAX_LOSSES:
        losses = outputs if isinstance(outputs, (list, tuple)) else [outputs]
        progress.scaled_losses += gradients.scan_losses(losses)
    return original(scaler, *args, **kwargs)


def _unscale(original: Function, scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
    """Followed only so that the scaler is known, if its loss was scaled before the block."""
    return original(scaler, *args, **kwargs)


def _step(original: Function, scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """The scaler may skip the optimizer, and the hook on it too."""
    if not steps.may_step(optimizer, scaler):
        ledger.current().progress.idle_scalers.add(scaler)
        return None
    return original(scaler, optimizer, *args, **kwargs)


def _update(original: Function, scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
    """A step that was dropped counts neither as an overflow nor towards the scale's growth."""
    is_idle = scaler in ledger.current().progress.idle_scalers
    if is_idle and not torch_private.is_mid_step(scaler) and not args and not kwargs:
        return None
    return original(scaler, *args, **kwargs)


def _followed(name: str, around: Function) -> Function:
    def follow(original: Function, scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
        if _thread.method == name or not patches.is_on:
            return original(scaler, *args, **kwargs)
        ledger.current().progress.scalers.add(scaler)
        outer, _thread.method = _thread.method, name
        try:
            return around(original, scaler, *args, **kwargs)
        finally:
            _thread.method = outer

    torch_private.never_compile(follow.__code__)
    untraced_follow = torch_private.untraced(follow)

    def wrap(original: Function) -> Function:
        def method(scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
            if not scaler.is_enabled():
                return original(scaler, *args, **kwargs)
            if not is_dynamo_compiling():
                return follow(original, scaler, *args, **kwargs)
            if name != "scale":
                return untraced_follow(original, scaler, *args, **kwargs)
            _in_graph[0] = scaler
            return original(scaler, *args, **kwargs)

        return method

    return wrap


def _with_later_classes(original: Function) -> Function:
    def initialize(scaler: GradScaler, *args: Any, **kwargs: Any) -> None:
        original(scaler, *args, **kwargs)
        with ledger.lock:
            if patches.is_on:
                patches.apply()  # its class may have been imported since

    return initialize


_WRAPPERS = {
    "scale": _followed("scale", _scale),
    "unscale_": _followed("unscale_", _unscale),
    "step": _followed("step", _step),
    "update": _followed("update", _update),
}


def _wanted() -> Iterator[Patch]:
    if not patches.is_on:
        _in_graph[0] = None
    yield Patch(GradScaler, "__init__", _with_later_classes)
    classes = [GradScaler]
    for kind in classes:
        classes += kind.__subclasses__()
        yield from (Patch(kind, name, _WRAPPERS[name]) for name in _WRAPPERS if name in vars(kind))


patches = Patches(_wanted)
