"""Turns a native result into a report, and reports into one error."""

import warnings
from collections.abc import Sequence
from typing import Any, Protocol

from pyguard_kernels.diagnosis.evidence import EMPTY_MEAN, Facts, Rule, RuleFields, Where
from pyguard_kernels.diagnosis.message import Row, explain, explain_empty_mean
from pyguard_kernels.diagnosis.report import GuardError, GuardWarning, Report
from pyguard_kernels.runtime.site import Site, locate


class Rules(Protocol):
    """The rule for each tensor of a native call, by the number that the call gives it."""

    def __getitem__(self, subject: int, /) -> RuleFields: ...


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
    rule, where = Rule(*rules[facts.subject]), locate(site)
    if facts.verdict == EMPTY_MEAN:
        warn(explain_empty_mean(rule, facts, where), where)
        return None
    return explain(rule, facts, where, notes)


def as_error(reports: Sequence[Report], unlisted: int = 0) -> GuardError:
    """The first report in full, then the first line and the place of each later one."""
    lines = [reports[0].message]
    for report in reports[1:]:
        headline, *rest = report.message.split("\n")
        lines += [f"  also: {headline}", *(f"      {line}" for line in rest[:1] if "-->" in line)]
    if unlisted:
        lines.append(f"  also: {unlisted:,} more checks failed")
    return GuardError("\n".join(lines), reports[0])
