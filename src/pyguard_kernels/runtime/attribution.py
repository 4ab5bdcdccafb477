"""Failures in a skipping loop that are no part of the step that follows them.

An *echo* is a dropped batch's labels failing once more, in a metric after the optimizer step. The
next batch's preprocessing runs at the same point, so an echo needs evidence on both sides: the
tensor is the one that failed, and the next step checks its own at the place where that one failed.
Validation with gradients on, and a step that an exception cut short, are told by the next backward
pass, which does not reach their graphs. Whatever stays in doubt costs the step.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import torch
from torch.nn import Module

from pyguard_kernels.runtime import recovery, torch_private
from pyguard_kernels.runtime.accounts import Account
from pyguard_kernels.runtime.circumstances import (
    Abandoned,
    Aftermath,
    Circumstances,
    Evaluation,
    Place,
    place_of,
    with_note,
)
from pyguard_kernels.runtime.failures import Failures, Rules, as_rule
from pyguard_kernels.runtime.ledger import ledger
from pyguard_kernels.runtime.ranks import rank_and_world_size
from pyguard_kernels.runtime.site import Site

Reaches: TypeAlias = Callable[[Iterable[range]], bool]  # whether a pass runs any of these nodes

_IN_VALIDATION = (
    "the model was in eval mode and no backward pass used its result, so this was validation, "
    "which has no step to drop. Under torch.no_grad() it is raised at the call."
)
_OF_AN_EARLIER_BLOCK = (
    "this check failed in an earlier block, which an exception ended. Its result may be in use."
)


def before_call(account: Account, model: Module | None) -> bool:
    """Whether the call is taken for training. None stands for a compiled graph."""
    if not torch.is_grad_enabled():
        return False
    state = account.progress.surroundings
    state.has_called_model, state.is_between_steps = True, False
    if (aftermath := state.aftermath) and aftermath.last_node is None:
        aftermath.last_node = torch_private.next_node_number()
    if model is None:
        return True
    if state.abandoned and model in state.abandoned.models:
        _resume(account)
    evaluation = state.evaluation
    if model.training:
        state.in_eval_mode.pop(model, None)
        if evaluation and evaluation.last_node is None and model in evaluation.models:
            evaluation.last_node = torch_private.next_node_number()
        return True
    if (trains := state.in_eval_mode.get(model)) is not None:
        return trains
    if not any(parameter.requires_grad for parameter in model.parameters()):
        state.in_eval_mode[model] = False
    elif account.blocks:  # another thread answers for one that has none
        state.evaluation = evaluation = evaluation or Evaluation(torch_private.next_node_number())
        evaluation.models.add(model)
        evaluation.last_node = None
    return False


def before_check(account: Account, rules: Rules, site: Site, tensor: Any) -> Circumstances:
    state = account.progress.surroundings
    if state.aftermath:
        state.aftermath.checked.add(place_of(as_rule(rules[0]), site))
    evaluation = state.evaluation
    if evaluation and not all(model.training for model in evaluation.models):
        evaluation.has_checks = True
        return Circumstances(tensor, state.is_between_steps, evaluation)
    return Circumstances(tensor, state.is_between_steps, None)


def may_echo(account: Account) -> bool:
    state = account.progress.surroundings
    return state.is_between_steps and state.aftermath is not None


def after_step(account: Account, is_dropped: bool) -> None:
    """With several optimizers, all but the first find no new call of a model."""
    state = account.progress.surroundings
    if state.has_called_model:
        state.has_called_model, state.is_between_steps = False, True
    if is_dropped and state.offenders and state.is_between_steps and account.skipper:
        finish(account)
        loaded, node = account.skipper.batches_loaded(), torch_private.next_node_number()
        state.aftermath = Aftermath(state.offenders, loaded, node)
        ledger.wants_clean_checks.add(account)
    state.offenders = []


def before_backward(account: Account, reaches: Reaches) -> None:
    """Raises the failures of a validation."""
    state = account.progress.surroundings
    if aftermath := state.aftermath:
        is_used = bool(aftermath.echoes) and reaches([_nodes_of(aftermath)])
        _end_aftermath(account, lambda place: not is_used and place in aftermath.checked)
    if state.abandoned and reaches([state.abandoned.nodes]):
        _resume(account)
    if evaluation := state.evaluation:
        in_eval_mode = [model for model in evaluation.models if not model.training]
        state.in_eval_mode.update(dict.fromkeys(in_eval_mode, True))
        if evaluation.has_checks and not in_eval_mode and not reaches([_nodes_of(evaluation)]):
            ledger.gather(account)
            if not account.failures and (failures := take_validation(account)):
                recovery.undo_batch(account, failures, is_certain=True)
                raise failures.as_error()
        withdraw(account)


def before_step(account: Account) -> None:
    """A model that was called since the last backward pass may have had a hand in this step."""
    state = account.progress.surroundings
    withdraw(account)
    if state.has_called_model:
        _end_aftermath(account, lambda _: False)
    state.abandoned = None


def withdraw(account: Account) -> None:
    """Takes what seemed to be validation for a part of the step."""
    account.failures.extend(_end_evaluation(account))


def take_validation(account: Account) -> Failures:
    failures = _end_evaluation(account)
    failures.reports[:1] = [with_note(report, _IN_VALIDATION) for report in failures.reports[:1]]
    return failures


def finish(account: Account) -> None:
    """No step will follow that an echo could spoil."""
    _end_aftermath(account, lambda _: True)


def abandon(account: Account) -> None:
    """An exception is ending the skipping block, with the step's failures as its cause."""
    progress, failures = account.progress, account.failures
    if failures.mended and (rank_and_world_size()[1] or 1) > 1:
        return  # other ranks have its gradients, and only a dropped step clears those
    zeroed = progress.omitting.zeroed.values()
    touched = [*zeroed, *recovery.parameters_of([progress.buffers.step])] if zeroed else []
    nodes = range(progress.first_node_of_step, torch_private.next_node_number())
    # A stand-in is spent once backward has used it, and a loss's is a NaN in that graph alone.
    unspent, models = failures.reports[failures.mended :], weakref.WeakSet[Any]()
    if not (account.skipper and all(map(account.skipper.makes_nan, unspent))):
        models.update([*progress.omitting.usual_calls, *progress.buffers.step.modules()])
    account.abandoned = Abandoned(failures, nodes, [*map(weakref.ref, touched)], models)


