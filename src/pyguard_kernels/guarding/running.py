"""Runs an op on the stand-ins that its rule gave, so that they leave no believable result."""

import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from pyguard_kernels.guarding.rules.forms import Place
from pyguard_kernels.guarding.table import TABLE, Guarded
from pyguard_kernels.ops.stand_ins import poisoned
from pyguard_kernels.runtime import torch_private

Arguments = dict[Place, Any]  # the positional ones first, in order


@dataclass(frozen=True)
class Overload:
    name: str  # aten's: "scatter_.src"
    row: Guarded
    op: str  # as the user writes it
    in_place: bool
    waits: bool

    def as_written(self, args: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
        """The keyword arguments for the rule."""
        describe = self.row.as_written
        return options if describe is None else {**options, **describe(*args, **options)}


@functools.cache
def overloads() -> dict[str, Overload]:
    def described(row: Guarded, name: str) -> Overload:
        packet, _, variant = name.partition(".")
        writes = torch_private.schema_of(f"aten::{packet}", variant).is_mutable
        op = row.written_as or packet
        return Overload(name, row, op, packet.endswith("_"), row.waits or writes)

    return {name: described(row, name) for row in TABLE for name in row.overloads}


def by_place(args: tuple[Any, ...], options: dict[str, Any]) -> Arguments:
    return {**dict(enumerate(args)), **options}  # type: ignore[dict-item]


def positional(arguments: Arguments) -> list[Any]:
    return [value for place, value in arguments.items() if isinstance(place, int)]


def keywords(arguments: Arguments) -> dict[str, Any]:
    return {place: value for place, value in arguments.items() if isinstance(place, str)}


def run_with(run: Callable[..., Any], arguments: Arguments, options: dict[str, Any]) -> Any:
    """`options` says which keyword arguments are the op's own."""
    return run(*positional(arguments), **{name: arguments[name] for name in options})


def run_standing_in(
    overload: Overload,
    run: Callable[..., Any],
    given: Arguments,
    stand_ins: Arguments,
    options: dict[str, Any],
    poison: Tensor | None = None,
) -> Any:
    """If a stand-in differs from what was given, a loss is NaN and nothing is written.

    The device decides that, because the host may not know: in a CUDA graph it never will.
    """
    used = {**given, **stand_ins}
    if overload.in_place:
        failed = _any(_differences(given, stand_ins))
        written = run_with(run, {**used, 0: given[0].clone()}, options)
        return given[0].copy_(given[0].where(failed, written))
    result = run_with(run, used, options)
    if poison is not None:
        return result.add_(poison)
    if not overload.row.loss:
        return result
    loss = result[0] if isinstance(result, (tuple, list)) else result
    differences = _differences(given, stand_ins)
    if overload.row.loss == "by term" and loss.dim():
        is_bad = functools.reduce(operator.or_, (d.reshape(loss.shape) for d in differences))
        spoiled = poisoned(loss, is_bad, "none")
    else:
        spoiled = poisoned(loss, _any(differences).to(loss.device), "sum")
    if overload.waits:  # an `out=` form must return its own tensor
        spoiled = loss.copy_(spoiled)
    return spoiled if loss is result else (spoiled, *result[1:])


def _differences(given: Arguments, stand_ins: Arguments) -> Iterator[Tensor]:
    for place, used in stand_ins.items():
        is_list = isinstance(used, list)
        for old, new in zip(given[place], used, strict=True) if is_list else [(given[place], used)]:
            if new is not old:
                yield new != old


def _any(differences: Iterator[Tensor]) -> Tensor:
    return functools.reduce(operator.or_, (d.any() for d in differences))
