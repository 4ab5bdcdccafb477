"""Follows what comes after the model: the loss, its backward pass and the optimizer's step."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pyguard_kernels.diagnosis.evidence import Facts, Where
from pyguard_kernels.diagnosis.origins import Reached, explain_untraced
from pyguard_kernels.diagnosis.report import Report
from pyguard_kernels.runtime import gradients, kinds, torch_private
from pyguard_kernels.runtime.hooks.scalers import overflow_is_expected
from pyguard_kernels.runtime.ledger import ledger
from pyguard_kernels.runtime.site import locate
from pyguard_kernels.watching import backward, mending, mode, outputs, tracing, updates
from pyguard_kernels.watching.blocks import progress, watches
from pyguard_kernels.watching.mode import as_plain_tensors
from pyguard_kernels.watching.steps import Sources, floats_in, sources_of


def _differentiate(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """A call of `backward` or `grad`."""
    with as_plain_tensors():
        mending.review(is_last=False)
        roots = [t for _, t in floats_in(args[0] if args else None)]
        graph = backward.Gradients(roots, name_of, lambda: True)
        is_watched = progress.has_called_model or any(step.place for step in graph.steps)
        if not is_watched and all(opened.model is not None for opened in watches):
            roots = []
        for loss in (t for t in roots if t.numel() == 1):
            outputs.leave_to_the_loss()
            tracing.require_finite(loss, partial(_explain_loss, sources_of(loss)))
        if roots:
            progress.has_called_model = False
            graph.hook()
    try:
        return function(*args, **kwargs)
    finally:
        graph.unhook(keeps_graph=bool(kwargs.get("retain_graph") or kwargs.get("create_graph")))


def _explain_loss(sources: Sources, facts: Facts, where: Where) -> Report | None:
    is_from_scaling = all(step.op == "mul" and not step.sources for step in sources)
    if not facts.nan and is_from_scaling and overflow_is_expected():
        return None
    traced = tracing.report_from(sources, facts.nan > 0, Reached("the loss", where))
    return traced or explain_untraced("loss", facts, where)


def trace_parameter(t: Tensor) -> Report | None:
    """For a distribution that has refused `t`, and so has waited for the device already."""
    ledger.gather(ledger.current())
    return tracing.report_from(sources_of(t), True, Reached("a distribution", locate()))


def name_of(leaf: Tensor) -> str:
    return gradients.name_of(leaf)[0] or f"a tensor of shape {tuple(leaf.shape)}"


def _is_real() -> bool:
    return not (is_dynamo_compiling() or kinds.is_tracing() or torch_private.is_faking())


def before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    if _is_real():
        progress.is_stepping |= the_mode.show(False)
        updates.before_step(optimizer)


def after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    if _is_real():
        try:
            updates.Updated(optimizer, _is_watched, name_of).check()
        finally:
            resume()


def _is_watched(parameter: Tensor) -> bool:
    return any(opened.owns(parameter) for opened in watches)


def resume() -> None:
    """Also at a model's call: a closure makes that within a step, and a step may have raised."""
    if progress.is_stepping and mode.thread.compiled_call is None:
        progress.is_stepping = False
        the_mode.show(True)


the_mode = mode.Mode(_differentiate)
