"""Which endings of a name mark a kind of file, as in a_labelIds.png beside a_color.png."""

import os
import re
from collections import Counter
from functools import cached_property
from itertools import permutations

from pyguard_kernels.scanning import readers

_ENDING = re.compile(r"[_.-](?![^\W_]*\d{3})[^\W\d_][^\W_]*$")  # not "_0001" or "_f00960"
_MOST_ENDINGS = 32
_MOST_KINDS = 8


class Endings:
    def __init__(self) -> None:
        self._stems: dict[tuple[str, str], str] = {}  # an example for each ending and suffix

    def learn(self, path: str) -> None:
        if len(self._stems) < _MOST_ENDINGS:
            stem, ending, suffix = _split(path)
            self._stems.setdefault((ending, suffix), stem)

    def of(self, path: str) -> tuple[str, str]:
        """The ending that marks this file's kind, if any, and its suffix."""
        _, ending, suffix = _split(path)
        return ending if ending.lower() in self._kinds else "", suffix.lower()

    @cached_property
    def _kinds(self) -> set[str]:
        # An ending marks a kind if one stem has several; big_cat.png alone has no kind.
        shared = {
            ending.lower()
            for one, other in permutations(self._stems, 2)
            if os.path.exists(self._stems[one] + "".join(other))
            for ending, _ in (one, other)
        }
        # Endings that differ only in their digits count frames or tiles, and so do very many.
        series = Counter(map(_without_digits, shared))
        kinds = {ending for ending in shared if series[_without_digits(ending)] == 1}
        return kinds if len(kinds) <= _MOST_KINDS else set()


def _without_digits(ending: str) -> str:
    return re.sub(r"\d+", "0", ending)


def _split(path: str) -> tuple[str, str, str]:
    """("a/x_01", "_labelIds", ".png")"""
    cut = len(path) - len(readers.suffix_of(path) or "")
    ending = _ENDING.search(path, path.rfind(os.sep) + 1, cut)
    start = ending.start() if ending else cut
    return path[:start], path[start:cut], path[cut:]
