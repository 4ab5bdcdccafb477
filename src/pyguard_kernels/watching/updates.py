"""Checks the parameters that an optimizer step has just written."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from pyguard_kernels.diagnosis.evidence import Facts, Rule, Where
from pyguard_kernels.diagnosis.origins import explain_update
from pyguard_kernels.diagnosis.report import Report
from pyguard_kernels.runtime import shards
from pyguard_kernels.runtime.pending import settle_all
from pyguard_kernels.runtime.reading import scan_list
from pyguard_kernels.watching import tracing
from pyguard_kernels.watching.steps import is_float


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
        results: list[Any] = []
        parameters = tuple(parameter for parameter, _ in self._updated)
        is_done = not parameters or scan_list(parameters, results)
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
