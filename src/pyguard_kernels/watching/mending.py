"""Gradients that are not finite, while the program may still mend them in `.grad`.

One is a failure if it is still bad at its optimizer's step, or is written into a weight by hand.
A NaN that meets neither is a failure when the block ends, and a warning if it was thrown away.
"""

import gc
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from pyguard_kernels.diagnosis.evidence import Facts
from pyguard_kernels.diagnosis.report import Report
from pyguard_kernels.runtime import failures, gradients, pending, recovery, torch_private
from pyguard_kernels.runtime.accounts import Account
from pyguard_kernels.runtime.ledger import ledger
from pyguard_kernels.runtime.reading import find_offenders
from pyguard_kernels.runtime.site import locate
from pyguard_kernels.watching.steps import IS_FINITE, floats_in, is_float


class BadGradient(NamedTuple):
    leaf: Tensor
    is_nan: bool
    report: Callable[[], Report]
    account: Account


bad_gradients: dict[int, BadGradient] = {}  # by the id of the leaf
_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
_weights: dict[int, set[int]] = {}  # by an optimizer's id: where its parameters' memory is


def may_be_mended(leaf: Tensor, facts: Facts, report: Callable[[], Report]) -> bool:
    """If so, the report is kept for later. Without an optimizer no step would come to judge it."""
    account = ledger.current()
    if not bad_gradients:
        _weights.clear()
    is_stepped = account.is_accumulating and _has_optimizer(leaf, searches=facts.nan > 0)
    if facts.nan and not is_stepped and not torch_private.has_gradient_hooks(leaf):
        bad_gradients.clear()  # one report is enough
        return False
    if facts.nan or id(leaf) not in bad_gradients:
        bad_gradients[id(leaf)] = BadGradient(leaf, facts.nan > 0, report, account)
    return True


def _has_optimizer(leaf: Tensor, searches: bool) -> bool:
    """A parameter has no link to its optimizer, so before its first step the heap is searched."""
    for optimizer in _optimizers:
        parameters = gradients.parameters_of(optimizer)
        if any(p is leaf for p in parameters):
            if id(optimizer) not in _weights:
                _weights[id(optimizer)] = _memory_of(parameters)
            return True
    if searches:
        found = (each for each in gc.get_objects() if issubclass(type(each), Optimizer))
        _optimizers.update(each for each in found if "param_groups" in vars(each))
    return searches and _has_optimizer(leaf, searches=False)


def _memory_of(value: Any) -> set[int]:
    return {t.untyped_storage().data_ptr() for _, t in floats_in(value)}


def _facts_of(t: Tensor | None) -> Facts | None:
    return find_offenders(t, IS_FINITE) if is_float(t) else None


def _fail(bad: BadGradient) -> None:
    account = ledger.current()
    if not account.failures:
        account.failures.add(bad.report())
    bad_gradients.clear()


def _fail_and_discard(bad: BadGradient) -> None:
    recovery.discard_gradients(each.leaf for each in [*bad_gradients.values()])
    _fail(bad)


def before_step(optimizer: Any) -> None:
    if isinstance(optimizer, Optimizer):
        _optimizers.add(optimizer)
    with torch_private.no_torch_function():
        for parameter in gradients.parameters_of(optimizer) if bad_gradients else ():
            if (bad := bad_gradients.pop(id(parameter), None)) and _facts_of(parameter.grad):
                _fail(bad)


def before_op(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Stops an update by hand, such as the climb of sharpness-aware minimisation."""
    is_in_place = name.endswith("_") and not name.endswith("__")
    if "out" in kwargs:
        written, operands = kwargs["out"], args
    elif is_in_place or name in ("__set__", "__setitem__"):
        written, operands = args[:1], (args[1:], kwargs)
    else:
        return
    with torch_private.no_torch_function():
        memory = _memory_of(written)
        if all(memory.isdisjoint(weights) for weights in _weights.values()):
            return
        if any(_facts_of(t) for _, t in floats_in(operands)):
            _fail_and_discard(next(iter(bad_gradients.values())))
            pending.raise_held()
        _forget_the_mended()


def review(is_last: bool) -> None:
    """Before a backward pass, or at the end of the block."""
    if not bad_gradients:
        return
    account, dropped = ledger.current(), None
    with torch_private.no_torch_function():
        _forget_the_mended()
        for key, bad in [*bad_gradients.items()]:
            if bad.leaf.grad is None and (is_last or bad.account is account):
                bad_gradients.pop(key, None)
                if bad.is_nan and not torch_private.has_gradient_hooks(bad.leaf):
                    dropped = dropped or bad
            elif bad.is_nan and is_last:
                return _fail_and_discard(bad)
        if dropped and not account.failures:
            failures.warn(dropped.report(), locate())


def _forget_the_mended() -> None:
    account = ledger.current()
    for key, bad in [*bad_gradients.items()]:
        is_own_nan = bad.is_nan and bad.account is account
        if is_own_nan and bad.leaf.grad is not None and not _facts_of(bad.leaf.grad):
            bad_gradients.pop(key, None)
