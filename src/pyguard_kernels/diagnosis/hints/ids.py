"""Whole numbers that broke their range, and how much weight each thing about them can bear."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise

from pyguard_kernels.diagnosis.evidence import Facts, Rule

VOID = 255
TORCH_IGNORE = -100
WHITES = (VOID, 65535)  # in 8 and 16 bits: a void label, or the foreground of a binary mask
HANDFUL = 8  # so many pixels are too few for an object
_MARKERS = (TORCH_IGNORE, -1, *WHITES)
_LISTED = 256  # `Facts.seen` is exact below this
_SMALLEST_VOCABULARY = 2000
_BY_CHANCE = 0.01  # what happens more often than this is no evidence


@dataclass(frozen=True)
class Ids:
    rule: Rule
    facts: Facts
    size: int  # of the head, the table or the dimension
    present: frozenset[int]  # values known to occur, ignore_index aside: all of those in 0..255
    markers: tuple[int, ...]  # bad values that stand apart and usually mean "nothing here"
    strays: tuple[int, ...]  # the other bad values known, in rising order

    @classmethod
    def of(cls, rule: Rule, facts: Facts) -> "Ids":
        ends = (facts.lowest, facts.highest, facts.lowest_valid, facts.highest_valid)
        known = (*facts.seen, *facts.distinct, *facts.values, *ends)
        present = frozenset(int(value) for value in known if value is not None and value % 1 == 0)
        bad = sorted(value for value in present if not rule.low <= value <= rule.high)
        markers = tuple(value for value in bad if value != rule.high + 1 and is_marker(value, bad))
        strays = tuple(value for value in bad if value not in markers)
        return cls(rule, facts, int(rule.high) + 1, present, markers, strays)

    @property
    def are_classes(self) -> bool:
        return self.rule.role in ("class", "label")

    @property
    def is_spatial(self) -> bool:
        return len(self.facts.shape) >= 2

    @property
    def is_whole_set(self) -> bool:
        """Whether these are all the labels there are, and not one batch of them."""
        return self.rule.op == "scan"

    @property
    def is_mask(self) -> bool:
        """A batch of token ids has two dimensions too, and so has a single mask."""
        return len(self.facts.shape) >= 3 or (self.is_whole_set and self.is_spatial)

    @property
    def may_be_tokens(self) -> bool:
        return self.size >= _SMALLEST_VOCABULARY

    @property
    def counted(self) -> int:
        return self.facts.numel - self.facts.ignored

    @property
    def share(self) -> float:
        """Of the counted values, those that are bad. Markers are among them."""
        return self.facts.count / self.counted

    @property
    def holders(self) -> range:
        """The places in the batch from the first sample with a bad value to the last."""
        facts = self.facts
        if not facts.last_position:
            return range(facts.shape[0] if facts.shape else 1)
        return range(facts.positions[0][0], facts.last_position[0] + 1)

    @property
    def only_sample(self) -> int | None:
        """The place in the batch of the one sample that holds every bad value."""
        is_one_of_several = self.is_spatial and self.facts.shape[0] > 1 and len(self.holders) == 1
        return self.holders[0] if is_one_of_several else None

    @property
    def are_specks(self) -> bool:
        """Whether there are so few bad values that to ignore them would lose no object."""
        return self.facts.count <= HANDFUL and self.share <= 0.02

    @property
    def is_one_past(self) -> bool:
        return self.strays == (self.size,)

    @property
    def is_just_past(self) -> bool:
        """Whether the strays stay as near to the size as a tokenizer's added tokens do."""
        reach = max(1, self.size // 50)
        return bool(self.strays) and 0 <= self.strays[0] <= self.strays[-1] <= self.size + reach

    @property
    def lacks_zero(self) -> bool:
        """Whether 0 is absent although, by the other values, it would have occurred."""
        if self.lowest < 1 or self.rule.ignore_index == 0:
            return False
        # Pixels come in regions, so their number says little. The classes that they cover say more.
        others = range(1, min(self.size + 1, _LISTED))
        covers_the_rest = len(self.present.intersection(others)) >= 0.9 * len(others)
        is_enough = covers_the_rest and self.counted >= 3 * (self.size + 1)
        return self.is_whole_set or is_enough

    @property
    def are_rare(self) -> bool:
        """Whether the strays are far too few to be part of any numbering."""
        count, counted, strays = self.facts.count, self.counted, self.strays
        if not strays or not self.facts.highest_valid:  # beside 0 alone they are the foreground
            return False
        # A true class may be one small object in a batch of masks, but hardly a few pixels.
        among, among_many = (1500, 10**5) if self.is_one_past else (500, 10**4)
        most = max(HANDFUL, min(64, counted // among), counted // among_many)
        if count > most or self.share > 0.02:
            return False
        is_a_tail = len(strays) > 1 and 0 <= strays[0] <= strays[-1] <= 1.25 * self.size + 2
        if is_a_tail and self.only_sample is None:
            return False
        beyond = max(strays[-1] + 1 - self.size, 0) + max(-strays[0], 0)
        expected = counted * beyond / (self.size + beyond)
        return 3 * count <= expected and _chance_of_at_most(count, expected) < _BY_CHANCE

    @property
    def pads_a_row(self) -> bool:
        """Whether the bad values fill the start or the end of a sequence."""
        facts = self.facts
        if self.is_mask or not facts.shape or facts.shape[-1] == 1 or not facts.last_position:
            return False
        places = [position[-1] for position in facts.positions]
        if len(places) > 2 and not any(b == a + 1 for a, b in pairwise(places)):
            return self.is_spatial and set(places) == {facts.shape[-1] - 1}
        return places[:2] == [0, 1] or facts.last_position[-1] == facts.shape[-1] - 1

    @property
    def lowest(self) -> int:
        """The lowest value that is not a marker. There must be a stray."""
        return min(self.present.difference(self.markers))

    @property
    def has_no_gaps(self) -> bool:
        """Whether every value from the lowest to the last stray occurs. There must be a stray."""
        return self.strays[-1] - self.lowest + 1 == len(self.present) - len(self.markers)

    @property
    def run_past_the_end(self) -> bool:
        """Whether the strays carry on where the valid values stop, as a larger set's would."""
        strays, last = self.strays, self.size - 1
        if len(strays) < 2 or strays[0] <= last:
            return False
        if strays[-1] - last == len(strays):
            return True
        return len(strays) >= 3 and strays[0] - last <= max(2, (strays[-1] - last) / 4)


def is_marker(value: int, others: Collection[int]) -> bool:
    """Whether it stands apart. In a crowd of like values it is only one more of them."""
    if value not in _MARKERS:
        return False
    if value < 0:
        return all(other >= 0 or other in _MARKERS for other in others)
    return value == max(others) and value - 1 not in others


def _chance_of_at_most(count: int, expected: float) -> float:
    """By Poisson's law."""
    log = math.log(expected)
    return sum(math.exp(k * log - expected - math.lgamma(k + 1)) for k in range(count + 1))
