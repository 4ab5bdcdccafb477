"""Applies a rule to any kind of eager tensor, and raises nothing for what it finds."""

from typing import Any

import torch

from pyguard_kernels.diagnosis.evidence import WHOLE, Rule
from pyguard_kernels.runtime import backend, kinds, shards, torch_private
from pyguard_kernels.runtime.verdicts import Result, Verdict, as_if_on, verdict_of


def find_offenders(t: Any, rule: Rule) -> Verdict:
    """What breaks the rule, or None. It waits for the GPU."""
    return verdict_of(scan(shards.local(t), rule))


def describe_values(t: Any, ignore_index: int | None = None) -> Verdict:
    """Facts about every element that is not `ignore_index`; None if there is no such element."""
    return find_offenders(t, Rule(WHOLE, 1, 0, ignore_index, "survey", "tensor"))


def scan(t: Any, rule: Rule) -> Result:
    native = backend.native
    if isinstance(t, torch.Tensor) and not native.is_plain(t):
        with torch_private.no_torch_function():
            t = kinds.beneath_transforms(t)
            if t.is_neg():
                t = t.resolve_neg()
    try:
        result = native.scan(t, rule)
    except native.TooManyDims:
        return scan(t.contiguous() if isinstance(t, torch.Tensor) else t.copy(), rule)
    except native.Unserved as reason:
        kinds.warn_unserved(str(reason))
        result = NotImplemented
    return _scan_a_copy(t, rule) if result is NotImplemented else result


def scan_list(tensors: tuple[Any, ...], results: list[Any]) -> bool:
    """Looks for NaN and Inf with few launches. False if the tensors must be scanned one by one.

    Either way `results` gets those of the launches that were made.
    """
    try:
        return backend.native.scan_finite_list(tensors, results)
    except (backend.native.Unserved, backend.native.TooManyDims):
        return False


def _scan_a_copy(t: Any, rule: Rule) -> Result:
    kinds.require_tensor(t, rule.op, rule.name, arrays=True)
    if isinstance(t, torch.Tensor) and (t.is_meta or kinds.is_wrapper(t)):
        return None  # meta and fake tensors have no values
    result = backend.native.scan(kinds.readable_copy(t), rule)
    if result is NotImplemented:
        raise TypeError(f"{rule.op}: the memory of {rule.name} cannot be read")
    return as_if_on(str(t.device), result) if isinstance(t, torch.Tensor) else result
