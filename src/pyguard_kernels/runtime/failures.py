"""Turns a native result into a report, and reports into one error."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from pyguard_kernels.diagnosis.evidence import EMPTY_MEAN, Facts, Rule, RuleFields, Where
from pyguard_kernels.diagnosis.message import Row, explain, explain_empty_mean
from pyguard_kernels.diagnosis.report import GuardError, GuardWarning, Report
from pyguard_kernels.runtime.site import Site, locate

_MAX_LISTED = 8  # later failures are only counted, which bounds memory


class Rules(Protocol):
    """The rule for each tensor of a native call, by the number that the call gives it."""

    def __getitem__(self, subject: int, /) -> RuleFields: ...


class Explained(Rule):
    """A rule whose caller words the report or only wants the facts.

    `explain` is called when bad values are read, which may be later and on another thread. If it
    returns None they are no failure.
    """

    explain: Callable[[Rule, Facts, Where], Report | None]


def explained(rule: Rule, explain: Callable[[Rule, Facts, Where], Report | None]) -> Explained:
    worded = Explained._make(rule)
    worded.explain = explain
    return worded


def as_rule(fields: RuleFields) -> Rule:
    return fields if isinstance(fields, Rule) else Rule(*fields)


def renamed(rule: Rule, name: str) -> Rule:
    test, low, high, ignore_index, op, _, role, origin = rule
    plain = Rule(test, low, high, ignore_index, op, name, role, origin)
    return explained(plain, rule.explain) if isinstance(rule, Explained) else plain


def warn(report: Report, where: Where) -> None:
    """Issues a GuardWarning, which Python's default filter shows once for each call site."""
    path, line = where.frames[-1][:2] if where.frames else ("<unknown>", 0)
    warnings.warn_explicit(
        report.message, GuardWarning, path, line, registry=_shown.setdefault(path, {})
    )


_shown: dict[str, dict[Any, Any]] = {}


def read(facts: Facts, rules: Rules, site: Site | None, notes: Sequence[Row] = ()) -> Report | None:
    """The report of a failure; None if the facts only called for a warning."""
    rule, where = as_rule(rules[facts.subject]), locate(site)
    if isinstance(rule, Explained):
        report = rule.explain(rule, facts, where)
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


@dataclass
class Failures:
    """Those that one error will stand for, oldest first."""

    reports: list[Report] = field(default_factory=list)
    unlisted: int = 0
    crash: Exception | None = None  # CUDA's own error, if the context has died
    mended: int = 0  # how many of them a backward pass has already cleaned up after

    @property
    def count(self) -> int:
        return len(self.reports) + self.unlisted

    def __bool__(self) -> bool:
        return bool(self.reports or self.crash)

    def add(self, report: Report) -> None:
        if len(self.reports) < _MAX_LISTED:
            self.reports.append(report)
        else:
            self.unlisted += 1

    def extend(self, later: "Failures") -> None:
        for report in later.reports:
            self.add(report)
        self.unlisted += later.unlisted
        self.crash = self.crash or later.crash

    def take_first(self, count: int) -> "Failures":
        """With the last report go those that are only counted."""
        first, self.reports = Failures(self.reports[:count]), self.reports[count:]
        if not self.reports:
            first.unlisted, self.unlisted = self.unlisted, 0
        self.mended = max(self.mended - first.count, 0)
        return first

    def as_guard_error(self) -> GuardError:
        error = as_error(self.reports, self.unlisted)
        error.__cause__ = self.crash
        return error

    def as_error(self) -> Exception:
        return self.crash if self.crash and not self.reports else self.as_guard_error()
