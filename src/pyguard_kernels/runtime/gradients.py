"""Looks for NaN and Inf in what is about to reach the weights: a loss, and then its gradients."""

import gc
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel

from pyguard_kernels.diagnosis.evidence import FINITE, Facts, Rule
from pyguard_kernels.diagnosis.report import Report
from pyguard_kernels.diagnosis.training import Finder, explain_buffer, explain_gradient
from pyguard_kernels.runtime import failures, kinds, shards, torch_private
from pyguard_kernels.runtime.reading import scan, scan_list
from pyguard_kernels.runtime.site import locate
from pyguard_kernels.runtime.verdicts import Result, verdict_of

_IS_FINITE = Rule(FINITE, 0, 0, None, "", "gradient")


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def scan_losses(outputs: Iterable[Any]) -> list[Result]:
    """Starts a check of each that is one number. Any other is an activation."""
    numbers = (_values_of(t) for t in outputs if isinstance(t, Tensor) and t.numel() == 1)
    return [scan(t, _IS_FINITE) for t in numbers if t is not None]


def first_bad(results: Sequence[Result]) -> Facts | None:
    return next(filter(None, [verdict_of(result) for result in results]), None)


class ListScan:
    """Made with one launch for every 96 tensors, and read with one wait."""

    def __init__(self, tensors: tuple[Tensor | None, ...]) -> None:
        self._results: list[Any] = []
        self._is_listed = True
        if self._scan_list(tensors):
            return
        values = tuple(t if t is None else _values_of(t) for t in tensors)
        if not self._scan_list(values):
            self._results = [t if t is None else scan(t, _IS_FINITE) for t in values]
            self._is_listed = False

    def _scan_list(self, tensors: tuple[Tensor | None, ...]) -> bool:
        if not (is_done := scan_list(tensors, self._results)):
            first_bad(self._results)
            self._results.clear()
        return is_done

    def first_bad(self) -> tuple[int, Facts] | None:
        verdicts = [verdict_of(result) for result in self._results]
        for index, facts in enumerate(verdicts):
            if facts:
                return facts.subject if self._is_listed else index, facts
        return None


def first_bad_gradient(parameters: Sequence[Tensor]) -> tuple[int, Facts] | None:
    return ListScan(tuple(p.grad for p in parameters)).first_bad()


def report_gradient(
    found_by: Finder, parameters: Sequence[Tensor], index: int, facts: Facts, loss: Facts | None
) -> Report:
    name, model = name_of(parameters[index])
    name = name or f"parameters[{index}]"
    gradient: Any = parameters[index].grad
    name = f"{name}.grad" + (".values()" if gradient.layout is not torch.strided else "")
    rule = _IS_FINITE._replace(op=found_by, name=shards.name_of(gradient, name))
    return _with_samples(explain_gradient(rule, facts, model, loss, locate()), rule, facts)


def report_buffer(buffer: Tensor, facts: Facts) -> Report:
    name, model = name_of(buffer)
    rule = _IS_FINITE._replace(op="forward pass", name=name or "buffer")
    return _with_samples(explain_buffer(rule, facts, model, locate()), rule, facts)


def _with_samples(report: Report, rule: Rule, facts: Facts) -> Report:
    # The rows of a gradient or a buffer are no samples, so where it is bad says nothing about them.
    unplaced = replace(facts, shape=(), positions=[], last_position=None)
    return failures.annotate(report, rule, unplaced)


def _values_of(t: Tensor) -> Tensor | None:
    """The dense real numbers that this rank holds of `t`, if the kernels can read them."""
    with torch.no_grad():
        t = shards.local(t)
        if t.layout is not torch.strided:
            t = (t.coalesce() if t.is_sparse else t).values()
        if t.is_complex():
            t = torch.view_as_real(t.resolve_conj())
    is_readable = t.dtype in kinds.FLOATS and not t.is_nested and (t.is_cpu or t.is_cuda)
    return t if is_readable else None


def name_of(parameter: Tensor) -> tuple[str, str]:
    """Its path, or a buffer's, in the largest module that has it, and that module's class.

    A parameter has no link to its module, so this searches the heap. Only a failure pays for that.
    """
    name, model = "", ""
    for module in gc.get_objects():
        if not issubclass(type(module), Module) or not _is_whole_model(module):
            continue
        for path, candidate in chain(module.named_parameters(), module.named_buffers()):
            if candidate is parameter and len(path) > len(name):
                name, model = path, type(module).__name__
    return name.replace("_orig_mod.", ""), model


def _is_whole_model(module: Module) -> bool:
    if "training" not in vars(module) or isinstance(
        module, (DataParallel, DistributedDataParallel)
    ):
        return False
    is_the_compilers = type(module).__module__.startswith("torch.fx.")
    return not is_the_compilers and torch_private.uncompiled(module) is module
