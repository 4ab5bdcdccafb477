"""`watch()`, and how it follows a model's calls, its backward passes and its optimizer's steps.

It wraps `Module.__call__` and puts no hook on the model. Hooks would be copied with the model, and
would turn off the fast path of `nn.TransformerEncoderLayer`, which changes its output.
"""

import atexit
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx import GraphModule
from torch.nn import Module
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from pyguard_kernels.diagnosis.evidence import Facts, Where
from pyguard_kernels.diagnosis.origins import Reached, explain_untraced
from pyguard_kernels.diagnosis.report import GuardError, Report
from pyguard_kernels.guarding import distributions
from pyguard_kernels.guarding.patching import replaced, shared
from pyguard_kernels.guarding.samples import naming_samples
from pyguard_kernels.runtime import backend, gradients, kinds, torch_private, variants
from pyguard_kernels.runtime.deferral import deferred_for_tool, flush
from pyguard_kernels.runtime.hooks.scalers import overflow_is_expected
from pyguard_kernels.runtime.ledger import ledger
from pyguard_kernels.runtime.site import locate, record_site
from pyguard_kernels.watching import backward, mode, outputs, steps, tracing, updates
from pyguard_kernels.watching.mode import as_plain_tensors
from pyguard_kernels.watching.regions import Inlined, Region, watched_graph
from pyguard_kernels.watching.steps import Sources, Step, floats_in, sources_of

# Out of training these have a fast path, which they leave if any mode is on.
_WITH_FAST_PATH = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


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

    def owns(self, parameter: Tensor) -> bool:
        return self.model is None or id(parameter) in self._parameters_by_id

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
    blocks = 0  # that this thread has open
    is_stepping = False  # so the mode is off: it would see hundreds of small ops
    has_called_model = False  # since the last backward pass


_thread = _Thread()
_watches: list[_Watch] = []


def watch(model: Module, *, keep_compiled: bool = False) -> AbstractContextManager[None]:
    """Raises `GuardError` with the op and the line that made a NaN, once that NaN does harm.

    It does when it reaches the loss, a gradient, a parameter or a buffer of `model`, or an output
    that the program keeps. The block is also a `deferred()` block. What is compiled is watched as
    one op. A compiled function that calls the model is compiled once more for that, unless
    `keep_compiled`.
    """
    if not isinstance(model, Module):
        raise TypeError(f"watch: model must be a torch.nn.Module, not {type(model).__name__}")
    return _watching(_Watch(model, keep_compiled))


@contextmanager
def watch_every_module(keep_compiled: bool = False) -> Iterator[None]:
    """For `pyguard run --watch`, which is given no model and whose block ends with the process."""
    with _watching(_Watch(None, keep_compiled)):
        atexit.register(_report_last_outputs)
        try:
            yield
        finally:
            atexit.unregister(_report_last_outputs)


def _report_last_outputs() -> None:
    try:
        if outputs.judge(is_last=True):
            flush()
    except GuardError as error:
        print(f"GuardError, at exit: {error}", file=sys.stderr)
        backend.native.fail_at_exit()


@contextmanager
def _watching(opened: _Watch) -> Iterator[None]:
    if not opened.keep_compiled:
        variants.require_uncompiled("watch")
    with ExitStack() as stack:
        stack.enter_context(naming_samples())
        stack.enter_context(distributions.explaining_distributions())
        # In this order, since both wrap `Module.__call__`.
        stack.enter_context(deferred_for_tool(opened.keep_compiled))
        stack.enter_context(_following())
        _watches.append(opened)
        stack.callback(_watches.remove, opened)
        _thread.blocks += 1
        _mode.show(not torch_private.compiler_callback())
        try:
            yield
        except GuardError as error:
            if error.report and error.report.kind == "finite" and error.report.op != "watch":
                error.__cause__ = error.__cause__ or outputs.origin_of_nan()
            raise
        finally:
            _thread.blocks -= 1
            _thread.is_stepping = False
            _mode.show(_thread.blocks > 0)
        outputs.judge(is_last=len(_watches) == 1)


