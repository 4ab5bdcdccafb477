"""Turns a native result into a report, and reports into one error."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from pyguard_kernels.diagnosis.evidence import EMPTY_MEAN, Facts, Rule, RuleFields, Where
from pyguard_kernels.diagnosis.message import Row, explain, explain_empty_mean
from pyguard_kernels.diagnosis.report import GuardError, GuardWarning, Report
from pyguard_kernels.runtime.site import Site, locate


class Rules(Protocol):
    """The rule for each tensor of a native call, by the number that the call gives it."""

    def __getitem__(self, subject: int, /) -> RuleFields: ...


class Explained(tuple[Any, ...]):
    """A rule's fields, for a check whose caller words the report or only wants the facts.

    `explain` is called when bad values are read, which may be later and on another thread. If it
    returns None they are no failure.
    """

    explain: Callable[[Rule, Facts, Where], Report | None]


def explained(fields: RuleFields, explain: Callable[[Rule, Facts, Where], Report | None]) -> Any:
    rule = Explained(fields)
    rule.explain = explain
    return rule


def warn(report: Report, where: Where) -> None:
    """Issues a GuardWarning, which Python's default filter shows once for each call site."""
    path, line = where.frames[-1][:2] if where.frames else ("<unknown>", 0)
    warnings.warn_explicit(
        report.message, GuardWarning, path, line, registry=_shown.setdefault(path, {})
    )


_shown: dict[str, dict[Any, Any]] = {}


def read(
    findings: dict[str, Any], rules: Rules, site: Site | None, notes: Sequence[Row] = ()
) -> Report | None:
    """The report of a failure; None if the findings only called for a warning."""
    facts = Facts(**findings)
    fields: tuple[Any, ...] = rules[facts.subject]
    rule, where = Rule(*fields), locate(site)
    if isinstance(fields, Explained):
        report = fields.explain(rule, facts, where)
        return report and annotate(report, rule, facts)
    if facts.verdict == EMPTY_MEAN or rule.role == "mean":
        warn(explain_empty_mean(rule, facts, where), where)
        return None
    return annotate(explain(rule, facts, where, notes), rule, facts)


def annotate(report: Report, rule: Rule, facts: Facts) -> Report:
    """Guard and watch replace this with a function that names the samples."""
    return report


def as_error(reports: Sequence[Report], unlisted: int = 0) -> GuardError:
    """The first report in full, then the first line and the place of each later one."""
    lines = [reports[0].message]
    for report in reports[1:]:
        headline, *rest = report.message.split("\n")
        lines += [f"  also: {headline}", *(f"      {line}" for line in rest[:1] if "-->" in line)]
    if unlisted:
        lines.append(f"  also: {unlisted:,} more checks failed")
    return GuardError("\n".join(lines), reports[0])
