"""Adds inspections up, by kind of file. A clean mask leaves only its counts."""

import math
import os
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from pyguard_kernels.diagnosis.evidence import Number
from pyguard_kernels.diagnosis.hints.ids import WHITES
from pyguard_kernels.diagnosis.numbers import show
from pyguard_kernels.scanning.histogram import Histogram
from pyguard_kernels.scanning.inspection import MOST_COLOURS, Colour, Culprit, Inspection, Outcome
from pyguard_kernels.scanning.readers.images import JPEG
from pyguard_kernels.scanning.settings import Settings
from pyguard_kernels.scanning.sources import Flaw, Source, Unreadable

_PICTURES = 12
_EXAMPLES_KEPT = 5


class Naming(NamedTuple):
    """What a file's path says about its kind. A sample has none."""

    ending: str = ""  # "_labelIds"
    suffix: str = ""  # ".png"
    side: str = ""  # "labels" or "images", if a folder above it is named so


@dataclass
class UseOfWhite:
    """The masks that hold 255, or those that hold 65535."""

    alone: list[tuple[Source, int]] = field(default_factory=list)  # or with 0; and how often
    beside_a_class: int = 0


@dataclass
class Group:
    """Files with one naming and one mode, or all the samples of a data set."""

    ending: str
    suffix: str
    side: str
    mode: str
    count: int = 0
    folder: str | None = None  # the deepest one that holds them all
    is_spatial: bool = False
    histogram: Histogram = field(default_factory=Histogram)
    culprits: list[Culprit] = field(default_factory=list)
    all_ignored: list[Source] = field(default_factory=list)
    whites: dict[int, UseOfWhite] = field(default_factory=lambda: defaultdict(UseOfWhite))
    no_data: set[Number] = field(default_factory=set)  # as the files declare it
    left_out: set[str] = field(default_factory=set)
    examples: list[Source] = field(default_factory=list)
    colour_count: int = 0  # images whose channels differ
    colour_examples: list[Source] = field(default_factory=list)
    colours: Counter[Colour] = field(default_factory=Counter)
    has_many_colours: bool = False
    holds_images: bool = False  # grey ones, beside a folder of labels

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
        bad = len({culprit.source for culprit in self.culprits}) + self.colour_count
        values = [value for value in self.histogram.counts if value is not math.nan]
        span = f", values {show(min(values))}..{show(max(values))}" if values else ""
        return ("images" if self.holds_images else f"{bad:,} bad" if bad else "none bad") + span


class Tally:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.count = 0
        self.groups: dict[tuple[str, ...], Group] = {}
        self.unreadable: list[Unreadable] = []
        self.flaws: dict[str, list[Flaw]] = defaultdict(list)  # by cause
        self.pictured_above = 0  # the offenders that a mask must exceed to be among the worst
        self._pictured: list[Culprit] = []  # the worst, worst first

    def add(self, outcome: Outcome, naming: Naming | None) -> None:
        self.count += 1
        parts: dict[tuple[str, ...], list[Inspection]] = defaultdict(list)
        for entry in outcome:
            if isinstance(entry, Unreadable):
                self.unreadable.append(entry)
            elif isinstance(entry, Flaw):
                self.add_flaw(entry)
            else:
                parts[(*naming, entry.mode) if naming else (*Naming(), "")].append(entry)
        for key, inspections in parts.items():
            if key not in self.groups:
                self.groups[key] = Group(key[0], key[1], key[2], key[3])
            self._add_file(self.groups[key], inspections)

    def add_flaw(self, flaw: Flaw) -> None:
        self.flaws[flaw.cause].append(flaw)

    def _add_file(self, group: Group, parts: list[Inspection]) -> None:
        source = parts[0].source
        group.count += 1
        if len(group.examples) < _EXAMPLES_KEPT:
            group.examples.append(source)
        if group.suffix:
            _widen_folder(group, os.path.dirname(os.path.abspath(str(source))))
        if colours := [part.colours for part in parts if part.colours is not None]:
            _add_colours(group, source, colours)
        masks = [part for part in parts if part.colours is None]
        for mask in masks:
            group.is_spatial |= len(mask.shape) >= 2
            group.histogram.add(mask.histogram)
            group.left_out.update(mask.left_out)
            if mask.no_data is not None:
                group.no_data.add(mask.no_data)
            if mask.culprit:
                group.culprits.append(mask.culprit)
                self._keep_worst_pictures(mask.culprit)
        if masks and all(map(self._is_all_ignored, masks)):
            group.all_ignored.append(source)
        _add_whites(group, source, [mask.histogram for mask in masks if len(mask.shape) >= 2])

    def _is_all_ignored(self, mask: Inspection) -> bool:
        counts = mask.histogram.counts
        return counts.keys() <= set(self.settings.ignore_index) and counts.total() > 1

    def _keep_worst_pictures(self, culprit: Culprit) -> None:
        worst = self._pictured
        worst.append(culprit)
        worst.sort(key=lambda other: -other.facts.count)
        if len(worst) > _PICTURES:
            worst.pop().picture = None
        if len(worst) == _PICTURES:
            self.pictured_above = worst[-1].facts.count


def _widen_folder(group: Group, folder: str) -> None:
    if folder != group.folder:
        group.folder = os.path.commonpath([group.folder or folder, folder])


def _add_whites(group: Group, source: Source, parts: list[Histogram]) -> None:
    for white in WHITES:
        if not (count := sum(part.counts[white] for part in parts)):
            continue
        if all(part.counts.keys() <= {0, white} for part in parts):
            group.whites[white].alone.append((source, count))
        else:
            group.whites[white].beside_a_class += 1


def _add_colours(group: Group, source: Source, parts: list[Counter[Colour]]) -> None:
    group.colour_count += 1
    if len(group.colour_examples) < _EXAMPLES_KEPT:
        group.colour_examples.append(source)
    for colours in parts:
        group.colours.update(colours)
        group.has_many_colours |= not colours or len(group.colours) > MOST_COLOURS
    if group.has_many_colours:
        group.colours.clear()
