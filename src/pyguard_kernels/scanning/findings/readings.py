"""Labels past the last class: a few bad annotations, or another numbering of the whole set.

Counts cannot tell a void label from a class, so every reading that fits is given with its price.
"""

import statistics
from collections.abc import Iterator, Mapping
from dataclasses import replace

from pyguard_kernels.diagnosis.evidence import Number
from pyguard_kernels.diagnosis.hints.ids import VOID
from pyguard_kernels.diagnosis.numbers import show_some
from pyguard_kernels.scanning.findings.finding import Finding, discarding, percent
from pyguard_kernels.scanning.kinds import Kind
from pyguard_kernels.scanning.settings import Settings

FEW = "few_bad_labels"
_MOST_MOVES = 100  # in a --map that is still fit to be printed


def of(kind: Kind, settings: Settings, markers: tuple[Number, ...]) -> list[Finding]:
    """`markers` are bad values that mean "nothing here", and that every reading ignores."""
    size, histogram = settings.num_classes, kind.histogram
    rest = settings.ignoring(*markers)
    counts = {v: n for v, n in histogram.counts.items() if v not in rest.ignore_index}
    ids = {value: count for value, count in counts.items() if isinstance(value, int)}
    if not size or settings.role != "class" or histogram.unlisted or len(ids) < len(counts):
        return []
    strays = {value: ids[value] for value in sorted(ids) if settings.rejects(value)}
    if not strays:
        return []
    holders = {c.source for c in kind.culprits if not c.values.keys().isdisjoint(strays)}
    classes = [count for value, count in ids.items() if value not in strays]
    if are_few(sum(strays.values()), classes) or _in_few(len(holders), kind, strays, classes):
        return [_few(strays, len(holders), kind, size)]
    if min(strays) < 0:
        return []
    marked = sum(histogram.counts[marker] for marker in markers)
    readings = list(_readings(ids, size, rest))
    return [
        Finding(
            "help",
            cause,
            f"reading {number} of {len(readings)}: " * (len(readings) > 1)
            + f"{text} {discarding(lost + marked, histogram.total)}",
            trial.as_keywords() if trial else {},
            discards=lost + marked,
        )
        for number, (cause, text, trial, lost) in enumerate(readings, 1)
    ]


def are_few(count: int, classes: list[int]) -> bool:
    """Far rarer than any class, or next to nothing beside them all."""
    return bool(classes) and (10 * count <= min(classes) or 10**5 * count <= sum(classes))


def _in_few(holders: int, kind: Kind, strays: Mapping[int, int], classes: list[int]) -> bool:
    if not classes or 4 * holders > kind.count:
        return False
    # With a thousand classes and one label a sample, a true class is in few samples too.
    is_rare = 2 * sum(strays.values()) <= statistics.median(classes)
    return holders == 1 or (is_rare and (holders <= 3 or 100 * holders <= kind.count))


def _few(strays: Mapping[int, int], holders: int, kind: Kind, size: int) -> Finding:
    count = sum(strays.values())
    text = (
        f"the bad labels ({show_some(list(strays))}) are few: {count:,} of "
        f"{kind.histogram.total:,} ({percent(count / kind.histogram.total)}), in {holders:,} of "
        f"{kind.count:,}. They are probably bad annotations: mend those, and leave the other "
        "labels as they are."
    )
    if list(strays) == [size]:
        text += f" Only if {size} is a true but rare class does the model need {size + 1} outputs."
    return Finding("help", FEW, text)


def _readings(
    ids: Mapping[int, int], size: int, settings: Settings
) -> Iterator[tuple[str, str, Settings | None, int]]:
    """The id, the words and the settings of each, and how many labels it would discard."""
    top, can_move = max(ids), not settings.remaps
    free = [v for v in range(min(size, 2 * len(ids) + 256)) if v not in settings.ignore_index]
    is_one_past = top == size
    # A reduction leaves 255 and ignored values where they are, so no class may be among them.
    can_reduce = can_move and size < VOID and not any(0 <= v < size for v in settings.ignore_index)
    if is_one_past and 0 not in ids and 0 not in settings.ignore_index:
        text = f"0 never occurs, so the classes may count from 1: subtract 1 from 1..{top}."
        yield "counts_from_one", text, _reduced(settings) if can_reduce else None, 0
    elif len(ids) == len(free) and can_move:
        moves = {old: new for old, new in zip(sorted(ids), free, strict=True) if old != new}
        if len(moves) <= _MOST_MOVES:
            absent = show_some([value for value in free if value not in ids])
            steps = ", ".join(f"{old} to {new}" for old, new in list(moves.items())[:3])
            text = (
                f"{len(ids)} values occur, one for each class, but not {absent}: close the gap, "
                f"and map {steps}{', and so on' * (len(moves) > 3)}."
            )
            yield "absent_class", text, replace(settings, mapping=moves), 0
            is_one_past = False  # the other two would leave an output with no class
    if is_one_past and 0 in ids:
        if can_move:
            text = 'if 0 means "unlabelled" (as in ADE20K), ignore it and subtract 1 from the rest.'
            yield "one_value_too_many", text, _reduced(settings) if can_reduce else None, ids[0]
        text = f"if {top} is the void label (as in CamVid), ignore it."
        yield "last_value_is_void", text, settings.ignoring(top), ids[top]
    if top == size or len(ids) > top / 2 or len(ids) == len(free):
        text = f"if every number up to {top} is a class, the model needs {top + 1} outputs."
        yield "head_too_small", text, replace(settings, num_classes=top + 1), 0


def _reduced(settings: Settings) -> Settings:
    return replace(settings.ignoring(VOID), reduce_zero_label=True)
