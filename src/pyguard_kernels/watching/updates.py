"""Checks the parameters that an optimizer step has just written."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from pyguard_kernels.diagnosis.evidence import Facts, Rule, Where
from pyguard_kernels.diagnosis.origins import explain_update
from pyguard_kernels.diagnosis.report import Report
from pyguard_kernels.runtime import backend, shards
from pyguard_kernels.runtime.pending import settle_all
from pyguard_kernels.watching import backward, tracing
from pyguard_kernels.watching.steps import is_float


def before_step(optimizer: Any) -> None:
    """A gradient that overflowed is a failure only now, if nothing has mended it."""
    for group in optimizer.param_groups if backward.overflowed else ():
        for parameter in group["params"]:
            report = backward.overflowed.pop(id(parameter), None)
            if report and is_float(parameter.grad):
                tracing.require_finite(parameter.grad, partial(_explain_overflow, report))


def _explain_overflow(report: Callable[[Where], Report], facts: Facts, where: Where) -> Report:
    return report(where)


class Updated:
    """The parameters of one step, with a rule for each."""

    def __init__(
        self, optimizer: Any, is_watched: Callable[[Tensor], bool], name_of: Callable[[Tensor], str]
    ) -> None:
        self._optimizer, self._name_of = type(optimizer).__name__, name_of
        self._updated = [
            (parameter, group)
            for group in optimizer.param_groups
            for parameter in group["params"]
            if parameter.grad is not None and is_watched(parameter)
        ]

    def __getitem__(self, index: int) -> Rule:
        return tracing.failing_rule(partial(self._explain, index))

    def check(self) -> None:
        native, results = backend.native, []  # type: ignore[var-annotated]
        parameters = tuple(parameter for parameter, _ in self._updated)
        try:
            is_done = not parameters or native.scan_finite_list(parameters, results)
        except (native.Unserved, native.TooManyDims):
            is_done = False
        if results:
            settle_all(results, self)
        for index, parameter in enumerate(() if is_done else parameters):
            if is_float(own := shards.local(parameter)):
                tracing.require_finite(own, partial(self._explain, index))

    def _explain(self, index: int, facts: Facts, where: Where) -> Report | None:
        if facts.negative_inf == facts.count:
            return None  # a learned table may have -Inf where a choice is forbidden
        parameter, group = self._updated[index]
        settings = {key: float(group[key]) for key in ("lr", "eps") if _is_number(group.get(key))}
        return explain_update(self._optimizer, self._name_of(parameter), facts, settings, where)


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float, Tensor))
