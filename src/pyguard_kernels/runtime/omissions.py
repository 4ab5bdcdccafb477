"""Bad batches that a skipping loop leaves out by itself, as with `if loss.isnan(): continue`.

No optimizer step follows such a batch, so its failure would cost the next one. It is set aside when
the model is called anew with no backward pass, or when the program has cleared its gradients. That
is only a guess: a backward pass that reaches the batch's graph makes the failure pending again.
"""

from collections.abc import Callable, Iterable

from torch import Tensor

from pyguard_kernels.diagnosis.report import GuardError, Report
from pyguard_kernels.runtime import recovery, torch_private
from pyguard_kernels.runtime.accounts import Account, Attempt, Omission
from pyguard_kernels.runtime.failures import Failures
from pyguard_kernels.runtime.ledger import ledger
from pyguard_kernels.runtime.ranks import rank_and_world_size


def before_call(account: Account, model: object, trains: bool) -> None:
    """Looking takes a wait. So it is done only once `model` has had the calls of a whole batch."""
    state = account.progress.omitting
    calls = state.attempt.calls.get(model, 0)
    if calls and calls % state.usual_calls.get(model, 1) == 0:
        _omit_forward_pass(account)
    attempt = state.attempt
    if trains and attempt.first_node is None:
        attempt.first_node = account.progress.first_node
        state.omissions[:] = [each for each in state.omissions if not each.is_told]
    if attempt.first_node is not None:
        attempt.calls[model] = attempt.calls.get(model, 0) + 1


def _omit_forward_pass(account: Account) -> None:
    """Only if its loss is NaN, which shows in whatever uses it. A stand-in id would not."""
    state, skipper = account.progress.omitting, account.skipper
    if not skipper or (first_node := state.attempt.first_node) is None:
        return
    ledger.gather(account)
    failures = account.failures
    if failures.crash or failures.mended or failures.unlisted:
        return
    # A failure after the last of these may belong to the batch that is about to begin.
    ends = [end for end, report in enumerate(failures.reports, 1) if skipper.makes_nan(report)]
    if ends:
        omitted = failures.take_first(ends[-1])
    elif report := recovery.spoiled_buffer(account):
        omitted = Failures([report])
    else:
        return
    recovery.restore_buffers(account, is_certain=True)
    recovery.end_batch(account)
    nodes = range(first_node, torch_private.next_node_number())
    state.omissions.append(Omission(omitted, nodes))
    state.attempt = Attempt()
    if (count := len(_untold(account))) >= skipper.most_omissions:
        state.omissions.clear()
        reason = f"skip_bad_batches: {count} batches have failed with no optimizer step in between"
        raise GuardError(
            f"{reason}. The last met this:\n{omitted.as_guard_error()}", omitted.reports[0]
        )


def note_zeroed(account: Account, leaves: list[Tensor]) -> None:
    """The backward pass has met a failure, and left zeros in the gradients of `leaves`."""
    state = account.progress.omitting
    if not state.zeroed:
        state.zeroed_nodes = range(account.progress.first_node, account.progress.first_node)
    state.zeroed.update((id(leaf), leaf) for leaf in leaves)
    state.zeroed_nodes = range(state.zeroed_nodes.start, torch_private.next_node_number())


def before_backward(account: Account, reaches: Callable[[Iterable[range]], bool]) -> None:
    """`reaches` tells whether the pass runs a node whose number is in one of the ranges."""
    state, failures = account.progress.omitting, account.failures
    state.usual_calls.update(state.attempt.calls)
    state.attempt = Attempt()
    # Other ranks have its gradients too, and this one cannot see whether they have cleared them.
    is_alone = state.zeroed and (rank_and_world_size()[1] or 1) == 1
    if is_alone and _has_cleared_gradients(account):
        omitted = failures.take_first(failures.mended)
        state.omissions.append(Omission(omitted, state.zeroed_nodes, had_backward=True))
        state.zeroed, account.progress.bad_loss = {}, None
    if state.omissions and reaches(each.nodes for each in state.omissions):
        _make_pending(account, lambda omission: reaches([omission.nodes]))


def _has_cleared_gradients(account: Account) -> bool:
    failures = account.failures
    # Those that are only counted cannot be told from the failures of the batch that has run since.
    can_split = failures.mended == failures.count or failures.mended < len(failures.reports)
    zeroed = account.progress.omitting.zeroed.values()
    return failures.mended > 0 and can_split and all(map(recovery.is_cleared, zeroed))


def before_step(account: Account) -> list[Report]:
    """The first report of each batch that has been left out since the last step."""
    if account.failures:  # a step may take two backward passes, and is dropped once
        _make_pending(account, lambda omission: omission.had_backward and not omission.is_told)
    untold = _untold(account)
    for omission in untold:
        omission.is_told = True
    return [omission.failures.reports[0] for omission in untold]


def finish(account: Account) -> None:
    """No step will follow. In a run that has had none, the failures are raised after all."""
    if not (account.skipper and account.progress.has_optimizer):
        return withdraw(account)
    _omit_forward_pass(account)
    for report in before_step(account):
        account.skipper.saw_omission(report, is_agreed=False)


def withdraw(account: Account) -> None:
    _make_pending(account, lambda omission: not omission.is_told)


def _untold(account: Account) -> list[Omission]:
    return [omission for omission in account.progress.omitting.omissions if not omission.is_told]


def _make_pending(account: Account, chooses: Callable[[Omission], bool]) -> None:
    kept = []
    for omission in account.progress.omitting.omissions:
        if chooses(omission):
            account.failures.extend(omission.failures)
        else:
            kept.append(omission)
    account.progress.omitting.omissions = kept
