"""One call of a watched module. The outermost one has the model's inputs and outputs."""

import weakref
from typing import Any

import torch
from torch import nn
from torch.nn import Module

from pyguard_kernels.runtime import torch_private
from pyguard_kernels.runtime.site import record_site
from pyguard_kernels.watching import backward, mode, outputs, steps
from pyguard_kernels.watching.blocks import progress, watches
from pyguard_kernels.watching.mode import as_plain_tensors
from pyguard_kernels.watching.steps import Step, floats_in, sources_of
from pyguard_kernels.watching.training import name_of, resume, the_mode

# Out of training these have a fast path, which they leave if any mode is on.
_WITH_FAST_PATH = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


class Visit:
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
            self._was_shown = the_mode.show(not (self._is_opaque or self._is_in_compiled_code))
        state.place = self._place

    def _begin_pass(self) -> None:
        resume()
        progress.has_called_model = True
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
            the_mode.show(self._was_shown)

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
            backward.Gradients(roots, name_of, lambda: bool(watches)).hook()


def visit_of(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Visit | None:
    if torch_private.may_be_the_compilers(module):
        module = torch_private.uncompiled(module)
        # A graph also returns what its backward pass needs, and that may be NaN by right.
        if torch_private.may_be_the_compilers(module) and torch_private.is_running_compiled_code():
            return None
    if mode.thread.place is not None:
        return Visit(module, module, args, kwargs)
    for opened in watches:
        if (model := opened.model_of(module)) is not None:
            return Visit(model, module, args, kwargs)
    return None
