"""Checks that have been launched but not read, and when their failures are raised."""

import atexit
import os
import sys
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any, TypeAlias

from pyguard_kernels.diagnosis.report import GuardError, Report
from pyguard_kernels.runtime import backend
from pyguard_kernels.runtime.failures import Rules, as_error, read
from pyguard_kernels.runtime.optimizers import StepGate
from pyguard_kernels.runtime.ranks import gather_failures
from pyguard_kernels.runtime.site import Site, record_site

Result: TypeAlias = dict[str, Any] | int  # findings, or the ticket of a CUDA launch

_MAX_LISTED = 8  # later failures are only counted, which bounds memory


class Ledger:
    """Process-wide, because autograd runs checks on threads of its own."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.blocks: list[tuple[int, bool]] = []  # (thread, all_ranks) of each open deferred()
        self.all_ranks = False
        self.queued: deque[tuple[int, Rules, Site]] = deque()
        self.captured: dict[int, tuple[Rules, Site]] = {}
        self.replayed: deque[tuple[int, dict[str, Any] | None, int, bool]] = deque()
        self.failures: list[Report] = []
        self.unlisted = 0

    def note(
        self,
        findings: dict[str, Any] | None,
        rules: Rules,
        site: Site | None,
        *notes: tuple[str, str],
    ) -> None:
        if findings is None:
            return
        if len(self.failures) >= _MAX_LISTED:
            self.unlisted += 1
        elif report := read(findings, rules, site, notes):
            self.failures.append(report)

    def read_oldest(self) -> None:
        ticket, rules, site = self.queued[0]
        findings = backend.native.take(ticket)  # if interrupted, the ticket stays queued
        self.queued.popleft()
        self.note(findings, rules, site)

    def read_all(self) -> Exception | None:
        """Waits for every check. If the context died, reads what it left and returns its error."""
        native = backend.native
        if not (self.queued or self.captured) or native.is_capturing():
            return None
        crash = None
        while self.queued:
            oldest = self.queued[0]
            try:
                self.read_oldest()
            except RuntimeError as error:
                crash = crash or error
                if self.queued and self.queued[0] is oldest:
                    self.queued.popleft()
        if self.captured:
            try:
                native.wait_for_replays()
            except RuntimeError as error:
                crash = crash or error
            self.replayed.extend(native.take_replayed())
        while self.replayed:  # kept on the ledger, since a warning may be set to raise
            ticket, findings, replays, is_gone = self.replayed.popleft()
            check = self.captured.pop(ticket, None) if is_gone else self.captured.get(ticket)
            if check:
                note = f"in {replays:,} CUDA graph replay(s); this is the first"
                self.note(findings, *check, ("failed", note))
        return crash

    def collect(self, agree: bool) -> BaseException | None:
        """The error that stands for every failure so far, which are then forgotten."""
        with self.lock:
            crash = self.read_all()
            reports = gather_failures(self.failures) if agree else self.failures
            unlisted, self.failures, self.unlisted = self.unlisted, [], 0
        if not reports:
            return crash
        gate.forget_skipped_step()
        error = as_error(reports, unlisted)
        error.__cause__ = crash
        return error

    def is_idle(self) -> bool:
        return not (self.blocks or self.queued or self.captured or self.failures)


def settle(results: Sequence[Result], rules: Rules, wait: bool = False, skip: int = 2) -> bool:
    """Raises, queues or holds the results of one call. True if it is now known to be clean.

    `wait` is for an op that cannot go on without the verdict. `skip` is as in `record_site`.
    """
    state = ledger
    deferring = state.blocks and not wait
    if not deferring and not state.all_ranks:
        return _settle_now(results, rules)
    site = record_site(skip + 1)
    clean = True
    with state.lock:
        for result in results:
            if type(result) is not int:
                clean = _fail(result, rules, site) and clean  # type: ignore[arg-type]
            elif result < 0:
                state.captured[result] = rules, site
                clean = False
            elif deferring:
                state.queued.append((result, rules, site))
                clean = False
            else:
                clean = _fail(backend.native.take(result), rules, site) and clean
        has_arrived, queued = backend.native.has_arrived, state.queued
        while queued and has_arrived(queued[0][0]):
            state.read_oldest()
    if state.failures and not state.all_ranks:
        _raise_if_owner()
    return clean


def settle_without_waiting(result: Result, rules: Rules) -> None:
    """As `settle` in a deferred block, whatever the mode."""
    if type(result) is not int or ledger.blocks:
        settle((result,), rules)
        return
    _keep((result,), rules)
    with ledger.lock:
        while ledger.queued and backend.native.has_arrived(ledger.queued[0][0]):
            ledger.read_oldest()
    if ledger.failures:
        sync_point()


def _fail(findings: dict[str, Any] | None, rules: Rules, site: Site) -> bool:
    """Handles a verdict that is known inside a deferred block; True if it was no failure."""
    report = findings and read(findings, rules, site)
    if not report:
        return True
    if not ledger.all_ranks and not _is_owner():
        raise as_error([report])
    if len(ledger.failures) < _MAX_LISTED:
        ledger.failures.append(report)
    else:
        ledger.unlisted += 1
    return False


def _is_owner() -> bool:
    return (threading.get_ident(), False) in ledger.blocks


def _raise_if_owner() -> None:
    # Raised on another thread, a failure could die with it while the optimizer carries on.
    if _is_owner() and (error := ledger.collect(agree=False)):
        raise error


def _settle_now(results: Sequence[Result], rules: Rules) -> bool:
    if any(type(result) is int and result < 0 for result in results):
        _keep(results, rules)
        return False
    found: list[Result] = []
    for index, result in enumerate(results):
        try:
            findings = backend.native.take(result) if isinstance(result, int) else result
        except BaseException as error:
            # After Ctrl-C or another signal the launch still arrives; after a CUDA error it cannot.
            _keep([*found, *results[index + (type(error) is RuntimeError) :]], rules)
            raise
        if findings:
            found.append(findings)
    for result in found:
        if report := read(result, rules, None):  # type: ignore[arg-type]
            raise as_error([report])
    return True


def _keep(results: Sequence[Result], rules: Rules) -> None:
    """Leaves launches that cannot be waited for now to the next sync point."""
    site = record_site()
    with ledger.lock:
        for result in results:
            if isinstance(result, dict):
                ledger.note(result, rules, site)
            elif result < 0:
                ledger.captured[result] = rules, site
            else:
                ledger.queued.append((result, rules, site))
        if not ledger.is_idle():
            gate.install()


def sync_point() -> None:
    if error := ledger.collect(agree=ledger.all_ranks):
        raise error


def release_if_idle() -> None:
    with ledger.lock:
        if ledger.is_idle():
            gate.remove()


def report_unread() -> None:
    error = ledger.collect(agree=False)
    if isinstance(error, GuardError):
        print(f"GuardError, unread at exit: {error}", file=sys.stderr)
        backend.native.fail_at_exit()


def _reset_after_fork() -> None:
    global ledger
    ledger = Ledger()
    gate.remove()


ledger = Ledger()
gate = StepGate(sync_point)
atexit.register(report_unread)
os.register_at_fork(after_in_child=_reset_after_fork)
