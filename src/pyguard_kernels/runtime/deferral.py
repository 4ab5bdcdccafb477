"""`deferred()` and `flush()`, and the life of every block."""

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from pyguard_kernels.diagnosis.report import GuardError
from pyguard_kernels.runtime import attribution, backend, hooks, omissions, sync_points
from pyguard_kernels.runtime.accounts import Account, Block, Mode
from pyguard_kernels.runtime.failures import Failures
from pyguard_kernels.runtime.ledger import ledger
from pyguard_kernels.runtime.ranks import agreement_group


def flush() -> None:
    """Waits for this thread's deferred checks, and raises `GuardError` if one of them failed.

    Inside `deferred()`, call it after a loop that has no `backward()`, such as validation.
    Otherwise the next training batch gets that loop's error. With `all_ranks=True`, every rank
    must call it.

    >>> with pg.deferred(all_ranks=True):
    ...     loss = pg.safe_cross_entropy(torch.zeros(2, 3), torch.tensor([0, 7]))
    ...     try:
    ...         pg.flush()
    ...     except pg.GuardError as error:
    ...         print(loss, error.report.values)
    tensor(nan) [7]
    """
    try:
        sync_points.flush(ledger.current())
    finally:
        hooks.refresh()


@contextmanager
def deferred(all_ranks: bool = False) -> Iterator[None]:
    """Opens a block in which checks of CUDA tensors do not wait for the GPU.

    A failure is raised by the next `backward()`, optimizer step or `flush()` of the thread that
    caused it, or by the end of the block. A check of a CPU tensor still raises at its call. Either
    way the batch leaves no trace in weights, gradients or buffers, so you can catch the error and
    go on. The block applies to every thread.

    With `all_ranks=True`, a failure on any device is held until the next optimizer step, `flush()`
    or the end of the block, and every rank raises it there. Every rank must open the block.

    >>> model = torch.nn.Linear(4, 3)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    >>> with pg.deferred():
    ...     for labels in torch.tensor([[0, 1], [2, 7], [1, 1]]):
    ...         optimizer.zero_grad()
    ...         try:
    ...             pg.safe_cross_entropy(model(torch.ones(2, 4)), labels).backward()
    ...             optimizer.step()
    ...         except pg.GuardError as error:
    ...             print("skipped a batch with the label", error.report.values[0])
    skipped a batch with the label 7
    """
    if not isinstance(all_ranks, bool):
        raise TypeError(f"deferred: all_ranks must be True or False, not {all_ranks!r}")
    if all_ranks:
        agreement_group()
    with opened(Block(Mode.ALL_RANKS if all_ranks else Mode.DEFERRED)):
        yield


def deferred_for_tool(keep_compiled: bool) -> AbstractContextManager[None]:
    return opened(Block(Mode.DEFERRED, keeps_compiled=keep_compiled))


@contextmanager
def opened(block: Block) -> Iterator[None]:
    account, process = ledger.current(), os.getpid()
    try:
        ledger.open(block, account)
        if _is_outermost_skipping(block, account):
            attribution.begin(account)
        hooks.refresh()
        try:
            yield
        except (SystemExit, GeneratorExit):  # nobody would see what is attached to these
            if os.getpid() == process:
                _end(block, account, asks_ranks=False)
            raise
        except BaseException as leaving:
            if os.getpid() == process:
                _attach_failures(block, account, leaving)
            raise
        if os.getpid() == process:
            _end(block, account, asks_ranks=True)
    finally:
        ledger.close(block)
        hooks.refresh()


def _is_outermost_skipping(block: Block, account: Account) -> bool:
    return bool(block.skipper) and sum(bool(each.skipper) for each in account.blocks) == 1


def _end(block: Block, account: Account, asks_ranks: bool) -> None:
    if _is_outermost_skipping(block, account):
        sync_points.end_skipping(account)
    else:
        sync_points.flush(account, asks_ranks)


def _attach_failures(block: Block, account: Account, leaving: BaseException) -> None:
    """The failures stay pending too: whoever handles `leaving` may go on to train on the batch."""
    ledger.gather(account, is_flush=True)  # the other ranks may never get here, so none is asked
    sync_points.mend(account)
    if _is_outermost_skipping(block, account):
        omissions.withdraw(account)
        attribution.withdraw(account)
        attribution.finish(account)
        if account.failures.reports:
            attribution.abandon(account)
    if account.failures.reports:
        error = account.failures.as_guard_error()
        error.__cause__, leaving.__cause__ = leaving.__cause__, error
    is_told = isinstance(leaving, GuardError) and account.mode is Mode.DEFERRED
    if is_told or account.failures.crash:
        account.take_failures()


@contextmanager
def checking_steps() -> Iterator[None]:
    """For the guard: a gradient that is not finite stops its step, and such a loss warns."""
    try:
        with ledger.lock:
            if not ledger.guards:
                hooks.backward.forget_warnings()
            ledger.guards += 1
        hooks.refresh()
        yield
    finally:
        with ledger.lock:
            ledger.guards -= 1
        hooks.refresh()


def report_unread() -> None:
    """At exit."""
    unread = Failures()
    for account in ledger.accounts():
        ledger.gather(account, is_flush=True)
        omissions.finish(account)
        unread.extend(attribution.take_validation(account))
        if account.skipper and account.progress.has_backward and account.progress.has_optimizer:
            continue  # the end of its block drops that last step
        unread.extend(account.take_failures())
    fatal = getattr(sys, "last_value", None)
    shown = getattr(getattr(fatal, "__cause__", None), "report", None)
    if unread.reports and unread.reports[0] is not shown:
        print(f"GuardError, unread at exit: {unread.as_guard_error()}", file=sys.stderr)
        backend.native.fail_at_exit()


def _reset_after_fork() -> None:
    ledger.forget_everything()
    hooks.refresh()


atexit.register(report_unread)
os.register_at_fork(after_in_child=_reset_after_fork)
