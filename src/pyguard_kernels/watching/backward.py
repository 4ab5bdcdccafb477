"""Checks the gradients that each op sends back. One that reaches a leaf as NaN is a failure.

The hooks are on the nodes of the autograd graph. A hook on a tensor would see only the sum of what
its users send back, and could not say which of them sent the NaN.
"""

import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.compiler import is_dynamo_compiling
from torch.utils.hooks import RemovableHandle

from pyguard_kernels.diagnosis.evidence import Facts, Rule, Where
from pyguard_kernels.diagnosis.origins import Reached, explain_discarded, explain_gradient
from pyguard_kernels.diagnosis.reasons import Event
from pyguard_kernels.diagnosis.report import Report
from pyguard_kernels.runtime import torch_private
from pyguard_kernels.runtime.failures import explained
from pyguard_kernels.runtime.hooks.scalers import overflow_is_expected
from pyguard_kernels.runtime.pending import settle
from pyguard_kernels.runtime.reading import scan
from pyguard_kernels.watching import catalogue, mending, tracing
from pyguard_kernels.watching.steps import IS_FINITE, Step, is_float

OWNER = "pyguard step"  # the key, in a node's metadata, of the step that made it

# These pass a gradient on with its values unchanged. Looking through them saves most checks.
_RESHAPES = {f"{op}Backward0" for op in ("T", "Transpose", "Permute", "View", "UnsafeView")}
_PASSIVE = {f"{op}Backward0" for op in ("Add", "Sub", "Sum", "Mean", "Clone", "Expand", "Select")}


class _Stage:
    """One node. It holds no node, so that its hook and the graph form no cycle."""

    def __init__(self, kind: str, step: Step | None) -> None:
        self.kind, self.step = kind, step
        self.senders: list[tuple[_Stage, int]] = []  # each with the number of its edge to this one
        self.checked: list[tuple[int, Tensor | None]] = []  # its edges, and the leaf at their end
        self.unread: set[int] = set()  # those that could not be checked, such as complex ones
        self.sent: dict[int, Facts] = {}  # the gradients that were not finite

    def has_checked(self, index: int) -> bool:
        return index not in self.unread and any(index == edge for edge, _ in self.checked)


class Gradients:
    """The checks of the graph behind some tensors."""

    def __init__(
        self, roots: Iterable[Tensor], name_of: Callable[[Tensor], str], is_on: Callable[[], bool]
    ) -> None:
        self._name_of, self._is_on = name_of, is_on
        self._handles: list[RemovableHandle] = []
        self._stages: dict[Any, _Stage] = {}
        self.steps: list[Step] = []
        self._unvisited: list[Any] = []
        for t in roots:
            if t.grad_fn is not None:
                self._stage_of(t.grad_fn, None)
        while self._unvisited:
            self._follow(self._unvisited.pop())

    def hook(self) -> None:
        for node, stage in self._stages.items():
            if stage.checked:
                check = partial(_check, stage, self._name_of, self._is_on)
                self._handles.append(node.register_hook(check))
        self._stages.clear()

    def unhook(self, keeps_graph: bool) -> None:
        for handle in self._handles:
            handle.remove()
        for step in () if keeps_graph or mending.bad_gradients else self.steps:
            if step.is_singular and not step.may_be_bad:
                step.arguments = None

    def _stage_of(self, node: Any, user: Step | None) -> _Stage:
        if (stage := self._stages.get(node)) is None:
            if step := node.metadata.get(OWNER):
                self.steps.append(step)
            elif user and torch_private.number_of_node(node) >= user.first_node:
                step = user
            stage = self._stages[node] = _Stage(type(node).__name__, step)
            self._unvisited.append(node)
        return stage

    def _follow(self, node: Any) -> None:
        stage = self._stages[node]
        step = stage.step
        computes = _may_spoil(step) if step else isinstance(node, BackwardCFunction)
        computes = computes and stage.kind not in _PASSIVE and stage.kind not in _RESHAPES
        for index, (earlier, _) in enumerate(node.next_functions):
            user = stage.step
            while type(earlier).__name__ in _RESHAPES:
                if step := earlier.metadata.get(OWNER):
                    self.steps.append(user := step)
                earlier = earlier.next_functions[0][0]
            if type(earlier).__name__ == "AccumulateGrad":
                stage.checked.append((index, earlier.variable))
            elif earlier is not None:
                self._stage_of(earlier, user).senders.append((stage, index))
                if computes:
                    stage.checked.append((index, None))


def _may_spoil(step: Step) -> bool:
    """The other steps' gradients are checked only where they reach a leaf."""
    return step.op not in catalogue.SMOOTH or step.is_half or step.may_be_bad


def _check(
    stage: _Stage,
    name_of: Callable[[Tensor], str],
    is_on: Callable[[], bool],
    gradients: Any,
    _: Any,
) -> None:
    if is_dynamo_compiling():  # compiled autograd traces the hooks
        return _untraced_check(stage, name_of, is_on, gradients, None)
    if not is_on():
        return
    with torch_private.no_torch_function():
        for index, leaf in stage.checked:
            gradient = gradients[index]
            if not is_float(gradient) or torch_private.is_batched_by_autograd(gradient):
                stage.unread.add(index)
                continue
            if (outcome := scan(gradient, IS_FINITE)) is None:
                continue
            rule: Rule = explained(IS_FINITE, partial(_note, stage, index))
            if leaf is not None:
                rule = tracing.failing_rule(partial(_at_leaf, stage, index, leaf, name_of))
            settle(outcome, (rule,))


_untraced_check: Callable[..., None] = torch_private.untraced(_check)
torch_private.never_compile(_check.__code__)  # a compiled function may call backward


def _note(stage: _Stage, index: int, rule: Rule, facts: Facts, where: Where) -> None:
    stage.sent[index] = facts


def _at_leaf(
    stage: _Stage,
    index: int,
    leaf: Tensor,
    name_of: Callable[[Tensor], str],
    facts: Facts,
    where: Where,
) -> Report | None:
    if overflow_is_expected():
        return None

    def report() -> Report:
        with torch.no_grad():
            return _report(stage, facts, f"the gradient of {name_of(leaf)}", where)

    return None if mending.may_be_mended(leaf, facts, report) else report()


def _report(stage: _Stage, facts: Facts, what: str, where: Where) -> Report:
    reached, later = Reached(what, where), stage
    while sender := _bad_sender(stage):
        later, (stage, facts) = stage, sender
    if (step := stage.step) is None:
        # It has no line. The nearest is that of the op which sent it its gradient.
        near = next((s.step for s, _ in (*stage.senders, (later, 0)) if s.step), None)
        op = re.sub(r"Backward\d*$", "", stage.kind)
        return explain_gradient(
            Event(op, tracing.where_of(near) if near else where, facts), reached
        )
    if step.facts:
        report = tracing.report_from((step,), step.has_nan, reached, explain_discarded)
        assert report
        return report
    return explain_gradient(tracing.event_of(step, facts), reached)


def _bad_sender(stage: _Stage) -> tuple[_Stage, Facts] | None:
    """The nearest node that sent `stage` a bad gradient, through nodes that were not checked."""
    found, seen, unvisited = [], {stage}, [stage]
    for each in unvisited:
        for sender, index in each.senders:
            if facts := sender.sent.get(index):
                found.append((sender, facts))
            elif sender not in seen and not sender.has_checked(index):
                seen.add(sender)
                unvisited.append(sender)
    return max(found, key=lambda pair: pair[1].nan > 0, default=None)
