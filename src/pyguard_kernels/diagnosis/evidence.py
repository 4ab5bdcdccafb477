"""What was asked of a tensor (`Rule`), and what was found in it (`Facts`)."""

import math
from dataclasses import dataclass
from typing import Final, Literal, NamedTuple, TypeAlias

Number: TypeAlias = int | float
Position: TypeAlias = tuple[int, ...]

# What the kernels test; csrc/python/rules.cpp has the same numbers.
WHOLE: Final = 0  # a whole number in [low, high], or ignore_index
RANGE: Final = 1  # a number in [low, high]
FINITE: Final = 2
NO_OVERFLOW: Final = 3  # NaN, Inf, or a number in [low, high], where low == -high

# How a native call ended; csrc/core/findings.h has the same numbers.
REJECTED: Final = 1
EMPTY_MEAN: Final = 2
TOTAL_OVERFLOW: Final = 3

# A check with the role "mean" reads one number: 0 if the mean has any weight, else how many labels
# there are if all are ignored, else this.
WEIGHTLESS: Final = -1

# What the values mean to the op. It chooses the wording and the hints.
Role: TypeAlias = Literal[
    "class",  # class ids, for an op that takes ignore_index
    "label",  # class ids, for an op that does not
    "row",  # rows of an embedding table
    "index",  # positions along a dimension, for an op that has no ignore_index
    "probability",  # a model's output in [0, 1]
    "target",  # a soft or binary target in [0, 1]
    "logit",  # the logits behind a loss that is not finite
    "cast",  # values about to be cast; `origin` is the new dtype
    "mean",  # see WEIGHTLESS; it only warns, and `origin` is the ignore_index
    "value",  # anything else
]


class Rule(NamedTuple):
    test: int
    low: Number
    high: Number
    ignore_index: int | None
    op: str  # as the user wrote it: "cross_entropy"
    name: str  # the argument: "target"
    role: Role = "value"
    origin: str = ""  # where the bounds come from: "input has 150 channels"


# Only the `check_*` functions pass a Rule's fields as a bare tuple: building a Rule would take as
# long as a small check does. `failures.as_rule` gives them their names.
RuleFields: TypeAlias = tuple[int, Number, Number, int | None, str, str, Role, str]


@dataclass(frozen=True)
class Facts:
    shape: tuple[int, ...]
    dtype: str  # "int64"
    device: str  # "cuda:2"
    count: int  # bad elements
    positions: list[Position]  # of the first 8, in row-major order
    values: list[Number]  # theirs
    last_position: Position | None = None
    distinct: list[Number] | tuple[()] = ()  # the 16 lowest bad values, NaN aside
    more_distinct: bool = False
    ignored: int = 0  # elements equal to ignore_index
    nan: int = 0
    positive_inf: int = 0
    negative_inf: int = 0
    fractional: int = 0  # finite, but not whole
    # These leave out NaN and ignore_index, and are None or empty when nothing else is there.
    lowest: Number | None = None
    highest: Number | None = None
    lowest_valid: Number | None = None
    highest_valid: Number | None = None
    seen: frozenset[int] = frozenset()  # which of 0..255 occur, valid or not
    verdict: int = REJECTED
    subject: int = 0  # which of the call's tensors this describes

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


class Frame(NamedTuple):
    path: str
    line: int
    function: str
    source: str


@dataclass(frozen=True)
class Where:
    frames: tuple[Frame, ...] = ()  # the call; if that is in a library, then the user's own too
    rank: int | None = None
    world_size: int | None = None
    module: str = ""  # its path in the model
