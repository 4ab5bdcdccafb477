"""Applies a rule to any kind of tensor."""

from typing import Any, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from pyguard_kernels.diagnosis.evidence import WHOLE, Facts, Rule, RuleFields
from pyguard_kernels.runtime import backend, kinds, shards, torch_private
from pyguard_kernels.runtime.library import define_op
from pyguard_kernels.runtime.pending import Result, settle

T = TypeVar("T")


def enforce(t: T, rule: RuleFields) -> T:
    """Checks `t` and returns it. Under a tracer it returns a copy, which later ops must use."""
    if not is_dynamo_compiling():
        native = backend.native
        if native.is_plain(t):
            try:
                result = native.scan(t, rule)
            except (native.Unserved, native.TooManyDims):
                result = NotImplemented
            if result is None:
                return t
            if result is not NotImplemented:
                settle((result,), (rule,), False, 3)
                return t
    checked: T = verify(t, rule)[0]
    return checked


def verify(t: Any, rule: RuleFields, wait: bool = False) -> tuple[Any, bool]:
    """As `enforce`, and also whether `t` is known to be clean: not while its verdict is pending.

    With `wait` a deferred check waits too, so False then means a failure held for other ranks,
    unless the check was traced or captured in a CUDA graph.
    """
    if is_dynamo_compiling() or not backend.native.is_plain(t):
        kinds.require_tensor(t, rule[4], rule[5], arrays=True)
        if not isinstance(t, torch.Tensor):
            if is_dynamo_compiling():
                return _check_op(torch.as_tensor(t), *rule, wait).numpy(), False
        elif kinds.is_dtensor(t):
            rule = (*rule[:5], shards.name_of(t, rule[5]), *rule[6:])
            return t, verify(shards.local(shards.reduced(t)), rule, wait)[1]
        elif kinds.is_tracing() or kinds.is_wrapper(t):
            return _check_op(t, *rule, wait), False
    result = _scan(t, rule)
    return t, result is None or settle((result,), (rule,), wait)


def examine(t: Any, rule: RuleFields) -> Facts | None:
    """What breaks the rule, or None. It waits for the GPU, and raises nothing."""
    result = _scan(shards.local(t), rule)
    findings = backend.native.take(result) if isinstance(result, int) else result
    return Facts(**findings) if findings else None


def survey(t: Any, ignore_index: int | None = None) -> Facts | None:
    """Facts about every element that is not `ignore_index`; None if there is no such element."""
    return examine(t, Rule(WHOLE, 1, 0, ignore_index, "survey", "tensor"))


def _scan(t: Any, rule: RuleFields) -> Result | None:
    native = backend.native
    if isinstance(t, torch.Tensor) and not native.is_plain(t):
        with torch_private.no_torch_function():
            t = kinds.beneath_transforms(t)
            if t.is_neg():
                t = t.resolve_neg()
    try:
        result = native.scan(t, rule)
    except native.TooManyDims:
        return _scan(t.contiguous() if isinstance(t, torch.Tensor) else t.copy(), rule)
    except native.Unserved as reason:
        kinds.warn_unserved(str(reason))
        result = NotImplemented
    if result is NotImplemented:
        kinds.require_tensor(t, rule[4], rule[5], arrays=True)
        if isinstance(t, torch.Tensor) and (t.is_meta or kinds.is_wrapper(t)):
            return None  # meta and fake tensors have no values
        result = native.scan(kinds.readable_copy(t), rule)
        if result is NotImplemented:
            raise TypeError(f"{rule[4]}: the memory of {rule[5]} cannot be read")
        if isinstance(result, dict) and isinstance(t, torch.Tensor):
            result["device"] = str(t.device)
    return result


def _check(t: torch.Tensor, *arguments: Any) -> torch.Tensor:
    rule, wait = arguments[:-1], arguments[-1]
    if (result := _scan(t, rule)) is not None:
        settle((result,), (rule,), wait)
    # A copy that the consumer must use is what keeps the check ahead of it in a compiled graph.
    return t.clone()


def _check_batched(
    info: Any, in_dims: tuple[Any, ...], t: torch.Tensor, *rest: Any
) -> tuple[torch.Tensor, int]:
    return _check_op(t.movedim(in_dims[0], 0), *rest), 0


_check_op = define_op(
    "check(Tensor t, int test, Scalar low, Scalar high, int? ignore_index, str op, str name, "
    "str role, str origin, bool wait) -> Tensor",
    _check,
    fake=lambda t, *rest: torch.empty_like(t),
    backward=lambda ctx, gradient: (gradient, *[None] * 9),
    vmap=_check_batched,
)
