"""Checks the parameters that an optimizer step has just written."""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from pyguard_kernels.diagnosis.evidence import Facts, Rule, Where
from pyguard_kernels.diagnosis.origins import explain_update
from pyguard_kernels.diagnosis.report import Report
from pyguard_kernels.runtime import kinds, shards
from pyguard_kernels.runtime.gradients import ListScan, parameters_of
from pyguard_kernels.runtime.pending import settle_all
from pyguard_kernels.runtime.reading import scan_list
from pyguard_kernels.watching import tracing
from pyguard_kernels.watching.steps import is_float, sources_of

# For each optimizer, by each parameter's id: whether it has held -Inf before a step. A learned
# table does, where a choice is forbidden.
_has_minus_inf: WeakKeyDictionary[Any, dict[int, bool]] = WeakKeyDictionary()


def before_step(optimizer: Any) -> None:
    """Looks at each parameter once. From then on the check after each step knows what it held."""
    known = _has_minus_inf.setdefault(optimizer, {})
    parameters = parameters_of(optimizer)
    if len(known) == len(parameters) or kinds.is_capturing():
        return
    new = tuple(parameter for parameter in parameters if id(parameter) not in known)
    known.update(dict.fromkeys(map(id, new), False))
    while new and (bad := ListScan(new).first_bad()):
        index, facts = bad
        known[id(new[index])], new = facts.negative_inf > 0, new[index + 1 :]


class Updated:
    """The parameters of one step, with a rule for each."""

    def __init__(
        self, optimizer: Any, is_watched: Callable[[Tensor], bool], name_of: Callable[[Tensor], str]
    ) -> None:
        self._optimizer, self._name_of = type(optimizer).__name__, name_of
        self._has_minus_inf = _has_minus_inf.get(optimizer, {})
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
        listed: tuple[Tensor | None, ...] = parameters
        if any(self._has_minus_inf.values()):  # a launch reports only its first bad tensor
            listed = tuple(None if self._has_minus_inf.get(id(t)) else t for t in parameters)
        is_done = not parameters or scan_list(listed, results)
        if results:
            settle_all(results, self)
        for index, parameter in enumerate(() if is_done and listed is parameters else parameters):
            is_checked = is_done and listed[index] is not None
            if not is_checked and is_float(own := shards.local(parameter)):
                tracing.require_finite(own, partial(self._explain, index))

    def _explain(self, index: int, facts: Facts, where: Where) -> Report | None:
        parameter, group = self._updated[index]
        if facts.negative_inf == facts.count:
            is_masked = is_float(parameter) and any(step.has_inf for step in sources_of(parameter))
            is_old = self._has_minus_inf.get(id(parameter), True)
            self._has_minus_inf[id(parameter)] = True
            if is_old or is_masked:
                return None
        settings = {key: float(group[key]) for key in ("lr", "eps") if _is_number(group.get(key))}
        return explain_update(self._optimizer, self._name_of(parameter), facts, settings, where)


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float, Tensor))
