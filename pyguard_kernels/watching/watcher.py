"""`watch()`, and how it comes to see each call of a module.

It wraps the call of `Module` and puts no hook on the model. Hooks would be copied with the model,
and would turn off the fast path of `nn.TransformerEncoderLayer`, which changes its output.
"""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from pyguard_kernels.guarding.compiled import run_eagerly
from pyguard_kernels.guarding.patching import replaced, shared
from pyguard_kernels.runtime import torch_private
from pyguard_kernels.runtime.deferral import deferred
from pyguard_kernels.watching.backward import watch_gradients
from pyguard_kernels.watching.forward import Forward
from pyguard_kernels.watching.scalers import noting_scalers


class _Watch:
    def __init__(self, model: Module | None) -> None:
        self.model = model
        self.parts = {id(part): part for part in model.modules()} if model is not None else {}

    def model_of(self, module: Module) -> Module | None:
        """The model to name `module` in, if it is watched."""
        if id(module) in self.parts:
            return self.model
        is_replica = torch_private.is_replica(module) and any(  # it runs on its own thread
            type(part) is type(module) for part in self.parts.values()
        )
        return module if self.model is None or is_replica else None


class _Thread(threading.local):
    forward: Forward | None = None


_thread = _Thread()
_watches: list[_Watch] = []


def watch(model: Module, *, keep_compiled: bool = False) -> AbstractContextManager[None]:
    """Raises `GuardError` for the first module of `model` whose output or gradient turns NaN.

    The block is also a `deferred()` block. Compiled code runs eagerly, unless `keep_compiled`.
    """
    if not isinstance(model, Module):
        raise TypeError(f"watch: model must be a torch.nn.Module, not {type(model).__name__}")
    return _watching(_Watch(model), keep_compiled)


def watch_every_module(keep_compiled: bool = False) -> AbstractContextManager[None]:
    """For `pyguard run --watch`, which is given no model."""
    return _watching(_Watch(None), keep_compiled)


@contextmanager
def _watching(opened: _Watch, keep_compiled: bool) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(_seeing_calls())
        stack.enter_context(noting_scalers())
        if not keep_compiled:
            stack.enter_context(run_eagerly())
        _watches.append(opened)
        stack.callback(_watches.remove, opened)
        with deferred():
            yield


@shared
def _seeing_calls() -> Iterator[None]:
    call = getattr(Module, torch_private.MODULE_CALL)

    def watched_call(module: Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return call(module, *args, **kwargs)
        if (forward := _thread.forward) is not None:
            return forward.run(call, module, args, kwargs)
        for opened in _watches:
            if (model := opened.model_of(module)) is not None:
                break
        else:
            return call(module, *args, **kwargs)
        _thread.forward = forward = Forward(model)
        try:
            output = forward.run(call, module, args, kwargs)
        finally:
            _thread.forward = None
        watch_gradients(forward, module, output, lambda: opened in _watches)
        return output

    with replaced(Module, torch_private.MODULE_CALL, watched_call):
        yield
