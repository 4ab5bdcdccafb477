"""Which blocks are open, and which thread each failure belongs to."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

from torch.autograd.graph import Node

from pyguard_kernels.runtime import backend
from pyguard_kernels.runtime.accounts import Account, Block, Mode
from pyguard_kernels.runtime.failures import Failures, Rules
from pyguard_kernels.runtime.site import Site
from pyguard_kernels.runtime.torch_private import current_graph_task
from pyguard_kernels.runtime.verdicts import Result, Ticket, is_in_flight, verdict_of


class Ledger:
    def __init__(self) -> None:
        self.guards = 0  # while any is on, losses and gradients are looked at too
        self.forget_everything()

    def forget_everything(self) -> None:
        """For a forked child, which can read none of its parent's launches."""
        self.lock = threading.RLock()
        # These are to hear of the checks that pass too: see `attribution`.
        self.wants_clean_checks: set[Account] = set()
        self._unwanted: deque[Ticket] = deque()
        self._thread = threading.local()
        self._accounts: list[Account] = []
        self._blocks: dict[Block, Account] = {}
        self._captured: dict[Ticket, tuple[Rules, Site, Account]] = {}
        self._replayed: deque[Any] = deque()
        # Backward passes that run beside the first are known by their graph task.
        self._first_in_backward: Account | None = None
        self._in_backward: dict[int, Account] = {}

    def current(self) -> Account:
        """This thread's account or, on a thread of autograd's, that of backward's caller."""
        task = current_graph_task()
        if task >= 0 and (caller := self._in_backward.get(task, self._first_in_backward)):
            return caller
        try:
            account: Account = self._thread.account
        except AttributeError:
            account = self._thread.account = Account()
            with self.lock:
                self._accounts = [*filter(self._is_needed, self._accounts), account]
                self._choose_modes()
        return account

    @contextmanager
    def running_backward(self, account: Account, roots: Sequence[Node]) -> Iterator[None]:
        with self.lock:
            is_first = self._first_in_backward is None
            if is_first:
                self._first_in_backward = account
            is_known = self._first_in_backward is account
        tasks = []

        def note_task(_: object) -> None:
            tasks.append(task := current_graph_task())
            self._in_backward[task] = account

        hooks = [] if is_known else [root.register_prehook(note_task) for root in roots]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
            for task in tasks:
                self._in_backward.pop(task, None)
            if is_first:
                self._first_in_backward = None

    def open(self, block: Block, account: Account) -> None:
        with self.lock:
            self._blocks[block] = account
            account.blocks.append(block)
            self._choose_modes()

    def close(self, block: Block) -> None:
        with self.lock:
            if account := self._blocks.pop(block, None):  # a forked child has no block open
                account.blocks.remove(block)
                self._choose_modes()

    def capture(self, ticket: Ticket, rules: Rules, site: Site) -> None:
        self._captured[ticket] = rules, site, self.current()

    def disregard(self, results: Iterable[Result], waits: bool = False) -> None:
        """Their verdicts do not count, but the extension keeps a failure until it is read."""
        with self.lock:
            unwanted = self._unwanted
            unwanted.extend(filter(is_in_flight, results))
            while unwanted and (waits or backend.native.has_arrived(unwanted[0])):
                verdict_of(unwanted.popleft())

    def accounts(self) -> list[Account]:
        return self._accounts

    def has_blocks(self) -> bool:
        return bool(self._blocks)

    def may_compile_anew(self) -> bool:
        return not all(block.keeps_compiled for block in [*self._blocks])

    def has_captured_checks(self) -> bool:
        return bool(self._captured)

    def has_failures(self) -> bool:
        return any(account.failures or account.lent for account in self._accounts)

    def has_unread(self) -> bool:
        """Whether any check has failed or may yet."""
        return bool(self._captured) or not all(account.is_idle() for account in self._accounts)

    def is_idle(self) -> bool:
        return not (self._blocks or self.has_unread())

    def helpers_of(self, account: Account, is_flush: bool = False) -> list[Account]:
        """The threads that `account` answers for, such as `DataParallel`'s or a pool's.

        They have no block and do not train, so they reach no sync point of their own.
        """

        def is_helper(other: Account) -> bool:
            if other is account or other.blocks:
                return False
            if other.thread.is_alive():
                return not other.trains and (is_flush or bool(account.blocks))
            return is_flush or not other.trains

        return [*filter(is_helper, self._accounts)]

    def gather(self, account: Account, is_flush: bool = False) -> None:
        """Waits for all that `account` answers for, and leaves the failures with it."""
        can_wait = not backend.native.is_capturing()
        if can_wait:
            account.read_all()
        for helper in self.helpers_of(account, is_flush):
            if can_wait:
                helper.read_all()
            failures = helper.take_failures()
            account.failures.extend(failures)
            self._lend(failures, helper)
        if can_wait and self._captured:
            self._read_replays(account)
        if can_wait and is_flush and not account.failures.crash:
            self.disregard((), waits=True)

    def _read_replays(self, account: Account) -> None:
        """No one can tell which thread replayed a graph, so the first to ask gets its failure."""
        try:
            backend.native.wait_for_replays()
        except RuntimeError as error:
            account.failures.crash = account.failures.crash or error
        with self.lock:
            self._replayed.extend(backend.native.take_replayed())
            while self._replayed:  # kept on the ledger, since a warning may be set to raise
                ticket, raw_facts, replays, is_gone = self._replayed.popleft()
                check = self._captured.pop(ticket, None) if is_gone else self._captured.get(ticket)
                if check is None:
                    continue
                rules, site, capturer = check
                note = "failed", f"in {replays:,} CUDA graph replay(s); this is the first"
                is_clean = account.note(verdict_of(raw_facts), rules, site, [note])
                if not is_clean and capturer is not account:
                    self._lend(Failures(account.failures.reports[-1:]), capturer)

    def _lend(self, failures: Failures, account: Account) -> None:
        if account.mode is not Mode.AT_ONCE and account.thread.is_alive():
            account.lent.extend(failures)

    def _choose_modes(self) -> None:
        """A thread with no block of its own follows those of the others."""
        for account in self._accounts:
            blocks = [*(account.blocks or self._blocks)]
            account.follow(max(reversed(blocks), key=attrgetter("mode"), default=None))
            if not account.skipper:
                self.wants_clean_checks.discard(account)

    @staticmethod
    def _is_needed(account: Account) -> bool:
        return account.thread.is_alive() or bool(account.blocks or not account.is_idle())


ledger = Ledger()
