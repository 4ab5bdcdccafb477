"""`watch()`, and how it comes to see each call of a module.

It wraps `Module.__call__` and puts no hook on the model. Hooks would be copied with the model, and
would turn off the fast path of `nn.TransformerEncoderLayer`, which changes its output.
"""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import GraphModule
from torch.nn import Module

from pyguard_kernels.guarding.patching import replaced, shared
from pyguard_kernels.guarding.samples import naming_samples
from pyguard_kernels.runtime import torch_private, variants
from pyguard_kernels.runtime.deferral import deferred
from pyguard_kernels.watching.backward import watch_gradients
from pyguard_kernels.watching.forward import Forward
from pyguard_kernels.watching.regions import Inlined, Region, watched_graph


class _Watch:
    def __init__(self, model: Module | None, keep_compiled: bool) -> None:
        self.model, self.keep_compiled = model, keep_compiled
        self.parts = {id(part): part for part in model.modules()} if model is not None else {}

    @functools.cached_property
    def _parameters_by_id(self) -> dict[int, Tensor]:
        return {id(t): t for part in self.parts.values() for t in part.parameters(recurse=False)}

    def model_of(self, module: Module) -> Module | None:
        """The model to name `module` in, if it is watched."""
        if id(module) in self.parts:
            return self.model
        is_replica = torch_private.is_replica(module) and self._has(type(module))
        return module if self.model is None or is_replica else None

    def covers(self, call: Inlined, inputs: Sequence[Any]) -> bool:
        """A graph knows only a module's class and the tensors that it uses."""
        if self.keep_compiled or self.model is None:
            return not self.keep_compiled
        if not self._parameters_by_id:
            return self._has(call.kind)
        return any(id(inputs[place]) in self._parameters_by_id for place in call.inputs)

    def _has(self, kind: type) -> bool:
        return any(type(part) is kind for part in self.parts.values())


class _Thread(threading.local):
    forward: Forward | None = None


_thread = _Thread()
_watches: list[_Watch] = []


def watch(model: Module, *, keep_compiled: bool = False) -> AbstractContextManager[None]:
    """Raises `GuardError` for the first module of `model` whose output or gradient turns NaN.

    The block is also a `deferred()` block. What is compiled is watched as one module. A compiled
    function that calls the model is compiled once more for that, unless `keep_compiled`.
    """
    if not isinstance(model, Module):
        raise TypeError(f"watch: model must be a torch.nn.Module, not {type(model).__name__}")
    return _watching(_Watch(model, keep_compiled))


def watch_every_module(keep_compiled: bool = False) -> AbstractContextManager[None]:
    """For `pyguard run --watch`, which is given no model."""
    return _watching(_Watch(None, keep_compiled))


@contextmanager
def _watching(opened: _Watch) -> Iterator[None]:
    if not opened.keep_compiled:
        variants.require_uncompiled("watch")
    with ExitStack() as stack:
        stack.enter_context(naming_samples())
        stack.enter_context(deferred())  # before the next, since both wrap `Module.__call__`
        stack.enter_context(_seeing_calls())
        _watches.append(opened)
        stack.callback(_watches.remove, opened)
        yield


class _Visit:
    """One call of a module. The outermost one on a thread starts a pass."""

    def __init__(self, forward: Forward, module: Module, starts_for: list[_Watch]) -> None:
        self._forward, self._module, self._starts_for = forward, module, starts_for

    def enter(self, args: tuple[Any, ...], kwargs: dict[str, Any], is_compiled: bool) -> None:
        self._inputs, self._caller = self._forward.enter(self._module, args, kwargs, is_compiled)
        _thread.forward = self._forward

    def leave(self) -> None:
        self._forward.hand_to(self._caller)
        if self._starts_for:
            _thread.forward = None

    def look_at(self, output: Any, differentiable: Any) -> None:
        self._forward.look_at_output(self._module, output, self._inputs)
        if self._starts_for:
            watch_gradients(self._forward, self._module, differentiable, self._is_watched)

    def _is_watched(self) -> bool:
        return any(opened in _watches for opened in self._starts_for)


def _visit(module: Module) -> _Visit | None:
    module = torch_private.uncompiled(module)
    # A graph also returns what its backward pass needs, and that may be NaN by right.
    if torch_private.may_be_the_compilers(module) and torch_private.is_running_compiled_code():
        return None
    if (forward := _thread.forward) is not None:
        return _Visit(forward, module, [])
    for opened in _watches:
        if (model := opened.model_of(module)) is not None:
            return _Visit(Forward(model), module, [opened])
    return None


@shared
def _seeing_calls() -> Iterator[None]:
    call = Module.__call__

    def watched_call(module: Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (visit := _visit(module)) is None:
            return call(module, *args, **kwargs)
        visit.enter(args, kwargs, bool(torch_private.compiler_callback()))
        try:
            output = call(module, *args, **kwargs)
        finally:
            visit.leave()
        visit.look_at(output, output)
        return output

    # Inside a compiled function Dynamo is to compile the module's code, and none of ours.
    torch_private.never_compile(watched_call.__code__, callees=False)
    for own in _visit, _Visit.enter, _Visit.leave, _Visit.look_at:
        torch_private.never_compile(own.__code__)
    with replaced(Module, "__call__", watched_call), variants.asking(_on_entering_compiled_code):
        yield


@dataclass(frozen=True)
class _ShowOutputs:
    def compile(self, graph: GraphModule, backend: Callable[[], Any]) -> Any:
        if _thread.forward is not None:  # a graph break has left the module's call in sight
            return backend()
        return watched_graph(graph, backend, _watched_calls, _run_region)


def _on_entering_compiled_code() -> _ShowOutputs | None:
    if (forward := _thread.forward) is not None:
        forward.note_compiled()
        return None
    return None if all(opened.keep_compiled for opened in _watches) else _ShowOutputs()


def _watched_calls(calls: list[Inlined], inputs: Sequence[Any]) -> list[Inlined]:
    return [call for call in calls if any(opened.covers(call, inputs) for opened in _watches)]


def _run_region(region: Region, run: Callable[[], tuple[Any, Any]]) -> Any:
    forward = _thread.forward
    visit = _Visit(forward or Forward(region), region, [] if forward else _watches[:])
    visit.enter(tuple(region.data), {}, is_compiled=True)
    try:
        results, of_modules = run()
    finally:
        visit.leave()
    visit.look_at(of_modules, results)
    return results
