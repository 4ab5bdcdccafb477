"""Applies a rule to any kind of tensor."""

from typing import Any, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from pyguard_kernels.diagnosis.evidence import FINITE, Rule, RuleFields
from pyguard_kernels.runtime import backend, kinds, shards
from pyguard_kernels.runtime.failures import as_rule, renamed
from pyguard_kernels.runtime.ledger import ledger
from pyguard_kernels.runtime.library import define_op
from pyguard_kernels.runtime.pending import note_clean, settle
from pyguard_kernels.runtime.reading import scan

T = TypeVar("T")
_WITHOUT_WHERE = (torch.uint16, torch.uint32, torch.uint64)  # Inductor cannot compile it for these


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
                if ledger.wants_clean_checks:
                    note_clean((rule,))
                return t
            if result is not NotImplemented:
                settle(result, (rule,), False, t)
                return t
    checked: T = enforce_with_verdict(t, as_rule(rule))[0]
    return checked


def enforce_with_verdict(t: Any, rule: Rule, wait: bool = False) -> tuple[Any, bool]:
    """As `enforce`, and also whether `t` is known to be clean: not while its verdict is pending.

    With `wait` a deferred check waits too, so False then means a failure held for other ranks,
    unless the check was traced or captured in a CUDA graph.
    """
    if is_dynamo_compiling() or not backend.native.is_plain(t):
        kinds.require_tensor(t, rule.op, rule.name, arrays=True)
        if not isinstance(t, torch.Tensor):
            if is_dynamo_compiling():
                return _traced(torch.as_tensor(t), rule, wait).numpy(), False
        elif kinds.is_dtensor(t):
            rule = renamed(rule, shards.name_of(t, rule.name))
            return t, enforce_with_verdict(shards.local(shards.reduced(t)), rule, wait)[1]
        elif kinds.is_tracing() or kinds.is_wrapper(t):
            return _traced(t, rule, wait), False
    return t, _is_clean(t, rule, wait)


def _is_clean(t: Any, rule: Rule, wait: bool) -> bool:
    if (result := scan(t, rule)) is not None:
        return settle(result, (rule,), wait, None if rule.test == FINITE else t)
    if ledger.wants_clean_checks:
        note_clean((rule,))
    return True


def _traced(t: torch.Tensor, rule: Rule, wait: bool) -> torch.Tensor:
    """A copy that the consumer must use is what keeps the check ahead of it in a graph."""
    # The compiler fuses this copy into its consumer, or drops it.
    if is_dynamo_compiling() and t.dtype not in _WITHOUT_WHERE:
        return t.where(_go_ahead_op(t.detach(), *rule, wait), t.new_zeros(()))
    copy: torch.Tensor = _check_op(t, *rule, wait)
    return copy


def _go_ahead(t: torch.Tensor, *arguments: Any) -> torch.Tensor:
    _is_clean(t, Rule(*arguments[:-1]), arguments[-1])
    return _true(t)


def _true(t: torch.Tensor, *_: Any) -> torch.Tensor:
    return t.new_ones((), dtype=torch.bool)


def _go_ahead_batched(
    info: Any, in_dims: tuple[Any, ...], t: torch.Tensor, *rest: Any
) -> tuple[torch.Tensor, None]:
    return _go_ahead_op(t.movedim(in_dims[0], 0), *rest), None


def _check(t: torch.Tensor, *arguments: Any) -> torch.Tensor:
    _is_clean(t, Rule(*arguments[:-1]), arguments[-1])
    return t.clone()


def _check_batched(
    info: Any, in_dims: tuple[Any, ...], t: torch.Tensor, *rest: Any
) -> tuple[torch.Tensor, int]:
    return _check_op(t.movedim(in_dims[0], 0), *rest), 0


_SIGNATURE = (
    "(Tensor t, int test, Scalar low, Scalar high, int? ignore_index, str op, str name, "
    "str role, str origin, bool wait) -> Tensor"
)
_go_ahead_op = define_op(f"go_ahead{_SIGNATURE}", _go_ahead, fake=_true, vmap=_go_ahead_batched)
_check_op = define_op(
    f"check{_SIGNATURE}",
    _check,
    fake=lambda t, *rest: torch.empty_like(t),
    backward=lambda ctx, gradient: (gradient, *[None] * 9),
    vmap=_check_batched,
)
