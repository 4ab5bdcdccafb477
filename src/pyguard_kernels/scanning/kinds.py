"""Groups of files that are one set of labels, however each file happens to be stored."""

import glob
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from pyguard_kernels.diagnosis.evidence import Facts
from pyguard_kernels.scanning.histogram import Histogram, total_of
from pyguard_kernels.scanning.inspection import Culprit
from pyguard_kernels.scanning.settings import Settings
from pyguard_kernels.scanning.tally import Group

_LEVELS_OF_AN_IMAGE = 100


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

    @property
    def bad_count(self) -> int:
        """Of files or samples."""
        return len({culprit.source for culprit in self.culprits})

    def facts(self, settings: Settings) -> Facts | None:
        """As if all the labels were one tensor; None if it would pass."""
        total = self.histogram.total
        shape = (1, total) if any(group.is_spatial for group in self.groups) else (total,)
        parts = [culprit.facts for culprit in self.culprits]
        facts = self.histogram.facts(settings, shape, parts)
        return replace(facts, dtype=parts[0].dtype) if facts and parts else facts


def glob_of(groups: Sequence[Group]) -> str:
    suffixes = {group.suffix for group in groups}
    return f"*{glob.escape(groups[0].ending)}{suffixes.pop() if len(suffixes) == 1 else '.*'}"


def set_images_apart(groups: Sequence[Group]) -> None:
    """Marks the grey images that lie beside the labels. Folder names and values must agree."""
    labels = [len(group.histogram.counts) for group in groups if group.side == "labels"]

    def is_images(group: Group) -> bool:
        levels = len(group.histogram.counts)
        if group.side == "labels" or group.is_colour_coded or levels < _LEVELS_OF_AN_IMAGE:
            return False
        if group.side == "images":
            return any(other.side != "images" for other in groups)
        return bool(labels) and levels > 2 * max(labels) and len(group.culprits) == group.count

    for group in groups:
        group.holds_images = is_images(group)


def kinds_of(groups: Iterable[Group]) -> list[Kind]:
    """JPEGs stand apart: beside lossless files they are more often the images than the masks."""
    members = defaultdict(list)
    for group in groups:
        if not group.is_colour_coded and not group.holds_images:
            members[group.ending, group.is_lossy].append(group)
    return [
        Kind(
            kind,
            total_of(group.histogram for group in kind),
            [culprit for group in kind for culprit in group.culprits],
        )
        for kind in members.values()
    ]
