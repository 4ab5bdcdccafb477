"""Sizes and layouts that nothing was tuned for."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from benchmarks.harness import Case

Cases = Iterator[tuple[str, Callable[[str], Case]]]
Make = Callable[..., torch.Tensor]

LAYOUTS: dict[str, Callable[[Make], torch.Tensor]] = {
    "7": lambda make: make(7),
    "10,007": lambda make: make(10_007),
    "1,000,003": lambda make: make(1_000_003),
    "10,000,019": lambda make: make(10_000_019),
    "transposed": lambda make: make(1009, 997).T,
    "every other": lambda make: make(2_000_006)[::2],
    "three columns": lambda make: make(333_337, 5)[:, 1:4],
    "cropped": lambda make: make(11, 331, 337)[:, 5:-7, 3:-9],
    "one column": lambda make: make(100_003, 67)[:, 3],
    "expanded": lambda make: make(1, 997).expand(1009, 997),
}


def last(t: torch.Tensor) -> torch.Tensor:
    return t.movedim(-1, 1)


LOGITS: dict[str, Callable[[Make], torch.Tensor]] = {
    **{f"rows, C={c}": partial(lambda c, make: make(300_007, c), c) for c in (1, 2, 3, 5, 7, 11)},
    **{f"planes, C={c}": partial(lambda c, make: make(3, c, 331, 337), c) for c in range(1, 8)},
    "rows, C=17": lambda make: make(30_011, 17),
    "rows, C=101": lambda make: make(5003, 101),
    "rows, C=1009": lambda make: make(307, 1009),
    "rows, ten times": lambda make: make(3070, 1009),
    "two rows": lambda make: make(2, 1_000_003),
    "transposed rows": lambda make: make(211, 5003).T,
    "sliced classes": lambda make: make(1009, 1031)[:, :1009],
    "every other class": lambda make: make(1009, 2018)[:, ::2],
    "language model": lambda make: last(make(3, 68, 5003)[:, :-1]),
    "short sequences": lambda make: make(101, 1009, 7),
    "7 x 7 planes": lambda make: make(211, 101, 7, 7),
    "cropped planes": lambda make: make(3, 13, 211, 223)[..., 3:-5, 7:-9],
    "transposed planes": lambda make: make(3, 13, 211, 223).mT,
    "expanded": lambda make: make(1, 13, 211, 223).expand(3, -1, -1, -1),
}
