"""One thing that a scan has to say."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from pyguard_kernels.scanning.inspection import Colour
from pyguard_kernels.scanning.sources import Source

Severity: TypeAlias = Literal["error", "warning", "help"]  # an error makes the scan fail


@dataclass(frozen=True)
class Finding:
    """One thing that a scan has to say about the whole set, as listed in `ScanResult.findings`.

    Attributes:
        severity: "error", which makes the scan fail, "warning" or "help".
        cause: A name for scripts to test, which does not change between versions.
        text: The explanation.
        settings: The arguments of `scan` to try next, if there are any.
        discards: How many labels the loss would no longer see with those settings.
        sources: The files or samples that it is about.
        details: One remark for each of the sources, or none.
        colours: For colour-coded masks, the number of pixels of each colour, commonest first.
        glob: In a folder with several kinds of file, the pattern of those that it is about.

    >>> (finding,) = pg.scan([{"labels": [0, 1, 2, 255]}], 3).findings
    >>> finding.severity, finding.cause, finding.settings
    ('help', 'void_label', {'num_classes': 3, 'ignore_index': [255]})
    """

    severity: Severity
    cause: str
    text: str
    settings: dict[str, Any] = field(default_factory=dict)
    sources: Sequence[Source] = ()
    colours: dict[Colour, int] = field(default_factory=dict)
    glob: str = ""
    details: Sequence[str] = ()
    discards: int = 0


def percent(share: float) -> str:
    return "<0.01%" if share < 1e-4 else f"{share:.2%}"


def discarding(count: int, total: int) -> str:
    if not count:
        return "This discards nothing."
    return f"This discards {count:,} label{'s' * (count != 1)} ({percent(count / total)})."
