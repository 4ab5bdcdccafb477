"""A NaN in a model's output is a failure, unless the code after the model goes on to discard it."""

import weakref
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from pyguard_kernels.diagnosis.evidence import Facts, Where
from pyguard_kernels.diagnosis.origins import Reached
from pyguard_kernels.diagnosis.report import GuardError, Report
from pyguard_kernels.runtime import torch_private
from pyguard_kernels.runtime.failures import as_error
from pyguard_kernels.runtime.site import Site, locate, record_site
from pyguard_kernels.watching import tracing
from pyguard_kernels.watching.steps import Sources, floats_in, sources_of


class _Output(NamedTuple):
    storage: weakref.ref[Any]
    sources: Sources
    name: str
    model: Module  # kept, so that a message can name its parts
    site: Site


_undecided: list[_Output] = []


def refuse_nan(t: Tensor, what: str, after_model: bool = True, once: bool = False) -> None:
    """Fails if `t` holds a NaN that came from a watched model, or through one.

    With `once` one that has been reported passes, so that a failed batch's loss can be logged.
    """
    sources = tuple(
        step
        for step in sources_of(t)
        if (step.is_pending or step.has_nan) and (step.is_after_model or not after_model)
    )
    if sources:
        tracing.require_finite(t, partial(_explain, sources, what, once))


def _explain(sources: Sources, what: str, once: bool, facts: Facts, where: Where) -> Report | None:
    if once:
        sources = tuple(step for step in sources if not tracing.is_reported(step))
    return tracing.report_from(sources, True, Reached(what, where)) if facts.nan else None


def follow(model: Module, output: Any) -> None:
    for name, t in floats_in(output, "output"):
        if sources := tuple(step for step in sources_of(t) if step.is_pending or step.has_nan):
            for step in sources:
                step.is_excused = False
            storage = weakref.ref(t.untyped_storage())
            _undecided.append(_Output(storage, sources, name, model, record_site()))


def excuse(sources: Sources) -> None:
    """The program has selected from these. If it kept a NaN, the loss will show that."""
    unvisited = list(sources) if _undecided else []
    for step in unvisited:
        if not step.is_excused:
            step.is_excused = True
            unvisited += step.sources


def leave_to_the_loss() -> None:
    _undecided.clear()


def judge(is_last: bool) -> bool:
    """Checks the outputs that the program has let go of or, if `is_last`, all. True if any."""
    outputs, _undecided[:] = _undecided[:], []
    due: list[_Output] = []
    for output in outputs:
        is_pending = any(step.is_pending for step in output.sources)
        if not is_pending and not _unhandled(output):
            continue
        is_due = is_last or (output.storage() is None and not is_pending)
        (due if is_due else _undecided).append(output)
    if due:
        # This check fails for certain, and is read after every earlier one.
        nan = torch.full((), torch.nan, dtype=torch.float32, device="cpu")
        tracing.require_finite(nan, lambda facts, where: _explain_outputs(due))
    return bool(due)


def origin_of_nan() -> GuardError | None:
    """For another check that has met a NaN, and knows only where it met it."""
    with torch.no_grad(), torch_private.no_torch_function():
        report = _explain_outputs(_undecided)
    return as_error([report]) if report else None


def _unhandled(output: _Output) -> Sources:
    with_nan = (step for step in output.sources if step.has_nan)
    return tuple(step for step in with_nan if not step.is_excused and not tracing.is_reported(step))


def _explain_outputs(outputs: list[_Output]) -> Report | None:
    for output in outputs:
        if sources := _unhandled(output):
            what = f"the {output.name} of {type(output.model).__name__}"
            return tracing.report_from(sources, True, Reached(what, locate(output.site)))
    return None
