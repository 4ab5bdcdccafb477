"""Whole numbers that broke their range, sorted into markers and strays for the rules to read."""

from collections.abc import Collection
from dataclasses import dataclass

from pyguard_kernels.diagnosis.evidence import Facts, Rule

VOID = 255
TORCH_IGNORE = -100
_MARKERS = (TORCH_IGNORE, -1, VOID, 65535)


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
        present = frozenset(int(value) for value in known if value is not None)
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
