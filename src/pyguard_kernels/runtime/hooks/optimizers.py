"""Makes every optimizer step a sync point."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from pyguard_kernels.runtime import steps, torch_private
from pyguard_kernels.runtime.hooks import scalers

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def _is_last(handle: RemovableHandle) -> bool:
    """Torch may be looping over the hooks, which only the last one can leave unnoticed."""
    hooks: Any = handle.hooks_dict_ref()
    return bool(next(reversed(hooks)) == handle.id)


class StepHook:
    def __init__(self, when_read: Callable[[], None]) -> None:
        self._when_read = when_read
        self._handle: RemovableHandle | None = None
        self._hook = torch_private.untraced(lambda *args: self._before_step(*args))
        self._running = 0
        self._late: WeakKeyDictionary[Any, RemovableHandle] = WeakKeyDictionary()

    def set(self, is_on: bool) -> None:
        if is_on and self._handle is None:
            self._handle = register_optimizer_step_pre_hook(self._hook)
        elif not is_on and self._handle and (not self._running or _is_last(self._handle)):
            self._handle.remove()
            self._handle = None

    def _before_step(
        self, optimizer: object, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments:
        if left_over := self._late.pop(optimizer, None):  # a hook before it raised
            left_over.remove()
        # A closure runs after this hook, and before the update. args[0] is the optimizer.
        if callable(kwargs.get("closure")):
            kwargs = {**kwargs, "closure": self._gated(optimizer, kwargs["closure"])}
        elif len(args) > 1 and callable(args[1]):
            args = (args[0], self._gated(optimizer, args[1]), *args[2:])
        elif scalers.is_stepping():
            pass
        elif torch_private.has_step_hooks(optimizer):
            self._judge_after_own_hooks(optimizer)
        else:
            self._running += 1
            try:
                self._judge(optimizer)
            finally:
                self._running -= 1
        return args, kwargs

    def _judge_after_own_hooks(self, optimizer: Any) -> None:
        """They run after the global ones, and may mend the gradients."""

        def judge_once(*_: Any) -> None:
            if _is_last(handle):
                handle.remove()
            self._judge(optimizer)

        handle = optimizer.register_step_pre_hook(torch_private.untraced(judge_once))
        self._late[optimizer] = handle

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
