"""The three forms of a rule: ids within limits, numbers within limits, or a function."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import Tensor

from pyguard_kernels.diagnosis.evidence import Role
from pyguard_kernels.guarding.call import Call
from pyguard_kernels.runtime import kinds

Place: TypeAlias = int | str  # an argument's position, or its name if it is keyword-only
StandIns: TypeAlias = dict[Place, Any] | None  # what the op is to get instead; None if all is well
Limits: TypeAlias = tuple[int, int, str] | None  # low, high and why; None if the op reads no id


def _always(*args: Any, **options: Any) -> bool:
    return True


@dataclass(frozen=True)
class _OneArgument:
    place: int
    name: str  # as the user knows it

    applies = staticmethod(_always)
    is_elementwise = True

    @property
    def reads(self) -> tuple[Place, ...]:
        return (self.place,)


@dataclass(frozen=True)
class Ids(_OneArgument):
    """One argument holds ids. A bad one is clamped."""

    role: Role
    limits: Callable[..., Limits]  # from the op's positional arguments

    def check(self, call: Call, *args: Any, **options: Any) -> StandIns:
        if (limits := self.limits(*args)) is None:
            return None
        given = args[self.place]
        valid = call.ids(given, limits[0], limits[1], self.name, self.role, limits[2])
        return None if valid is given else {self.place: valid}


@dataclass(frozen=True)
class Numbers(_OneArgument):
    """One argument holds floats from 0 to `high`. A bad one becomes 0."""

    high: float = math.inf

    def check(self, call: Call, *args: Any, **options: Any) -> StandIns:
        given, first = args[self.place], args[0]
        if given.dtype not in kinds.FLOATS or (isinstance(first, Tensor) and not first.numel()):
            return None
        valid = call.within(
            given, self.high, self.name, "probability" if self.high == 1 else "value"
        )
        return None if valid is given else {self.place: valid}


@dataclass(frozen=True)
class Procedure:
    """Any other rule."""

    check: Callable[..., StandIns]
    reads: tuple[Place, ...]
    # False, from dtypes and options alone, where a compiled graph can do without the check.
    applies: Callable[..., bool]
    is_elementwise: bool  # equal values get equal stand-ins


Form: TypeAlias = Ids | Numbers | Procedure


def reads(
    *places: Place, when: Callable[..., bool] = _always, elementwise: bool = False
) -> Callable[[Callable[..., StandIns]], Procedure]:
    return lambda check: Procedure(check, places, when, elementwise)


def changed(*candidates: tuple[Place, Tensor, Tensor]) -> StandIns:
    """The stand-ins among (place, what was given, what is to be used)."""
    return {place: used for place, given, used in candidates if used is not given} or None
