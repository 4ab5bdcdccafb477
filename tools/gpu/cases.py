"""A worker's loop over its cases, which leaves as soon as the device has stopped working."""

import faulthandler
import os
import signal
import traceback
from collections.abc import Callable, Sequence

from tools.gpu import journal

# A name, and a call that returns an outcome and its detail, or nothing if it passed, or raises.
Case = tuple[str, Callable[[], tuple[str, str] | None]]


def print_the_stack_when_stopped() -> None:
    """To a copy of stderr, since pytest redirects the original."""
    faulthandler.register(signal.SIGTERM, os.dup(2), all_threads=False, chain=True)
    faulthandler.enable(os.dup(2))


def run_cases(cases: Sequence[Case], probe: Callable[[], None]) -> None:
    """`probe` raises if the case before it has left the process unfit for another."""
    for index in journal.claimed([name for name, _ in cases]):
        try:
            outcome, detail = cases[index][1]() or (journal.PASSED, "")
        except Exception:
            outcome, detail = journal.FAILED, traceback.format_exc()
        try:
            probe()
        except Exception as error:
            journal.end(journal.FAILED, f"{detail}\nAfterwards, the device gave: {error}")
            os._exit(0)  # a fresh worker takes over; exit handlers could hang on a dead context
        journal.end(outcome, detail)
