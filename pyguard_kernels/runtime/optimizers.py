"""Makes every optimizer step a sync point, so that a pending failure cannot reach the weights."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch.amp.grad_scaler import GradScaler
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from pyguard_kernels.runtime import torch_private

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class StepGate:
    def __init__(self, sync_point: Callable[[], None]) -> None:
        self._sync_point = sync_point
        self._hook: RemovableHandle | None = None
        self._untraced_hook = torch_private.untraced(lambda *args: self._before_step(*args))
        self._patches: dict[str, tuple[Any, Any]] = {}  # GradScaler's method, and ours around it
        self._scalers: weakref.WeakSet[GradScaler] = weakref.WeakSet()

    def install(self) -> None:
        if self._hook is not None:
            return
        self._hook = register_optimizer_step_pre_hook(self._untraced_hook)
        self._patch("unscale_", flushes=False)
        # The scaler may skip the optimizer, and its hook with it.
        self._patch("step", flushes=True)

    def remove(self) -> None:
        if self._hook is None:
            return
        self._hook.remove()
        self._hook = None
        self._scalers.clear()
        for name, (original, wrapper) in self._patches.items():
            if getattr(GradScaler, name) is wrapper:  # else someone has wrapped ours since
                setattr(GradScaler, name, original)

    def forget_skipped_step(self) -> None:
        """A scaler that believes it has unscaled would apply the next gradients still scaled."""
        for scaler in list(self._scalers):
            if scaler.is_enabled() and torch_private.is_mid_step(scaler):
                scaler.update(scaler.get_scale())

    def _patch(self, name: str, flushes: bool) -> None:
        original = getattr(GradScaler, name)

        @functools.wraps(original)
        def wrapper(scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
            self._scalers.add(scaler)
            if flushes:
                self._sync_point()
            return original(scaler, *args, **kwargs)

        self._patches[name] = original, wrapper
        setattr(GradScaler, name, wrapper)

    def _before_step(
        self, optimizer: object, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments:
        self._sync_point()
        # A closure runs after this hook, and before the update. args[0] is the optimizer.
        if callable(kwargs.get("closure")):
            kwargs = {**kwargs, "closure": self._gated(kwargs["closure"])}
        elif len(args) > 1 and callable(args[1]):
            args = (args[0], self._gated(args[1]), *args[2:])
        return args, kwargs

    def _gated(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        def gated_closure(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            self._sync_point()
            return loss

        return gated_closure
