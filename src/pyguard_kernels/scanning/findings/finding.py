"""One thing that a scan has to say."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from pyguard_kernels.scanning.inspection import Colour
from pyguard_kernels.scanning.sources import Source

Severity: TypeAlias = Literal["error", "warning", "help"]  # an error makes the scan fail


@dataclass(frozen=True)
class Finding:
    severity: Severity
    cause: str  # a stable name, for scripts
    text: str
    settings: dict[str, Any] = field(default_factory=dict)  # arguments of `scan` to try next
    sources: Sequence[Source] = ()
    colours: dict[Colour, int] = field(default_factory=dict)  # pixels of each, commonest first
    glob: str = ""  # which files it is about, in a mixed folder
    details: Sequence[str] = ()  # one for each source, or none
    discards: int = 0  # labels that the loss would no longer see under `settings`


def percent(share: float) -> str:
    return "<0.01%" if share < 1e-4 else f"{share:.2%}"


def discarding(count: int, total: int) -> str:
    if not count:
        return "This discards nothing."
    return f"This discards {count:,} label{'s' * (count != 1)} ({percent(count / total)})."
