"""What becomes of a native result: it is raised, queued or held, as the thread's mode says."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from pyguard_kernels.diagnosis.evidence import Facts
from pyguard_kernels.diagnosis.message import Row
from pyguard_kernels.diagnosis.training import BUFFERS_KEEP_NAN
from pyguard_kernels.runtime import attribution, backend, hooks, sync_points, torch_private
from pyguard_kernels.runtime.accounts import Account, Mode
from pyguard_kernels.runtime.failures import Rules, as_error, as_rule, read
from pyguard_kernels.runtime.ledger import ledger
from pyguard_kernels.runtime.site import record_site
from pyguard_kernels.runtime.verdicts import (
    Result,
    Verdict,
    is_captured,
    is_in_flight,
    verdict_of,
)

_READ_FROM = 32  # a shorter queue is left for the sync point, and reading in bulk costs less
_OWN_FRAMES = 3  # `record_site`, `settle` and its caller need no looking at


def settle(result: Result, rules: Rules, wait: bool = False, labels: Any = None) -> bool:
    """Deals with the result of one call. True if it is now known to be clean.

    `wait` is for an op that cannot go on without the verdict. `labels` is the tensor of labels or
    ids that the call has read.
    """
    account = ledger.current()
    if account.only_queues and not wait and is_in_flight(result):
        queue = account.queue
        queue.append((result, rules, record_site(_OWN_FRAMES)))
        if len(queue) >= _READ_FROM:
            account.read_arrived()
        return False
    return settle_all((result,), rules, wait, labels)


def note_clean(rules: Rules) -> None:
    """For a call that has passed at once, while `ledger.wants_clean_checks`."""
    account = ledger.current()
    if account.skipper and account.skipper.is_training():
        attribution.before_check(account, rules, record_site(), None)


def settle_all(
    results: Sequence[Result], rules: Rules, wait: bool = False, labels: Any = None
) -> bool:
    """As `settle`, for a call that made several launches."""
    account = ledger.current()
    if account.mode is Mode.AT_ONCE or (account.skipper and not account.skipper.is_training()):
        return _settle_now(account, results, rules)
    if account.may_update_by_hand:
        # No sync point would come between this look at the gradients and the update.
        wait = wait or _is_check_finite(rules)
        account.expect_update_by_hand(wait)
    site, is_clean, has_failed = record_site(), True, False
    circumstances = None
    if account.skipper:
        circumstances = attribution.before_check(account, rules, site, labels)
        wait = wait or (attribution.may_echo(account) and not backend.native.is_capturing())
    for result in results:
        if is_captured(result):
            ledger.capture(result, rules, site)
            is_clean = False
        elif is_in_flight(result) and not wait:
            if circumstances:
                account.circumstances[result] = circumstances
            account.queue.append((result, rules, site))
            is_clean = False
        elif verdict := _verdict_or_keep(account, result, rules):
            if not backend.native.is_capturing():
                account.read_all()  # earlier checks come first, whatever has arrived
            has_failed |= not account.note_in(circumstances, verdict, rules, site)
    if len(account.queue) >= _READ_FROM:
        account.read_arrived()
    if has_failed and account.mode is Mode.DEFERRED:
        # An op that is stopped at its call has spoiled nothing, and its caller may go on.
        sync_points.raise_own(account, has_run=account.failures.count > len(results))
    return is_clean and not has_failed


def settle_in_backward(result: Result, rules: Rules, owner: Account | None) -> None:
    """For a backward kernel, which waits in no mode. `owner` ran the forward pass.

    With no owner the verdict does not count.
    """
    if owner is None and not is_captured(result):
        ledger.disregard([result])
    elif owner and is_in_flight(result) and ledger.current().mode is Mode.AT_ONCE:
        owner.queue.append((result, rules, record_site()))
        owner.awaits_backward = True
        hooks.refresh()
        if torch_private.current_graph_task() >= 0:
            # DDP finishes its pass in a callback too, and must not be cut short.
            look = partial(_raise_what_has_arrived, owner)
            torch_private.after_backward(partial(torch_private.after_backward, look))
    else:
        settle(result, rules)


def defers() -> bool:
    """Whether a CUDA check would return before its verdict is known."""
    return ledger.current().mode is not Mode.AT_ONCE


def holds_failures() -> bool:
    """Whether an op may have to go on although its check has failed."""
    return ledger.current().mode >= Mode.ALL_RANKS


def holds_failure_of(op: str) -> bool:
    """Whether this thread has read one that is yet to be raised."""
    return any(report.op == op for report in ledger.current().failures.reports)


def raise_held() -> None:
    """For an op that cannot go on: raises this thread's failures, on this rank alone."""
    account = ledger.current()
    ledger.gather(account)
    sync_points.raise_own(account)


def _is_check_finite(rules: Rules) -> bool:
    return as_rule(rules[0]).op == "check_finite"


def _raise_what_has_arrived(account: Account) -> None:
    try:
        account.read_arrived()
        account.awaits_backward = bool(account.queue)
        sync_points.raise_own(account)
    finally:
        hooks.refresh()


def _settle_now(account: Account, results: Sequence[Result], rules: Rules) -> bool:
    if any(map(is_captured, results)):
        _keep(account, results, rules)
        return False
    verdicts = []
    for index, result in enumerate(results):
        try:
            verdicts.append(_verdict_or_keep(account, result, rules))
        except BaseException:
            for verdict in verdicts:
                account.note(verdict, rules, record_site())
            _keep(account, results[index + 1 :], rules)
            raise
    if account.awaits_backward:  # that launch came before the one just waited for
        account.read_all()
        _raise_what_has_arrived(account)
    for verdict in verdicts:
        if verdict and (report := read(verdict, rules, None, _notes_on(verdict, rules, account))):
            raise as_error([report])
    return True


def _notes_on(facts: Facts, rules: Rules, account: Account) -> list[Row]:
    is_from_a_model = facts.nan and as_rule(rules[facts.subject]).role == "logit"
    return [BUFFERS_KEEP_NAN] if is_from_a_model and account.mode is Mode.AT_ONCE else []


def _verdict_or_keep(account: Account, result: Result, rules: Rules) -> Verdict:
    try:
        return verdict_of(result)
    except BaseException as error:
        # After Ctrl-C or another signal the launch still arrives; after a CUDA error it cannot.
        if type(error) is not RuntimeError:
            _keep(account, (result,), rules)
        raise


def _keep(account: Account, results: Sequence[Result], rules: Rules) -> None:
    """Leaves launches that cannot be waited for now to the next sync point."""
    site = record_site()
    for result in results:
        if is_captured(result):
            ledger.capture(result, rules, site)
        elif is_in_flight(result):
            account.queue.append((result, rules, site))
        else:
            account.note(verdict_of(result), rules, site)
    hooks.refresh()
