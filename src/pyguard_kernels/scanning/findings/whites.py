"""Masks that were saved as 0/255 among masks of class ids. Ignoring 255 would empty them."""

import statistics
from dataclasses import dataclass

from pyguard_kernels.diagnosis.hints.ids import HANDFUL, WHITES
from pyguard_kernels.scanning.findings.finding import Finding, discarding
from pyguard_kernels.scanning.kinds import Kind
from pyguard_kernels.scanning.settings import Settings
from pyguard_kernels.scanning.sources import Source, source_order

_CAUSE = "saved_as_0_255"


@dataclass(frozen=True)
class Suspects:
    """The masks that hold nothing but 0 and `white`."""

    white: int
    sources: list[Source]
    count: int  # of their white labels
    is_binary: bool  # whether the set's only classes are 0 and 1
    is_void_too: bool  # whether other masks hold `white` beside a class


def suspects_in(kind: Kind, settings: Settings) -> Suspects | None:
    counts = kind.histogram.counts
    white = max(counts.keys() & WHITES, default=0)
    is_made = settings.reduce_zero_label or white in settings.mapping.values()
    is_class = white < (settings.num_classes or 0) and white not in settings.ignore_index
    if not white or is_made or is_class or any(white in group.no_data for group in kind.groups):
        return None
    uses = [group.whites[int(white)] for group in kind.groups]
    alone = [mask for use in uses for mask in use.alone]
    classes = {v for v in counts.keys() - {0, white} if not settings.rejects(v)}
    classes.difference_update(settings.let_through)
    if not classes or all(count <= HANDFUL for _, count in alone):
        return None
    is_binary, areas = classes == {1}, [count for _, count in alone]
    # Where void is in use, a mask of background and void is ordinary, unless it has far more of it.
    if others := sum(use.beside_a_class for use in uses):
        usual = (counts[white] - sum(areas)) / others
        if statistics.mean(areas) <= 2 * usual or not (is_binary or usual <= HANDFUL):
            return None
    sources = sorted((source for source, _ in alone), key=source_order)
    return Suspects(int(white), sources, sum(areas), is_binary, bool(others))


def readings(suspects: Suspects, kind: Kind, settings: Settings) -> list[Finding]:
    """For a scan that refuses the value. A few masks are no reason to change the settings."""
    white, are_many = suspects.white, 4 * len(suspects.sources) > kind.count
    can_map = are_many and suspects.is_binary and not suspects.is_void_too
    mapped = {**settings.as_keywords(), "mapping": {**settings.mapping, white: 1}}
    text = _description(suspects, kind)
    count = kind.histogram.counts[white]
    as_void = (
        f"only if {white} marks void in {'that mask' if len(suspects.sources) == 1 else 'those'}"
        f"{' too' * suspects.is_void_too} should the loss ignore it as it stands. "
        f"{discarding(count, kind.histogram.total)}"
    )
    ignoring = settings.ignoring(white).as_keywords()
    return [
        Finding("help", _CAUSE, text, mapped if can_map else {}, suspects.sources),
        Finding("help", "void_label", as_void, ignoring if are_many else {}, discards=count),
    ]


def warnings(kind: Kind, settings: Settings) -> list[Finding]:
    """For a scan that lets the value pass."""
    suspects = suspects_in(kind, settings)
    if not suspects or settings.rejects(suspects.white):
        return []
    text = (
        f"{_description(suspects, kind)} Ignoring {suspects.white} discards that foreground "
        f"({suspects.count:,} labels), which is right only if it marks void there."
    )
    return [Finding("warning", _CAUSE, text, sources=suspects.sources)]


def _description(suspects: Suspects, kind: Kind) -> str:
    white, is_one = suspects.white, len(suspects.sources) == 1
    elsewhere = "the others hold far less of it" if suspects.is_void_too else "no other holds it"
    return (
        f"{len(suspects.sources):,} of {kind.count:,} masks {'holds' if is_one else 'hold'} "
        f"{white} and no class but 0, and {elsewhere}. {'It was' if is_one else 'They were'} "
        f"probably saved as 0/{white}, with {white} for the foreground: map {white} to "
        f"{'1' if suspects.is_binary else 'its class'} there."
    )