@shared
def _following() -> Iterator[None]:
    call = Module.__call__

    def watched_call(module: Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (visit := _visit(module, args, kwargs)) is None:
            return call(module, *args, **kwargs)
        try:
            output = call(module, *args, **kwargs)
        finally:
            visit.leave()
        visit.look_at(output, output)
        return output

    # Inside a compiled function Dynamo is to compile the module's code, and none of ours.
    torch_private.never_compile(watched_call.__code__, callees=False)
    for own in _visit, _Visit.leave, _Visit.look_at, _before_step, _after_step:
        torch_private.never_compile(own.__code__)
    _mode.hide_from_the_compiler()
    with ExitStack() as stack:
        stack.enter_context(replaced(Module, "__call__", watched_call))
        stack.enter_context(mode.warning_at_the_callers_line())
        stack.enter_context(variants.asking(_on_entering_compiled_code))
        stack.enter_context(replaced(distributions, "trace", _trace_parameter))
        before = stack.enter_context(register_optimizer_step_pre_hook(_before_step))
        before.hooks_dict_ref().move_to_end(before.id, last=False)  # type: ignore[union-attr]
        stack.enter_context(register_optimizer_step_post_hook(_after_step))
        for forget in steps.forget_everything, outputs.leave_to_the_loss, backward.overflowed.clear:
            stack.callback(forget)
        yield


class _Visit:
    """One call of a watched module."""

    def __init__(
        self, model: Module, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        state = mode.thread
        self._module, self._args, self._kwargs = module, args, kwargs
        self._caller, self._compiled_calls = state.place, state.compiled_calls
        self._is_in_compiled_code = state.compiled_call is not None
        self._first_node = torch_private.next_node_number()
        self._place = (self._caller[0] if self._caller else weakref.ref(model)), weakref.ref(module)
        self._is_opaque = isinstance(module, torch.jit.ScriptModule) or (
            not module.training and isinstance(module, _WITH_FAST_PATH)
        )
        self._was_shown: bool | None = None
        if self._caller is None:
            self._begin_pass()
        if self._caller is None or self._is_opaque:
            self._was_shown = _mode.show(not (self._is_opaque or self._is_in_compiled_code))
        state.place = self._place

    def _begin_pass(self) -> None:
        _resume()
        _thread.has_called_model = True
        with as_plain_tensors():
            if torch_private.current_graph_task() < 0:
                outputs.judge(is_last=False)
            args = self._args
            given = floats_in(args[0], "input") if len(args) == 1 else floats_in(args, "args")
            given += [each for name, t in self._kwargs.items() for each in floats_in(t, name)]
            for name, t in given:
                step = Step(type(self._module).__name__, record_site(3, False), self._place)
                step.entry = name
                step.check(t, (t,), {})

    def leave(self) -> None:
        mode.thread.place = self._caller
        if self._was_shown is not None:
            _mode.show(self._was_shown)

    def look_at(self, output: Any, differentiable: Any) -> None:
        is_compiled = self._is_in_compiled_code or self._compiled_calls < mode.thread.compiled_calls
        if not (is_compiled or self._is_opaque or self._caller is None):
            return
        with as_plain_tensors():
            if is_compiled or self._is_opaque:
                self._check_as_one_op(output, differentiable, is_compiled)
            if self._caller is None:
                self._end_pass(output, differentiable)

    def _check_as_one_op(self, output: Any, differentiable: Any, is_compiled: bool) -> None:
        module, state = self._module, mode.thread
        # Parameters are operands too, so that one which is already bad is named.
        kwargs = {**self._kwargs, "state": [*module.parameters(), *module.buffers()]}
        op, state.place = type(module).__name__, self._place
        try:
            for _, t in floats_in(output):
                if all(step.entry for step in sources_of(t)) or not is_compiled:
                    mode.check(
                        op, module.forward, self._args, kwargs, t, self._first_node, is_compiled
                    )
            if differentiable is not output:
                step = Step(op, record_site(3, False), self._place)
                step.first_node, step.is_compiled = self._first_node, True
                for _, t in floats_in(differentiable):
                    mode.own(t, step)
        finally:
            state.place = self._caller

    def _end_pass(self, output: Any, differentiable: Any) -> None:
        module, is_recomputed = self._module, torch_private.current_graph_task() >= 0
        if steps.marks and not is_recomputed:
            for name, t in module.named_buffers():
                if steps.is_float(t):
                    outputs.refuse_nan(t, f"the buffer {name}")
        if self._is_in_compiled_code:  # what the program does with it next cannot be seen
            for name, t in floats_in(output, "output"):
                outputs.refuse_nan(t, f"the {name} of {type(module).__name__}")
        elif steps.marks and not is_recomputed:
            outputs.follow(module, output)
        if self._is_in_compiled_code or is_recomputed:  # nor can its call of `backward`
            roots = [t for _, t in floats_in(differentiable)]
            backward.Gradients(roots, _name_of, lambda: bool(_watches)).hook()


def _visit(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Visit | None:
    module = torch_private.uncompiled(module)
    # A graph also returns what its backward pass needs, and that may be NaN by right.
    if torch_private.may_be_the_compilers(module) and torch_private.is_running_compiled_code():
        return None
    if mode.thread.place is not None:
        return _Visit(module, module, args, kwargs)
    for opened in _watches:
        if (model := opened.model_of(module)) is not None:
            return _Visit(model, module, args, kwargs)
    return None


def _differentiate(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """A call of `backward` or `grad`."""
    with as_plain_tensors():
        roots = [t for _, t in floats_in(args[0] if args else None)]
        graph = backward.Gradients(roots, _name_of, lambda: True)
        is_watched = _thread.has_called_model or any(step.place for step in graph.steps)
        if not is_watched and all(opened.model is not None for opened in _watches):
            roots = []
        for loss in (t for t in roots if t.numel() == 1):
            outputs.leave_to_the_loss()
            tracing.require_finite(loss, partial(_explain_loss, sources_of(loss)))
        if roots:
            _thread.has_called_model = False
            graph.hook()
    try:
        return function(*args, **kwargs)
    finally:
        graph.unhook(keeps_graph=bool(kwargs.get("retain_graph") or kwargs.get("create_graph")))


def _explain_loss(sources: Sources, facts: Facts, where: Where) -> Report | None:
    is_from_scaling = all(step.op == "mul" and not step.sources for step in sources)
    if not facts.nan and is_from_scaling and overflow_is_expected():
        return None
    traced = tracing.report_from(sources, facts.nan > 0, Reached("the loss", where))
    return traced or explain_untraced("loss", facts, where)


def _trace_parameter(t: Tensor) -> Report | None:
    """For a distribution that has refused `t`, and so has waited for the device already."""
    ledger.gather(ledger.current())
    return tracing.report_from(sources_of(t), True, Reached("a distribution", locate()))


def _name_of(leaf: Tensor) -> str:
    return gradients.name_of(leaf)[0] or f"a tensor of shape {tuple(leaf.shape)}"


def _is_real() -> bool:
    return not (is_dynamo_compiling() or kinds.is_tracing() or torch_private.is_faking())


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    if _is_real():
        _thread.is_stepping |= _mode.show(False)
        try:
            updates.before_step(optimizer)
        except GuardError:
            _resume()
            raise


def _after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    if _is_real():
        try:
            updates.Updated(optimizer, _is_watched, _name_of).check()
        finally:
            _resume()


def _is_watched(parameter: Tensor) -> bool:
    return any(opened.owns(parameter) for opened in _watches)


def _resume() -> None:
    """Also at a model's call: a closure makes that within a step, and a step may have raised."""
    if _thread.is_stepping and mode.thread.compiled_call is None:
        _thread.is_stepping = False
        _mode.show(True)


_mode = mode.Mode(_differentiate)


@dataclass(frozen=True)
class _ShowOutputs:
    def compile(self, graph: GraphModule, backend: Callable[[], Any]) -> Any:
        if mode.thread.place is not None:  # a graph break has left the module's call in sight
            return backend()
        return watched_graph(graph, backend, _watched_calls, _run_region)


def _on_entering_compiled_code() -> _ShowOutputs | None:
    if mode.thread.place is not None or all(opened.keep_compiled for opened in _watches):
        return None
    return _ShowOutputs()


def _watched_calls(calls: list[Inlined], inputs: Sequence[Any]) -> list[Inlined]:
    return [call for call in calls if any(opened.covers(call, inputs) for opened in _watches)]


def _run_region(region: Region, run: Callable[[], tuple[Any, Any]]) -> Any:
    visit = _Visit(region, region, tuple(region.data), {})
    try:
        results, of_modules = run()
    finally:
        visit.leave()
    visit.look_at(of_modules, results)
    return results
