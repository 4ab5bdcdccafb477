"""What a failure gives."""

from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from pyguard_kernels.diagnosis.evidence import Number, Position

Kind: TypeAlias = Literal["index", "finite", "range", "dtype", "shape", "edited"]


@dataclass(frozen=True)
class Sample:
    """One of a data set's samples that held the offending values."""

    index: Any  # under any Subset and ConcatDataset; for a stream, its place in it
    files: list[str]  # that loading it opens
    name: str  # "dataset.dataset[137]", counted from the loader's data set
    is_certain: bool  # otherwise it is a candidate, and may be innocent


@dataclass(frozen=True)
class Report:
    """A failed check. It is the same on every back end, though `message` names the device."""

    kind: Kind
    op: str
    name: str
    count: int = 0  # exact
    positions: list[Position] = field(default_factory=list)  # the first 8, in row-major order
    values: list[Number] = field(default_factory=list)  # theirs
    hints: list[str] = field(default_factory=list)  # likeliest first
    rank: int | None = None  # None outside a distributed job
    message: str = field(default="", compare=False, repr=False)
    samples: list[Sample] = field(default_factory=list)  # empty when unknown

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"samples": [], **state})  # a report that was pickled without them

    def __str__(self) -> str:
        return self.message


class GuardError(RuntimeError):
    """A check failed.

    `report` is None in an error rebuilt from its text, as a DataLoader does with a worker's.
    """

    __module__ = "pyguard_kernels"

    def __init__(self, message: str, report: Report | None = None) -> None:
        super().__init__(message)
        self.report = report


class GuardWarning(UserWarning):
    """Torch accepts this, but it is almost surely a mistake."""

    __module__ = "pyguard_kernels"
