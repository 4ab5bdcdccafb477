"""What a scan found, as the views read it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice, pairwise

from pyguard_kernels.diagnosis.evidence import Facts, Number, Rule, Where
from pyguard_kernels.diagnosis.message import explain
from pyguard_kernels.diagnosis.report import Report
from pyguard_kernels.scanning.findings.finding import Finding
from pyguard_kernels.scanning.histogram import MOST_CLASSES
from pyguard_kernels.scanning.preview import Preview
from pyguard_kernels.scanning.settings import Settings
from pyguard_kernels.scanning.sources import Source, Unreadable, name_of
from pyguard_kernels.scanning.tally import Group
from pyguard_kernels.scanning.walk import Skipped


@dataclass(frozen=True)
class BadSample:
    source: Source  # the path, or the index in the data set
    values: dict[Number, int]  # how often each bad value occurs; the lowest 256 of them
    facts: Facts = field(repr=False)
    picture: Preview | None = field(repr=False)  # for the worst few
    _rule: Rule = field(repr=False)
    _hints: Sequence[str] = field(repr=False)
    part: str = ""  # which array or frame, in a file that has several

    @property
    def name(self) -> str:
        return name_of(self.source, self.part)

    @cached_property
    def report(self) -> Report:
        """As a failed check would give it, but with hints drawn from the whole set."""
        place = [("source", self.name)]
        return explain(self._rule, self.facts, Where(), place, self._hints)


@dataclass(frozen=True, repr=False)
class Summary:
    settings: Settings
    unit: str  # "file" or "sample"
    scanned: int  # the unreadable ones too
    total: int | None  # how many there are, if that is known
    interrupted: bool
    bad: list[BadSample]  # in order of source
    unreadable: list[Unreadable]
    skipped: Skipped
    findings: list[Finding]
    histogram: dict[Number, int]  # after the mapping
    unlisted: int  # labels that `histogram` leaves out, where the values are very many
    groups: list[Group]

    @property
    def ok(self) -> bool:
        has_error = any(finding.severity == "error" for finding in self.findings)
        return not (self.bad or self.unreadable or self.interrupted or has_error)

    @property
    def missing_classes(self) -> list[int]:
        """The classes that never occur, ignored ones aside; the first 2**20 of them."""
        return list(islice(chain.from_iterable(self.gaps), MOST_CLASSES))

    @property
    def gaps(self) -> list[range]:
        """`missing_classes` as ranges, since a table of ids may have a billion rows."""
        size = self.settings.num_classes or 0
        size = min(size, MOST_CLASSES) if self.unlisted else size
        known = (*self.histogram, *self.settings.ignore_index)
        taken = sorted(value for value in known if isinstance(value, int) and 0 <= value < size)
        return [gap for a, b in pairwise((-1, *taken, size)) if (gap := range(a + 1, b))]
