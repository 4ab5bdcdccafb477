"""What a failure gives."""

from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from pyguard_kernels.diagnosis.evidence import Number, Position

Kind: TypeAlias = Literal["index", "finite", "range", "dtype", "shape", "edited"]


@dataclass(frozen=True)
class Sample:
    """A sample of your data set that held a bad value, as listed in `Report.samples`.

    Attributes:
        index: Its index in the data set beneath any `Subset` and `ConcatDataset`. For a stream, it
            is the sample's place in the stream.
        files: The files that loading it opens.
        name: How to reach it from the loader's data set, such as "dataset.dataset[137]".
        is_certain: If false, it is only a candidate and may be innocent.

    >>> dataset = torch.utils.data.TensorDataset(torch.tensor([0, 1, 2, 7]))
    >>> try:
    ...     with pg.guard():
    ...         for (labels,) in torch.utils.data.DataLoader(dataset, batch_size=2):
    ...             loss = torch.nn.functional.cross_entropy(torch.zeros(2, 3), labels)
    ... except pg.GuardError as error:
    ...     print(error.report.samples)
    [Sample(index=3, files=[], name='dataset[3]', is_certain=True)]
    """

    index: Any
    files: list[str]
    name: str
    is_certain: bool


@dataclass(frozen=True)
class Report:
    """What a failed check found, for your code to read. A `GuardError` has it as `report`.

    `str(report)` is the message. Two reports of the same data are equal on every device.

    Attributes:
        kind: "index", "finite", "range", "dtype" or "shape". It is "edited" for logits that were
            changed between the loss and `backward()`.
        op: The function that was checked.
        name: The argument or tensor that failed.
        count: Exactly how many values are bad.
        positions: Where the first 8 of them are, in row-major order.
        values: The values at those positions.
        hints: The likely causes, likeliest first.
        rank: The rank that found it, or None outside a distributed job.
        message: All of this as text, with the line that made the call.
        samples: The data set's samples that held the values. It is empty when they are unknown.

    >>> try:
    ...     pg.check_index(torch.tensor([[0, 7], [9, 1]]), 3, name="labels")
    ... except pg.GuardError as error:
    ...     report = error.report
    >>> report.kind, report.op, report.name
    ('index', 'check_index', 'labels')
    >>> report.count, report.positions, report.values
    (2, [(0, 1), (1, 0)], [7, 9])
    """

    kind: Kind
    op: str
    name: str
    count: int = 0
    positions: list[Position] = field(default_factory=list)
    values: list[Number] = field(default_factory=list)
    hints: list[str] = field(default_factory=list)
    rank: int | None = None
    message: str = field(default="", compare=False, repr=False)
    samples: list[Sample] = field(default_factory=list)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"samples": [], **state})  # a report that was pickled without them

    def __str__(self) -> str:
        return self.message


class GuardError(RuntimeError):
    """The error that a failed check raises. It is a `RuntimeError`, and leaves the GPU usable.

    Its message says what is wrong, where, and the likely cause. Its attribute `report` has the
    same as a `Report`. That is None if a `DataLoader` rebuilt the error from a worker's text.

    >>> try:
    ...     pg.check_finite(torch.tensor([1.0, torch.nan]), name="features")
    ... except pg.GuardError as error:
    ...     print("bad batch:", error.report.name, error.report.positions)
    bad batch: features [(1,)]
    """

    __module__ = "pyguard_kernels"

    def __init__(self, message: str, report: Report | None = None) -> None:
        super().__init__(message)
        self.report = report


class GuardWarning(UserWarning):
    """The warning for something that torch accepts, but that is almost surely a mistake.

    It is a `UserWarning`, so Python's filters can silence it or turn it into an error.

    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", pg.GuardWarning)
    ...     pg.safe_cross_entropy(torch.zeros(2, 3), torch.tensor([-100, -100]))
    Traceback (most recent call last):
    pyguard_kernels.GuardWarning: cross_entropy: all 2 target values equal ignore_index=-100, ...
    ...
    """

    __module__ = "pyguard_kernels"
