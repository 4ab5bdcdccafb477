"""`watch()`, and what it puts in place while a block is open.

It wraps `Module.__call__` and puts no hook on the model. Hooks would be copied with the model, and
would turn off the fast path of `nn.TransformerEncoderLayer`, which changes its output.
"""

import atexit
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.fx import GraphModule
from torch.nn import Module
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from pyguard_kernels.diagnosis.report import GuardError
from pyguard_kernels.guarding import distributions
from pyguard_kernels.guarding.patching import replaced, shared
from pyguard_kernels.guarding.samples import naming_samples
from pyguard_kernels.runtime import backend, torch_private, variants
from pyguard_kernels.runtime.deferral import deferred_for_tool, flush
from pyguard_kernels.runtime.steps import other_checks
from pyguard_kernels.watching import mending, mode, outputs, steps
from pyguard_kernels.watching.blocks import Watch, progress, watches
from pyguard_kernels.watching.regions import Inlined, Region, watched_graph
from pyguard_kernels.watching.training import (
    after_step,
    before_step,
    the_mode,
    trace_parameter,
)
from pyguard_kernels.watching.visits import Visit, visit_of


def watch(model: Module, *, keep_compiled: bool = False) -> AbstractContextManager[None]:
    """Opens a block that finds the op and the line that made a NaN, in `model` or in its loss.

    A NaN that the program discards is no failure. It raises `GuardError` when it reaches the loss,
    a gradient that is used, a parameter, a buffer, or an output that the program keeps. The block
    is also a `deferred()` block.

    Compiled code stays compiled, and is watched as one op. A compiled function that calls the model
    is compiled once more for that. With `keep_compiled=True` it is not, and goes unwatched.

    >>> model = torch.nn.Tanh()
    >>> inputs = torch.tensor([1.0, -1.0], requires_grad=True)
    >>> with pg.watch(model):
    ...     model(inputs).sqrt().sum().backward()
    Traceback (most recent call last):
    pyguard_kernels.GuardError: watch: the first NaN comes from sqrt: input[1] = -0.76...
    """
    if not isinstance(model, Module):
        raise TypeError(f"watch: model must be a torch.nn.Module, not {type(model).__name__}")
    return _watching(Watch(model, keep_compiled))


@contextmanager
def watch_every_module(keep_compiled: bool = False) -> Iterator[None]:
    """For `pyguard run --watch`, which is given no model and whose block ends with the process."""
    with _watching(Watch(None, keep_compiled)):
        atexit.register(_report_last_outputs)
        try:
            yield
        finally:
            atexit.unregister(_report_last_outputs)


def _report_last_outputs() -> None:
    try:
        had_gradients = bool(mending.bad_gradients)
        mending.review(is_last=True)
        if outputs.judge(is_last=True) or had_gradients:
            flush()
    except GuardError as error:
        print(f"GuardError, at exit: {error}", file=sys.stderr)
        backend.native.fail_at_exit()


@contextmanager
def _watching(opened: Watch) -> Iterator[None]:
    if not opened.keep_compiled:
        variants.require_uncompiled("watch")
    with ExitStack() as stack:
        stack.enter_context(naming_samples())
        stack.enter_context(distributions.explaining_distributions())
        # In this order, since both wrap `Module.__call__`.
        stack.enter_context(deferred_for_tool(opened.keep_compiled))
        stack.enter_context(_following())
        watches.append(opened)
        stack.callback(watches.remove, opened)
        progress.blocks += 1
        the_mode.show(not torch_private.compiler_callback())
        try:
            yield
        except GuardError as error:
            if error.report and error.report.kind == "finite" and error.report.op != "watch":
                error.__cause__ = error.__cause__ or outputs.origin_of_nan()
            raise
        finally:
            progress.blocks -= 1
            progress.is_stepping = False
            the_mode.show(progress.blocks > 0)
            mending.review(is_last=len(watches) == 1)
        outputs.judge(is_last=len(watches) == 1)


@shared
def _following() -> Iterator[None]:
    call = Module.__call__

    def watched_call(module: Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (visit := visit_of(module, args, kwargs)) is None:
            return call(module, *args, **kwargs)
        try:
            output = call(module, *args, **kwargs)
        finally:
            visit.leave()
        visit.look_at(output, output)
        return output

    # Inside a compiled function Dynamo is to compile the module's code, and none of ours.
    torch_private.never_compile(watched_call.__code__, callees=False)
    for own in visit_of, Visit.leave, Visit.look_at, before_step, after_step:
        torch_private.never_compile(own.__code__)
    the_mode.hide_from_the_compiler()
    with ExitStack() as stack:
        stack.enter_context(replaced(Module, "__call__", watched_call))
        stack.enter_context(mode.warning_at_the_callers_line())
        stack.enter_context(variants.asking(_on_entering_compiled_code))
        stack.enter_context(replaced(distributions, "trace", trace_parameter))
        before = stack.enter_context(register_optimizer_step_pre_hook(before_step))
        before.hooks_dict_ref().move_to_end(before.id, last=False)  # type: ignore[union-attr]
        stack.enter_context(register_optimizer_step_post_hook(after_step))
        other_checks.append(mending.before_step)
        stack.callback(other_checks.remove, mending.before_step)
        stack.callback(steps.forget_everything)
        stack.callback(outputs.leave_to_the_loss)
        stack.callback(mending.bad_gradients.clear)
        yield


@dataclass(frozen=True)
class _ShowOutputs:
    def compile(self, graph: GraphModule, backend: Callable[[], Any]) -> Any:
        if mode.thread.place is not None:  # a graph break has left the module's call in sight
            return backend()
        return watched_graph(graph, backend, _watched_calls, _run_region)


def _on_entering_compiled_code() -> _ShowOutputs | None:
    if mode.thread.place is not None or all(opened.keep_compiled for opened in watches):
        return None
    return _ShowOutputs()


def _watched_calls(calls: list[Inlined], inputs: Sequence[Any]) -> list[Inlined]:
    return [call for call in calls if any(opened.covers(call, inputs) for opened in watches)]


def _run_region(region: Region, run: Callable[[], tuple[Any, Any]]) -> Any:
    visit = Visit(region, region, tuple(region.data), {})
    try:
        results, of_modules = run()
    finally:
        visit.leave()
    visit.look_at(of_modules, results)
    return results
