"""What a native call gives back. Only this module knows how that is encoded."""

from typing import Any, TypeAlias, TypeGuard

from pyguard_kernels.diagnosis.evidence import Facts
from pyguard_kernels.runtime import backend

Ticket: TypeAlias = int  # names a CUDA launch whose verdict has not been read
RawFacts: TypeAlias = dict[str, Any]  # the fields of `Facts`, as the extension spells them
Result: TypeAlias = Ticket | RawFacts | None  # None is clean
Verdict: TypeAlias = Facts | None  # None is clean


def is_in_flight(result: Result) -> TypeGuard[Ticket]:
    """Whether it is a launch that can be waited for."""
    return type(result) is int and result > 0


def is_captured(result: Result) -> TypeGuard[Ticket]:
    """Whether it is part of a CUDA graph, and so has a verdict for each replay and none now."""
    return type(result) is int and result < 0


def verdict_of(result: Result) -> Verdict:
    """Waits for a launch. If that is interrupted, its ticket can be read again."""
    raw = backend.native.take(result) if isinstance(result, int) else result
    return Facts(**raw) if raw else None


def as_if_on(device: str, result: Result) -> Result:
    """The result of checking a copy, for the device that the original is on."""
    return {**result, "device": device} if isinstance(result, dict) else result