def begin(account: Account) -> None:
    """A new skipping block pays for an abandoned step only if it may go on with that batch."""
    abandoned, account.abandoned = account.abandoned, None
    if abandoned and abandoned.failures is account.failures and account.skipper:
        account.take_failures()
        alive = (parameter() for parameter in abandoned.parameters)
        recovery.discard_gradients(parameter for parameter in alive if parameter is not None)
        account.progress.surroundings.abandoned = abandoned
        account.skipper.saw_abandoned(abandoned.failures.as_guard_error())


def _resume(account: Account) -> None:
    state = account.progress.surroundings
    if state.abandoned:
        first, *rest = state.abandoned.failures.reports
        account.failures.extend(Failures([with_note(first, _OF_AN_EARLIER_BLOCK), *rest]))
    state.abandoned = None


def _nodes_of(span: Aftermath | Evaluation) -> range:
    last = torch_private.next_node_number() if span.last_node is None else span.last_node
    return range(span.first_node, last)


def _end_aftermath(account: Account, is_echo: Callable[[Place], bool]) -> None:
    state = account.progress.surroundings
    aftermath, state.aftermath = state.aftermath, None
    ledger.wants_clean_checks.discard(account)
    for place, report in aftermath.echoes.items() if aftermath else ():
        if account.skipper and is_echo(place):
            account.skipper.saw_echo(report)
        else:
            account.failures.add(report)


def _end_evaluation(account: Account) -> Failures:
    state = account.progress.surroundings
    evaluation, state.evaluation = state.evaluation, None
    if evaluation is None:
        return Failures()
    failures, evaluation.failures = evaluation.failures, None
    return failures or Failures()
