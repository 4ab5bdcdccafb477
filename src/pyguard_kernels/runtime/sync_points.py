"""Where a thread's failures are read and, with the damage undone, raised."""

from contextlib import suppress

from pyguard_kernels.runtime import attribution, omissions, recovery
from pyguard_kernels.runtime.accounts import Account, Mode
from pyguard_kernels.runtime.failures import Failures
from pyguard_kernels.runtime.ledger import ledger
from pyguard_kernels.runtime.ranks import gather_from_ranks


def raise_own(account: Account, is_certain: bool = False, has_run: bool = True) -> None:
    """Raises the failures that have been read, without asking other ranks.

    `is_certain` is as in `restore_buffers`. `has_run` says that an op went on with bad values.
    """
    if failures := account.take_failures():
        if not failures.crash:  # nothing can be undone on a dead context
            recovery.undo_batch(account, failures, is_certain)
        if not has_run and (spoiled := account.progress.spoiled):
            spoiled.nodes = range(0)
        raise failures.as_error()


def agreed(failures: Failures) -> Failures:
    """Those of every rank, lowest rank first. All ranks must call it."""
    everyones = Failures(unlisted=failures.unlisted, crash=failures.crash)
    for report in gather_from_ranks(failures.reports):
        everyones.add(report)
    return everyones


def flush(account: Account, asks_ranks: bool = True) -> None:
    ledger.gather(account, is_flush=True)
    if account.mode is Mode.SKIPPING and not account.failures.crash:
        mend(account)
    elif account.mode is Mode.ALL_RANKS and asks_ranks:
        if failures := agreed(account.take_failures()):
            if not failures.crash:
                recovery.undo_since_agreement(account, failures)
            raise failures.as_error()
        account.progress.has_backward = False
    else:
        raise_own(account)
    recovery.end_batch(account)


def mend(account: Account) -> None:
    """Puts the buffers right after a failure, which stays pending."""
    ledger.gather(account)
    if account.failures:
        # A dead context refuses, and the report of what killed it must still come out.
        with suppress(RuntimeError):
            recovery.restore_buffers(account)


def end_skipping(account: Account) -> None:
    """No step will follow. A last, unfinished one is dropped, and any other failure is raised."""
    ledger.gather(account, is_flush=True)
    attribution.finish(account)
    omissions.finish(account)
    recovery.fail_spoiled_buffers(account)
    progress, failures = account.progress, account.failures
    is_of_a_step = progress.has_optimizer and progress.has_backward and not failures.crash
    if failures and is_of_a_step and account.skipper:
        recovery.undo_step(account, account.take_failures())
        account.skipper.saw_step(None, failures.as_guard_error())
    account.failures.extend(attribution.take_validation(account))
    raise_own(account)
