"""What a scan returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

from pyguard_kernels.diagnosis.evidence import Facts, Number, Rule, Where
from pyguard_kernels.diagnosis.message import explain
from pyguard_kernels.diagnosis.report import Report
from pyguard_kernels.scanning import findings as rules
from pyguard_kernels.scanning.files import Skipped
from pyguard_kernels.scanning.findings import Finding, source_order
from pyguard_kernels.scanning.inspection import Source, Unreadable
from pyguard_kernels.scanning.kinds import glob_of, kinds_of, total_of
from pyguard_kernels.scanning.preview import Preview
from pyguard_kernels.scanning.settings import Settings
from pyguard_kernels.scanning.suggestions import suggest_settings
from pyguard_kernels.scanning.tally import Group, Tally
from pyguard_kernels.scanning.views import json_view, page, text


@dataclass(frozen=True)
class BadSample:
    source: Source  # the path, or the index in the data set
    values: dict[Number, int]  # how often each bad value occurs; the lowest 256 of them
    facts: Facts = field(repr=False)
    picture: Preview | None = field(repr=False)  # for the worst few
    _rule: Rule = field(repr=False)
    _hints: Sequence[str] = field(repr=False)

    @cached_property
    def report(self) -> Report:
        """As a failed check would give it, but with hints drawn from the whole set."""
        place = [("source", text.name_of(self.source))]
        return explain(self._rule, self.facts, Where(), place, self._hints)


@dataclass(frozen=True, repr=False)
class ScanResult:
    settings: Settings
    unit: str  # "file" or "sample"
    scanned: int  # the unreadable ones too
    total: int | None  # how many there are, if that is known
    interrupted: bool
    bad: list[BadSample]  # in order of source
    unreadable: list[Unreadable]
    skipped: Skipped
    findings: list[Finding]
    histogram: dict[Number, int]  # of every value, after the mapping
    groups: list[Group]

    @property
    def ok(self) -> bool:
        has_error = any(finding.severity == "error" for finding in self.findings)
        return not (self.bad or self.unreadable or self.interrupted or has_error)

    @property
    def missing_classes(self) -> list[int]:
        """The classes that never occur, ignored ones aside."""
        return [missing for gap in self.gaps for missing in gap]

    @property
    def gaps(self) -> list[range]:
        """`missing_classes` as ranges, since a table of ids may have a billion rows."""
        size = self.settings.num_classes or 0
        known = (*self.histogram, *self.settings.ignore_index)
        taken = sorted(value for value in known if isinstance(value, int) and 0 <= value < size)
        return [gap for a, b in pairwise((-1, *taken, size)) if (gap := range(a + 1, b))]

    def to_dict(self) -> dict[str, Any]:
        """Plain data that `json.dumps` takes."""
        return json_view.render(self)

    def to_html(self) -> str:
        """A page that needs no other file."""
        return page.render(self)

    def __bool__(self) -> bool:
        return self.ok  # or `assert pg.scan(...)` would always pass

    def __repr__(self) -> str:
        return text.render(self)

    def _repr_html_(self) -> str:
        return page.render(self, embedded=True)


def conclude(
    tally: Tally,
    unit: str,
    total: int | None,
    skipped: Skipped,
    limit: int | None,
    interrupted: bool,
) -> ScanResult:
    settings, rule = tally.settings, tally.settings.rule
    groups = [tally.groups[key] for key in sorted(tally.groups)]
    kinds = kinds_of(groups)
    is_mixed = bool(kinds) and len(kinds) + any(group.is_colour_coded for group in groups) > 1
    is_complete = not interrupted and (tally.count != limit or tally.count == total)
    findings = [rules.mixed_folder(kinds, groups, settings)] if is_mixed else []
    bad = []
    for kind in kinds:
        causes = rules.likely_causes(kind, settings)
        hints = [cause.text for cause in causes]
        bad += [
            BadSample(c.source, c.values, c.facts, c.picture, rule, hints) for c in kind.culprits
        ]
        own = [
            *rules.ruinous_labels(kind, settings, is_complete),
            *rules.lossy_files(kind),
            *causes,
        ]
        if settings.num_classes is None:
            own += suggest_settings(kind, settings)
        findings += [_about(finding, kind.groups) for finding in own] if is_mixed else own
    for group in groups:
        if group.colour_count:
            finding = rules.colour_images(group)
            findings.append(_about(finding, [group]) if is_mixed else finding)
    return ScanResult(
        settings,
        unit,
        tally.count,
        total,
        interrupted,
        sorted(bad, key=lambda entry: source_order(entry.source)),
        sorted(tally.unreadable, key=lambda entry: source_order(entry.source)),
        skipped,
        findings,
        total_of(kind.histogram for kind in kinds).in_order(),
        groups,
    )


def _about(finding: Finding, groups: Sequence[Group]) -> Finding:
    glob = glob_of(groups)
    return replace(
        finding, glob=glob, settings=finding.settings and {"glob": glob, **finding.settings}
    )
