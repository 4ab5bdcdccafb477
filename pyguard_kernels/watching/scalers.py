"""Whether a `GradScaler` expects the gradients to overflow now and then."""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from torch.amp.grad_scaler import GradScaler
from torch.compiler import is_dynamo_compiling

from pyguard_kernels.guarding.patching import replaced, shared

# The scale halves at each bad step. This far down, it is not what overflows.
_HOPELESS_SCALE = 2.0**-14

_in_use: weakref.WeakSet[GradScaler] = weakref.WeakSet()
_in_graph: list[GradScaler | None] = [None]  # Dynamo can replay a store here, and not one above


def overflow_is_expected() -> bool:
    return any(scaler.get_scale() > _HOPELESS_SCALE for scaler in [*_in_use, *_in_graph] if scaler)


@shared
def noting_scalers() -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(_in_use.clear)
        stack.callback(_in_graph.__setitem__, 0, None)
        for kind in (GradScaler, *GradScaler.__subclasses__()):
            if scale := vars(kind).get("scale"):
                stack.enter_context(replaced(kind, "scale", _noting(scale)))
        yield


def _noting(scale: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(scale)
    def noting_scale(scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
        if scaler.is_enabled() and is_dynamo_compiling():
            _in_graph[0] = scaler
        elif scaler.is_enabled():
            _in_use.add(scaler)
        return scale(scaler, *args, **kwargs)

    return noting_scale
