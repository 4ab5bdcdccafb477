"""What a case is, and the comparisons that cases share. None is an `assert`, which -O removes."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from pyguard_kernels.diagnosis.report import GuardError, Report

_LISTED = 8  # the positions in a report


class Case(NamedTuple):
    name: str
    run: Callable[[torch.device], None]


Family: TypeAlias = Callable[[], Iterator[Case]]


class Mismatch(Exception):
    """A kernel's answer is not torch's."""


def expect_equal(what: str, ours: object, expected: object) -> None:
    if ours != expected:
        raise Mismatch(f"{what}: got {ours}, expected {expected}")


def expect_close(what: str, ours: Tensor, exact: Tensor) -> None:
    """Each element may err by a rounding to its dtype, and by the arithmetic's error at the scale
    of the largest. NaN never passes."""
    expect_equal(f"{what}'s shape", ours.shape, exact.shape)
    info = torch.finfo(ours.dtype)
    arithmetic = 1e-12 if ours.dtype == torch.float64 else 4e-6
    allowed = info.eps * exact.abs().clamp(min=info.tiny) + arithmetic * exact.abs().max()
    ours = ours.cpu().double()
    is_wrong = ~((ours - exact).abs() <= allowed)
    if is_wrong.any():
        first = tuple(is_wrong.nonzero()[0].tolist())
        raise Mismatch(
            f"{what}{list(first) or ''}: got {ours[first]:.9g}, expected {exact[first]:.9g} within "
            f"{allowed[first]:.2g} ({int(is_wrong.sum()):,} of {ours.numel():,} are wrong)"
        )


def expect_failure(call: Callable[[], object], name: str, values: Tensor, is_bad: Tensor) -> Report:
    """`call` must report the argument `name`, and exactly those `values` that are `is_bad`."""
    count = int(is_bad.sum())
    try:
        call()
    except GuardError as error:
        if (report := error.report) is None:
            raise
    else:
        raise Mismatch(f"{count:,} bad value(s) in {name} were missed")
    indices = is_bad.flatten().nonzero()[:_LISTED, 0]
    coordinates = torch.stack(torch.unravel_index(indices, is_bad.shape), 1)
    positions = [tuple(position) for position in coordinates.tolist()]
    expect_equal("the argument named", report.name, name)
    expect_equal("the count of bad values", report.count, count)
    expect_equal("their positions", report.positions, positions)
    # As text, in which NaN equals NaN.
    expect_equal(
        "their values",
        [str(float(value)) for value in report.values],
        [str(float(values[position])) for position in positions],
    )
    return report


def spoiled_places(shape: torch.Size) -> list[Tensor]:
    """Masks of the last element alone, of a scattered few, and of all."""
    last, few = torch.zeros(2, shape.numel(), dtype=torch.bool)
    last[-1] = few[0] = True
    few[torch.randint(shape.numel(), (12,))] = True
    return [last.view(shape), few.view(shape), torch.ones(shape, dtype=torch.bool)]


def enough_to_fill(device: torch.device) -> int:
    """Elements enough for every thread of a CPU, or for more tiles than a card has blocks."""
    return 300_007 if device.type == "cpu" else 10_000_019
