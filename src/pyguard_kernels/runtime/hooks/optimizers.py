"""Makes every optimizer step a sync point."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from pyguard_kernels.runtime import steps, torch_private
from pyguard_kernels.runtime.hooks import scalers

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class _Hook:
    """Torch may be looping over its hooks, and only the last one can leave that loop unnoticed."""

    def __init__(self, register: Callable[[Any], RemovableHandle], run: Callable[..., Any]) -> None:
        self._running = 0

        def hook(*args: Any) -> Any:
            self._running += 1
            try:
                return run(*args)
            finally:
                self._running -= 1

        self._handle = register(torch_private.untraced(hook))

    def try_to_remove(self) -> bool:
        hooks: Any = self._handle.hooks_dict_ref()
        if self._running and next(reversed(hooks), None) != self._handle.id:
            return False
        self._handle.remove()
        return True


class StepHook:
    def __init__(self, when_read: Callable[[], None]) -> None:
        self._when_read = when_read
        self._hook: _Hook | None = None
        self._late: WeakKeyDictionary[Any, _Hook] = WeakKeyDictionary()

    def set(self, is_on: bool) -> None:
        if is_on and self._hook is None:
            self._hook = _Hook(register_optimizer_step_pre_hook, self._before_step)
        elif not is_on and self._hook and self._hook.try_to_remove():
            self._hook = None

    def _before_step(
        self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments | None:
        """Has the step judged at the last moment before its update."""
        self._remove_late_hook(optimizer)  # it is still there if a hook before it raised
        if gated := self._with_gated_closure(optimizer, args, kwargs):
            return gated
        if not scalers.is_stepping():
            self._judge_after_own_hooks(optimizer)
        return None

    def _with_gated_closure(
        self, optimizer: object, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments | None:
        """A closure runs after the hooks, and before the update. `args[0]` is the optimizer."""
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._gated(optimizer, kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._gated(optimizer, args[1]), *args[2:]), kwargs
        return None

    def _gated(self, optimizer: object, closure: Callable[..., Any]) -> Callable[..., Any]:
        judge = torch_private.untraced(lambda: self._judge(optimizer))

        def gated_closure(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            judge()
            return loss

        return gated_closure

    def _judge_after_own_hooks(self, optimizer: Any) -> None:
        """They run after the global ones, and may mend the gradients."""
        if torch_private.has_step_hooks(optimizer):
            self._late[optimizer] = _Hook(optimizer.register_step_pre_hook, self._judge_late)
        else:
            self._judge(optimizer)

    def _judge_late(self, optimizer: object, *_: Any) -> None:
        self._remove_late_hook(optimizer)
        self._judge(optimizer)

    def _remove_late_hook(self, optimizer: object) -> None:
        if (hook := self._late.get(optimizer)) and hook.try_to_remove():
            del self._late[optimizer]

    def _judge(self, optimizer: object) -> None:
        try:
            steps.may_step(optimizer)
        finally:
            self._when_read()
