"""Groups of files that are one set of labels, however each file happens to be stored."""

import glob
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pyguard_kernels.diagnosis.evidence import Facts
from pyguard_kernels.scanning.histogram import Histogram
from pyguard_kernels.scanning.settings import Settings
from pyguard_kernels.scanning.tally import Culprit, Group


@dataclass(frozen=True)
class Kind:
    groups: Sequence[Group]
    histogram: Histogram
    culprits: Sequence[Culprit]

    @property
    def count(self) -> int:
        return sum(group.count - group.colour_count for group in self.groups)

    @property
    def is_lossy(self) -> bool:
        return self.groups[0].is_lossy

    @property
    def folder(self) -> str:
        return os.path.commonpath([group.folder or "" for group in self.groups])

    def facts(self, settings: Settings) -> Facts:
        """As if all the labels were one tensor."""
        total = self.histogram.total
        shape = (1, total) if any(group.is_spatial for group in self.groups) else (total,)
        dtype = self.culprits[0].facts.dtype if self.culprits else "int64"
        return self.histogram.facts(settings, shape, dtype)


def glob_of(groups: Sequence[Group]) -> str:
    suffixes = {group.suffix for group in groups}
    return f"*{glob.escape(groups[0].ending)}{suffixes.pop() if len(suffixes) == 1 else '.*'}"


def total_of(histograms: Iterable[Histogram]) -> Histogram:
    total = Histogram()
    for histogram in histograms:
        total.add(histogram)
    return total


def kinds_of(groups: Iterable[Group]) -> list[Kind]:
    """JPEGs stand apart: beside lossless files they are more often the images than the masks."""
    members = defaultdict(list)
    for group in groups:
        if not group.is_colour_coded:
            members[group.ending, group.is_lossy].append(group)
    return [
        Kind(
            kind,
            total_of(group.histogram for group in kind),
            [culprit for group in kind for culprit in group.culprits],
        )
        for kind in members.values()
    ]
