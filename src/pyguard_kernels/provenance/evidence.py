"""Which samples fit a failure. One that merely holds the bad number somewhere does not.

A field, such as the masks of one batch, must look like the failed tensor as a whole: the same bad
values and no others, and the same good ones. Its size, its count of offenders and their rows then
tell it from other batches that fit as well.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pyguard_kernels.diagnosis.evidence import RANGE, WHOLE, Facts, Position, Rule
from pyguard_kernels.provenance.contents import Array, Counted, Field, counted
from pyguard_kernels.provenance.history import Batch

_MARKERS = (-100, -1, 255)  # often swapped for one another between the loader and the loss
_SHIFTS = (0, -1, 1)
_SEEN = 256  # the facts know which of the values below this occur


class Fit(NamedTuple):
    strength: int  # 0 is no more than a suspicion
    batch: Batch
    rows: list[int]


def best_fits(rule: Rule, facts: Facts, batches: Sequence[Batch], arrivals: int) -> list[Fit]:
    if facts.nan or facts.positive_inf or facts.negative_inf:
        fits = _of_nonfinite(facts, batches, arrivals)
    elif rule.test in (WHOLE, RANGE) and rule.low <= rule.high and facts.distinct:
        fits = [fit for batch in batches for fit in _of_values(rule, facts, batch)]
    else:
        return []
    best = max((fit.strength for fit in fits), default=0)
    fits = [fit for fit in fits if fit.strength == best]
    return [fit for fit in fits if _is_unexplained(fit.batch, arrivals)] or fits


def _is_unexplained(batch: Batch, arrivals: int) -> bool:
    """One batch may fail several checks, but not once the loop has fetched again."""
    return batch.blamed_at in (None, arrivals)


def _of_values(rule: Rule, facts: Facts, batch: Batch) -> Iterator[Fit]:
    if not all(float(value).is_integer() for value in (*facts.distinct, *facts.values)):
        return
    first, row = int(facts.values[0]), _row_of(facts.positions[0], facts, len(batch.indices))
    for field in batch.fields.values():
        in_row = [] if row is None else field[row : row + 1]
        shifts = [shift for shift in _SHIFTS if _holds(in_row if shift else field, first - shift)]
        samples = _counted(field) if shifts else []
        for shift in shifts:
            if fit := _fit(rule, facts, batch, samples, shift):
                yield fit


def _holds(field: Field, value: int) -> bool:
    arrays = [field] if isinstance(field, np.ndarray) else map(_values_of, field)
    with np.errstate(over="ignore"):
        return any((array == float(value)).any() for array in arrays)


def _values_of(entry: Array | Counted | None) -> Array:
    return entry if isinstance(entry, np.ndarray) else (entry or Counted(0)).values


def _counted(field: Field) -> list[Counted]:
    return [
        Counted(0) if e is None else e if isinstance(e, Counted) else counted(np.asarray(e))
        for e in field
    ]


def _fit(rule: Rule, facts: Facts, batch: Batch, samples: list[Counted], shift: int) -> Fit | None:
    """`shift` is what was added to the labels after the loader."""
    held = [dict(zip((s.values + shift).tolist(), s.counts.tolist(), strict=True)) for s in samples]
    total: Counter[int] = Counter()
    for own in held:
        total.update(own)
    is_bad = {v: not rule.low <= v <= rule.high and v != rule.ignore_index for v in total}
    markers = {marker + shift for marker in _MARKERS}.difference(facts.distinct, facts.values)
    bad = {value for value in total if is_bad[value]} - markers
    has_same_bad = bad >= {*facts.distinct} if facts.more_distinct else bad == {*facts.distinct}
    low = {value for value in total if 0 <= value < _SEEN and value != rule.ignore_index} - markers
    ends = {facts.lowest_valid, facts.highest_valid} - {None}
    gained = len((facts.seen | ends) - total.keys())  # padding adds one
    lost = len(low - facts.seen)  # cutting the first token off takes a few
    if not has_same_bad or gained > 1 or lost > len(low) // 4:
        return None
    rows = [row for row, own in enumerate(held) if not bad.isdisjoint(own)]
    same_count = sum(total[value] for value in bad) == facts.count
    same_size = sum(sample.size for sample in samples) == facts.numel
    places = [_row_of(position, facts, len(samples)) for position in facts.positions]
    in_place = all(
        row is not None and value in held[row]
        for row, value in zip(places, facts.values, strict=True)
    )
    is_exact = same_count and same_size and not gained and not lost
    is_misplaced = batch.is_in_order and facts.shape[:1] == (len(samples),) and not in_place
    if is_misplaced and not is_exact:  # if it is exact, the program has reordered the samples
        return None
    if shift:  # the value itself is no evidence then, so everything else must agree
        return Fit(2, batch, rows) if is_exact and in_place else None
    in_place &= batch.is_in_order
    is_close = same_count or (not gained and not lost and len(total) > 2)
    return Fit(is_close + 2 * is_exact + (is_close and in_place), batch, rows)


def _of_nonfinite(facts: Facts, batches: Sequence[Batch], arrivals: int) -> list[Fit]:
    fits, carriers = [], []
    for batch in batches:
        for path, field in batch.fields.items():
            counts, size = _nonfinite(field)
            if rows := [row for row, count in enumerate(counts) if count]:
                carriers.append((path, batch, rows, (sum(counts), size)))
    batches_with = Counter(path for path, *_ in carriers)
    for path, batch, rows, extent in carriers:
        count = len(batch.indices)
        ends = (*facts.positions[:1], facts.last_position)
        found = [_row_of(end, facts, count) for end in ends if end is not None]
        in_place = bool(found) and found == [rows[0], rows[-1]][: len(found)]
        if extent == (facts.count, facts.numel) and (in_place or not batch.is_in_order):
            fits.append(Fit(2, batch, rows))
            continue
        # This is what the input may have become. NaN for "missing" and -Inf for "masked" are
        # everywhere in their fields, and say nothing.
        is_routine = 1 < count == len(rows) or batches_with[path] > max(2, len(batches) // 2)
        if is_routine or not _is_unexplained(batch, arrivals):
            continue
        is_by_sample = batch.is_in_order and facts.shape[:1] == (count,) and count > 1
        if is_by_sample and in_place:
            fits.append(Fit(1, batch, rows))
        elif not is_by_sample or found == [0, count - 1]:  # a batch norm or a gradient mixes them
            fits.append(Fit(0, batch, rows))
    return fits


def _nonfinite(field: Field) -> tuple[list[int], int]:
    """How many in each sample, and how many elements in all."""
    if isinstance(field, np.ndarray):
        return (~np.isfinite(field)).sum(tuple(range(1, field.ndim))).tolist(), field.size
    entries = [Counted(0) if entry is None else entry for entry in field]
    counts = [e.nonfinite if isinstance(e, Counted) else (~np.isfinite(e)).sum() for e in entries]
    return list(map(int, counts)), sum(entry.size for entry in entries)


def _row_of(position: Position, facts: Facts, count: int) -> int | None:
    """If the samples lie one after another along the first dimension, flattened or not."""
    size = math.prod(facts.shape[:1])
    return None if size % count else sum(position[:1]) * count // size
