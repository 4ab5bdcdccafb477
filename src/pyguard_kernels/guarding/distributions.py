"""Gives a report for what `torch.distributions` refuses, before any guarded op has seen it.

Torch still decides what is valid. Only its error is replaced, so a valid program, compiled or not,
runs exactly the code that it ran before.
"""

import math
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints, distribution

from pyguard_kernels.diagnosis import distributions as wording
from pyguard_kernels.diagnosis.evidence import FINITE, RANGE, WHOLE, Facts, Role, Rule, Where
from pyguard_kernels.diagnosis.message import explain
from pyguard_kernels.diagnosis.report import Report
from pyguard_kernels.guarding.errors import ValueGuardError
from pyguard_kernels.guarding.patching import shared
from pyguard_kernels.guarding.readable import is_readable
from pyguard_kernels.runtime import kinds, torch_private
from pyguard_kernels.runtime.reading import describe_values, find_offenders
from pyguard_kernels.runtime.site import locate


def trace(t: Tensor) -> Report | None:
    """`watch` replaces this with a function that knows where the NaN in `t` was made."""
    return None


@shared
def explaining_distributions() -> Iterator[None]:
    vars(distribution)["ValueError"] = _error  # that module's `raise` looks here first
    try:
        yield
    finally:
        del vars(distribution)["ValueError"]


def _error(message: str) -> ValueError:
    refusal = torch_private.refusal_in(sys._getframe(1))
    if refusal is None or not is_readable(refusal.checked):
        return ValueError(message)
    with torch.no_grad(), torch_private.no_torch_function():
        report = _explain(refusal, locate())
    return ValueGuardError(report.message, report)


def _explain(refusal: torch_private.Refusal, where: Where) -> Report:
    op, name, constraint = type(refusal.distribution).__name__, refusal.name, refusal.constraint
    t, is_finite = refusal.given, Rule(FINITE, 0, 0, None, op, name)
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    if (facts := find_offenders(t, is_finite)) and facts.nan:
        return trace(t) or wording.explain_nan(is_finite, _facts_where(t.isnan(), t), where)
    if t is not refusal.checked and (report := _before_normalising(t, is_finite, where)):
        return report
    bad = ~constraint.check(refusal.checked)
    if bad.shape != refusal.checked.shape:
        return wording.explain_events(is_finite, _facts_where(bad, bad), str(constraint), where)
    t = refusal.checked
    if (rule := _closed_rule(constraint, op, name)) and (facts := find_offenders(t, rule)):
        return explain(rule, facts, where)
    low, high = _bounds(constraint)
    rule = Rule(RANGE, low, high, None, op, name)
    return wording.explain_bounds(rule, _facts_where(bad, t), _in_words(constraint), where)


def _before_normalising(t: Tensor, rule: Rule, where: Where) -> Report | None:
    """`Categorical` checks its rows once it has normalised them, when a bad one is all NaN."""
    if (is_inf := t == math.inf).any():
        return wording.explain_nan(rule, _facts_where(is_inf, t), where)
    if rule.name == "probs" and (is_negative := t < 0).any():
        weights = rule._replace(test=RANGE, high=math.inf)
        return wording.explain_bounds(weights, _facts_where(is_negative, t), "at least 0", where)
    is_empty = (t == (-math.inf if rule.name == "logits" else 0)).all(-1)
    if not is_empty.any():
        return None
    dtype, rows = kinds.dtype_name(t.dtype), _facts_where(is_empty, t.amax(-1))
    return wording.explain_empty_rows(t.shape[-1], dtype, rule, rows, where)


def _facts_where(bad: Tensor, t: Tensor) -> Facts:
    """As if a check had refused the elements of `t` at which `bad` is set."""
    places = find_offenders(bad.to(torch.uint8), Rule(WHOLE, 0, 0, None, "", ""))
    whole, offenders = describe_values(t), describe_values(t[bad])
    assert places and whole and offenders
    return replace(
        offenders,
        shape=whole.shape,
        positions=places.positions,
        last_position=places.last_position,
        lowest=whole.lowest,
        highest=whole.highest,
    )


def _bounds(constraint: Any) -> tuple[float, float]:
    """A bound that is a tensor, such as `Uniform`'s, differs from element to element."""
    low, high = getattr(constraint, "lower_bound", None), getattr(constraint, "upper_bound", None)
    is_number = (int, float)
    return (
        low if isinstance(low, is_number) else -math.inf,
        high if isinstance(high, is_number) else math.inf,
    )


def _closed_rule(constraint: Any, op: str, name: str) -> Rule | None:
    """The rule of a constraint that the hints for classes or probabilities know."""
    low, high = _bounds(constraint)
    if isinstance(constraint, constraints.integer_interval) and low == 0 and high < math.inf:
        return Rule(WHOLE, 0, high, None, op, name, "index")
    role: Role = "target" if name == wording.SAMPLE else "probability"
    is_unit = isinstance(constraint, constraints.interval) and (low, high) == (0, 1)
    if is_unit or constraint is constraints.boolean:
        return Rule(RANGE, 0, 1, None, op, name, role)
    return None


def _in_words(constraint: Any) -> str:
    low, _ = _bounds(constraint)
    if constraint is constraints.boolean:
        return "0 or 1"
    if constraint is constraints.nonnegative_integer:
        return "a whole number of at least 0"
    if isinstance(constraint, constraints.greater_than) and low > -math.inf:
        return f"above {low:g}"
    if isinstance(constraint, constraints.greater_than_eq) and low > -math.inf:
        return f"at least {low:g}"
    bounds = [getattr(constraint, end, None) for end in ("lower_bound", "upper_bound")]
    if any(isinstance(bound, Tensor) and bound.numel() > 1 for bound in bounds):
        return "within the bounds that the other parameters set"
    return f"in {constraint}"
