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
from pyguard_kernels.scanning.walk import SkippedFiles


@dataclass(frozen=True)
class BadSample:
    """A file or a sample with bad labels, as listed in `ScanResult.bad`.

    Attributes:
        source: Its path, or its index in the data set.
        values: How often each bad value occurs in it, for the lowest 256 of them.
        part: Which array or frame it is, in a file that has several.

    >>> (sample,) = pg.scan([{"labels": [0, 1]}, {"labels": [255, 255]}], 2).bad
    >>> sample.source, sample.values
    (1, {255: 2})
    """

    source: Source
    values: dict[Number, int]
    facts: Facts = field(repr=False)
    picture: Preview | None = field(repr=False)  # for the worst few
    _rule: Rule = field(repr=False)
    _hints: Sequence[str] = field(repr=False)
    part: str = ""

    @property
    def name(self) -> str:
        """What the report calls it. For a file, that is its path and any `part`.

        >>> pg.scan([{"labels": [0, 1]}, {"labels": [1, 255]}], 2).bad[0].name
        'sample 1'
        """
        return name_of(self.source, self.part)

    @cached_property
    def report(self) -> Report:
        """The `Report` that a failed check would give, with hints drawn from the whole set.

        >>> report = pg.scan([{"labels": [0, 1]}, {"labels": [1, 255]}], 2).bad[0].report
        >>> report.positions, report.values
        ([(1,)], [255])
        """
        place = [("source", self.name)]
        return explain(self._rule, self.facts, Where(), place, self._hints)


@dataclass(frozen=True, repr=False)
class Summary:
    settings: Settings
    unit: str  # "file" or "sample"
    scanned: int
    total: int | None
    interrupted: bool
    bad: list[BadSample]
    unreadable: list[Unreadable]
    skipped: SkippedFiles
    findings: list[Finding]
    histogram: dict[Number, int]
    unlisted: int
    groups: list[Group]

    @property
    def ok(self) -> bool:
        """Whether the scan ran to its end with no bad label, unreadable source or other error.

        >>> samples = [{"labels": [0, 1]}, {"labels": [1, 2]}]
        >>> pg.scan(samples, 3).ok, pg.scan(samples, 2).ok
        (True, False)
        """
        has_error = any(finding.severity == "error" for finding in self.findings)
        return not (self.bad or self.unreadable or self.interrupted or has_error)

    @property
    def missing_classes(self) -> list[int]:
        """The classes that never occur and are not ignored, up to the first 2**20 of them.

        >>> pg.scan([{"labels": [0, 1, 4]}], 5).missing_classes
        [2, 3]
        """
        return list(islice(chain.from_iterable(self.gaps), MOST_CLASSES))

    @property
    def gaps(self) -> list[range]:
        """The missing classes as ranges, which suits a table with very many rows.

        >>> pg.scan([{"labels": [0, 1, 4]}], 1000).gaps
        [range(2, 4), range(5, 1000)]
        """
        size = self.settings.num_classes or 0
        size = min(size, MOST_CLASSES) if self.unlisted else size
        known = (*self.histogram, *self.settings.ignore_index)
        taken = sorted(value for value in known if isinstance(value, int) and 0 <= value < size)
        return [gap for a, b in pairwise((-1, *taken, size)) if (gap := range(a + 1, b))]
