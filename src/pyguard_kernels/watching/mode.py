"""Sees each call of a torch function, through a mode that is off wherever it would be noticed.

The compiler would compile it into its graphs, and attention would leave its fast path.
"""

import functools
import math
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from pyguard_kernels.runtime import torch_private
from pyguard_kernels.runtime.site import locate, nearest_caller, record_site
from pyguard_kernels.watching import catalogue, outputs
from pyguard_kernels.watching.backward import OWNER
from pyguard_kernels.watching.catalogue import Kind
from pyguard_kernels.watching.mending import bad_gradients, before_op
from pyguard_kernels.watching.steps import (
    Place,
    Step,
    floats_in,
    is_float,
    mark,
    marks,
    sources_in,
    sources_of,
    tensors_in,
)

Function = Callable[..., Any]
Differentiate = Callable[[Function, tuple[Any, ...], dict[str, Any]], Any]

# Without this, a subclass such as MONAI's runs Python for every attribute that is read.
as_plain_tensors = torch_private.no_torch_function


class _Thread(threading.local):
    place: Place | None = None  # the watched module that is running
    compiled_call: FrameType | None = None  # the outermost compiled function that is running
    was_shown = False  # before that
    compiled_calls = 0


thread = _Thread()


class Mode(TorchFunctionMode):
    def __init__(self, differentiate: Differentiate) -> None:
        super().__init__()
        self._differentiate = differentiate

    def __torch_function__(
        self, function: Function, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():  # a strict export, which enters no compiled function
            return function(*args, **kwargs)
        written = getattr(function, "__name__", "op")
        op, kind = catalogue.functions[written]
        if bad_gradients:
            before_op(written, args, kwargs)
        if kind is Kind.LOOKS:
            return function(*args, **kwargs)
        if kind is Kind.DIFFERENTIATES:
            return self._differentiate(function, args, kwargs)
        if marks and args and kind in (Kind.CONSUMES, Kind.REFUSES):
            with as_plain_tensors():
                if is_float(t := args[0]):
                    is_loss = t.requires_grad and t.numel() == 1
                    reads = kind is Kind.CONSUMES
                    outputs.refuse_nan(t, op, after_model=reads and not is_loss, once=reads)
        if kind is Kind.COPIES and not marks:
            return function(*args, **kwargs)
        first_node = torch_private.next_node_number()
        result = function(*args, **kwargs)
        with as_plain_tensors():
            if kind is Kind.CASTS and _keeps_dtype(args, result):
                kind = Kind.COPIES
            if kind is Kind.COPIES or kind is Kind.SELECTS:
                _pass_on(op, kind, args, kwargs, args[0] if op == "setitem" else result)
            else:
                args = args[::-1] if written in catalogue.REFLECTED else args
                check(op, function, args, kwargs, result, first_node)
        return result

    def show(self, is_shown: bool) -> bool:
        """Turns it on or off for this thread, and tells whether it was on."""
        return torch_private.set_lowest_function_mode(self, is_shown)

    @functools.cache  # noqa: B019
    def hide_from_the_compiler(self) -> None:
        torch_private.around_compiled_calls(self._on_compiled_call)

    def _on_compiled_call(self, call: FrameType, compiles: bool) -> None:
        if thread.compiled_call is None and compiles:
            thread.compiled_call, thread.was_shown = call, self.show(False)
            thread.compiled_calls += 1
        elif thread.compiled_call is call:
            thread.compiled_call = None
            self.show(thread.was_shown)


@contextmanager
def warning_at_the_callers_line() -> Iterator[None]:
    """Torch's warnings name the frame that called the function, which is now the mode's."""
    show = warnings.showwarning

    def show_relocated(message: Any, category: Any, path: str, line: int, *rest: Any) -> None:
        if path == __file__ and (frames := locate().frames):
            path, line = frames[0].path, frames[0].line
        show(message, category, path, line, *rest)

    warnings.showwarning = show_relocated  # type: ignore[assignment]
    try:
        yield
    finally:
        if warnings.showwarning is show_relocated:  # type: ignore[comparison-overlap]
            warnings.showwarning = show


def check(
    op: str,
    function: Function | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    result: Any,
    first_node: int,
    is_compiled: bool = False,
) -> None:
    results = [result] if is_float(result) else _floats_or_pass_on(result, args, kwargs)
    for t in results:
        step = Step(op, nearest_caller(3), thread.place)
        step.function = function
        if is_compiled:
            step.is_compiled = True
        step.first_node, step.is_half = first_node, t.dtype is torch.float16
        # A checkpoint is there to free the operands.
        if own(t, step) and op in catalogue.SINGULAR:
            step.is_singular = not torch_private.has_saved_tensor_hooks()
        step.check(t, args, kwargs)
        if op in ("batch_norm", "instance_norm") and marks:
            _pass_on_to_statistics(t, args, kwargs)


def own(t: Tensor, step: Step) -> bool:
    """Ties the node that made `t` to `step`, for the backward pass, if the step made one."""
    node: Any = t.grad_fn
    if node is None or torch_private.number_of_node(node) < step.first_node:
        return False
    node.metadata.setdefault(OWNER, step)
    return True


def _floats_or_pass_on(result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    if isinstance(result, Tensor) and result.is_complex():  # the kernels cannot read it
        _pass_on("", Kind.COPIES, args, kwargs, result)
    return [t for _, t in floats_in(result)]


def _keeps_dtype(args: tuple[Any, ...], result: Any) -> bool:
    return isinstance(result, Tensor) and getattr(args[0], "dtype", None) == result.dtype


def _pass_on(
    op: str, kind: Kind, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
) -> None:
    masks = kind is Kind.SELECTS and any(map(_is_minus_inf, (*args, *kwargs.values())))
    if not masks and not marks:
        return
    sources = sources_in((args, kwargs))
    if kind is Kind.SELECTS and not (op == "getitem" and _is_view(result)):
        outputs.excuse(sources)
    if masks:
        step = Step(op, record_site(3, with_modules=False), thread.place)
        step.is_mask = True
        sources = (*sources, step)
    if sources:
        for _, t in tensors_in(result):
            if t.is_floating_point() or t.is_complex():
                mark(t, sources)


def _is_view(result: Any) -> bool:
    return isinstance(result, Tensor) and torch_private.base_of(result) is not None


def _is_minus_inf(value: object) -> bool:
    return isinstance(value, float) and value == -math.inf


def _pass_on_to_statistics(result: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A running mean turns NaN just when the norm's output does, so it needs no check."""
    mean: Any = kwargs.get("running_mean", args[1] if len(args) > 1 else None)
    updates = kwargs.get("training") or kwargs.get("use_input_stats")
    if updates and is_float(mean) and (sources := sources_of(result)):
        mark(mean, sources)
