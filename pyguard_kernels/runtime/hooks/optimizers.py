"""Makes every optimizer step a sync point."""

from collections.abc import Callable
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from pyguard_kernels.runtime import steps, torch_private
from pyguard_kernels.runtime.hooks import scalers

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class StepHook:
    def __init__(self, when_read: Callable[[], None]) -> None:
        self._when_read = when_read
        self._handle: RemovableHandle | None = None
        self._hook = torch_private.untraced(lambda *args: self._before_step(*args))
        self._running = 0

    def set(self, is_on: bool) -> None:
        if is_on and self._handle is None:
            self._handle = register_optimizer_step_pre_hook(self._hook)
        elif not is_on and self._handle is not None:
            # Torch may be looping over the hooks, which only the last one can leave unnoticed.
            hooks: Any = self._handle.hooks_dict_ref()
            if not self._running or next(reversed(hooks)) == self._handle.id:
                self._handle.remove()
                self._handle = None

    def _before_step(
        self, optimizer: object, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments:
        # A closure runs after this hook, and before the update. args[0] is the optimizer.
        if callable(kwargs.get("closure")):
            kwargs = {**kwargs, "closure": self._gated(optimizer, kwargs["closure"])}
        elif len(args) > 1 and callable(args[1]):
            args = (args[0], self._gated(optimizer, args[1]), *args[2:])
        elif not scalers.is_stepping():
            self._running += 1
            try:
                self._judge(optimizer)
            finally:
                self._running -= 1
        return args, kwargs

    def _gated(self, optimizer: object, closure: Callable[..., Any]) -> Callable[..., Any]:
        judge = torch_private.untraced(lambda: self._judge(optimizer))

        def gated_closure(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            judge()
            return loss

        return gated_closure

    def _judge(self, optimizer: object) -> None:
        try:
            steps.may_step(optimizer)
        finally:
            self._when_read()
