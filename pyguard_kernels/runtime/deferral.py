"""`deferred()` and `flush()`."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from pyguard_kernels.diagnosis.report import GuardError
from pyguard_kernels.runtime import pending
from pyguard_kernels.runtime.ranks import agreement_group


def flush() -> None:
    """Waits for every queued check, and raises `GuardError` if one failed.

    Inside `deferred(all_ranks=True)` every rank must call it.
    """
    try:
        pending.sync_point()
    finally:
        pending.release_if_idle()


@contextmanager
def deferred(all_ranks: bool = False) -> Iterator[None]:
    """Lets CUDA checks return at once, on every thread.

    A failure is raised by a later check, and at the latest by `flush()`, by the end of the block,
    or by an optimizer step before it changes a weight. With `all_ranks` it is held until one of
    those three, where every rank raises it.
    """
    if not isinstance(all_ranks, bool):
        raise TypeError(f"deferred: all_ranks must be True or False, not {all_ranks!r}")
    if all_ranks:
        agreement_group()
    ledger, block = pending.ledger, (threading.get_ident(), all_ranks)
    with ledger.lock:
        ledger.blocks.append(block)
        ledger.all_ranks |= all_ranks
        pending.gate.install()
    try:
        yield
    except (SystemExit, GeneratorExit):  # nobody would see what is attached to these
        if error := pending.ledger.collect(agree=False):
            raise error from error.__cause__
        raise
    except BaseException as leaving:
        _attach_failures(leaving)
        raise
    else:
        pending.sync_point()
    finally:
        with pending.ledger.lock:
            if pending.ledger is ledger:  # a forked child starts with no block open
                ledger.blocks.remove(block)
                ledger.all_ranks = any(agrees for _, agrees in ledger.blocks)
        pending.release_if_idle()


def _attach_failures(leaving: BaseException) -> None:
    # The other ranks may never reach this point, so they are not asked.
    error = pending.ledger.collect(agree=False)
    if isinstance(error, GuardError):
        error.__cause__ = leaving.__cause__
        leaving.__cause__ = error
