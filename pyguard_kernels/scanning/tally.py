"""Adds inspections up, by kind of file. A clean mask leaves only its counts."""

import math
import os
from collections import Counter
from dataclasses import dataclass, field
from itertools import islice

from pyguard_kernels.diagnosis.evidence import Facts, Number
from pyguard_kernels.diagnosis.numbers import show
from pyguard_kernels.scanning import preview
from pyguard_kernels.scanning.histogram import Histogram
from pyguard_kernels.scanning.inspection import (
    MOST_COLOURS,
    Colour,
    Inspection,
    Offence,
    Source,
    Unreadable,
)
from pyguard_kernels.scanning.readers import JPEG
from pyguard_kernels.scanning.settings import Settings

_PICTURES = 12
_VALUES_KEPT = 256  # for each bad mask
_EXAMPLES_KEPT = 5


@dataclass
class Culprit:
    source: Source
    facts: Facts
    values: dict[Number, int]
    picture: preview.Preview | None = None


@dataclass
class Group:
    """Files with one ending and one mode, or all the samples of a data set."""

    ending: str
    suffix: str
    mode: str
    count: int = 0
    folder: str | None = None  # the deepest one that holds them all
    is_spatial: bool = False
    histogram: Histogram = field(default_factory=Histogram)
    culprits: list[Culprit] = field(default_factory=list)
    all_ignored: list[Source] = field(default_factory=list)
    colour_count: int = 0  # images whose channels differ
    colour_examples: list[Source] = field(default_factory=list)
    colours: Counter[Colour] = field(default_factory=Counter)
    has_many_colours: bool = False

    @property
    def is_lossy(self) -> bool:
        return JPEG in self.mode

    @property
    def is_colour_coded(self) -> bool:
        """If so, the few images with equal channels are no class ids either, but all background."""
        return 2 * self.colour_count > self.count

    @property
    def verdict(self) -> str:
        if self.is_colour_coded:
            return "full colour" if self.has_many_colours else "colour-coded"
        bad = len(self.culprits) + self.colour_count
        values = [value for value in self.histogram.in_order() if value is not math.nan]
        span = f", values {show(values[0])}..{show(values[-1])}" if values else ""
        return (f"{bad:,} bad" if bad else "none bad") + span


class Tally:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.count = 0
        self.groups: dict[tuple[str, str, str], Group] = {}
        self.unreadable: list[Unreadable] = []
        self._pictured: list[Culprit] = []  # the worst, worst first

    def add(self, outcome: Inspection | Unreadable, ending: tuple[str, str] | None) -> None:
        """`ending` is a file's name ending and suffix; a sample has none."""
        self.count += 1
        if isinstance(outcome, Unreadable):
            self.unreadable.append(outcome)
            return
        key = (*ending, outcome.mode) if ending else ("", "", "")
        group = self.groups.get(key) or self.groups.setdefault(key, Group(*key))
        group.count += 1
        if ending:
            _widen_folder(group, os.path.dirname(os.path.abspath(str(outcome.source))))
        if outcome.colours is not None:
            _add_colours(group, outcome.source, outcome.colours)
            return
        group.is_spatial |= outcome.is_spatial
        group.histogram.add(outcome.histogram)
        if outcome.offence:
            group.culprits.append(self._culprit(outcome.source, outcome.offence))
        elif outcome.histogram.total > 1 and outcome.histogram.counts.keys() <= set(
            self.settings.ignore_index
        ):
            group.all_ignored.append(outcome.source)

    def _culprit(self, source: Source, offence: Offence) -> Culprit:
        culprit = Culprit(source, offence.facts, dict(islice(offence.values.items(), _VALUES_KEPT)))
        worst = self._pictured
        # Drawn now, because an augmented sample cannot be loaded again.
        if len(worst) < _PICTURES or culprit.facts.count > worst[-1].facts.count:
            culprit.picture = preview.draw(offence)
            worst.append(culprit)
            worst.sort(key=lambda other: -other.facts.count)
            if len(worst) > _PICTURES:
                worst.pop().picture = None
        return culprit


def _widen_folder(group: Group, folder: str) -> None:
    if folder != group.folder:
        group.folder = os.path.commonpath([group.folder or folder, folder])


def _add_colours(group: Group, source: Source, colours: Counter[Colour]) -> None:
    group.colour_count += 1
    if len(group.colour_examples) < _EXAMPLES_KEPT:
        group.colour_examples.append(source)
    group.colours.update(colours)
    group.has_many_colours |= not colours or len(group.colours) > MOST_COLOURS
    if group.has_many_colours:
        group.colours.clear()
