"""One thread's unread checks and failures, and how far its training step has come."""

import enum
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.nn import Module
from torch.utils.weak import WeakIdKeyDictionary

from pyguard_kernels.diagnosis.evidence import Facts
from pyguard_kernels.diagnosis.message import Row
from pyguard_kernels.diagnosis.report import GuardError, Report
from pyguard_kernels.runtime import backend, torch_private
from pyguard_kernels.runtime.buffers import Snapshots
from pyguard_kernels.runtime.circumstances import Abandoned, Circumstances, Surroundings, with_note
from pyguard_kernels.runtime.failures import Failures, Rules, as_rule, read
from pyguard_kernels.runtime.site import Site
from pyguard_kernels.runtime.verdicts import Result, Ticket, Verdict, verdict_of

Queued: TypeAlias = tuple[Ticket, Rules, Site]
Calls: TypeAlias = weakref.WeakKeyDictionary[Any, int]  # by module or compiled graph

_OF_EITHER_BATCH = (
    "this check ran between an optimizer step and the next call of the model, so it may have read "
    "the batch before, as a metric does, or the batch after."
)


class Mode(enum.IntEnum):
    """What becomes of a failure. Of nested blocks, the one that holds it longest decides."""

    AT_ONCE = enum.auto()  # raised at the call
    DEFERRED = enum.auto()  # raised at the thread's next sync point
    ALL_RANKS = enum.auto()  # held until the ranks agree, and then raised on all
    SKIPPING = enum.auto()  # held until the optimizer step, which all ranks then drop


class Skipper(Protocol):
    """Whoever opened a skipping block."""

    most_omissions: int  # between two optimizer steps

    def makes_nan(self, report: Report) -> bool:
        """Whether the loss of a batch with this failure is NaN."""

    def saw_omission(self, report: Report, is_agreed: bool) -> None:
        """The loop has left out a batch that met this. If `is_agreed`, every rank is told."""

    def saw_echo(self, report: Report) -> None:
        """A dropped batch has failed once more, after its step."""

    def saw_abandoned(self, failure: GuardError) -> None:
        """An exception ended an earlier block before the step that met this."""

    def batches_loaded(self) -> int:
        """How many the process's `DataLoader`s have given."""

    def saw_call(self, module: Module | None) -> None:
        """An outermost module, or a compiled graph with parameters, is about to run."""

    def is_training(self) -> bool:
        """Whether a check that is made now is part of a training step."""

    def saw_step(self, optimizer: object, failure: GuardError | None) -> None:
        """With a failure the step was dropped. `optimizer` is None if no step followed it."""


@dataclass(frozen=True, eq=False)
class Block:
    mode: Mode
    skipper: Skipper | None = None
    keeps_compiled: bool = False  # it has no function compiled anew, not even to copy buffers


@dataclass
class Spoiled:
    """A failure that has been dealt with, and what could still carry it to the weights."""

    failures: Failures
    nodes: range  # the numbers of the autograd nodes that were made while it was pending
    is_whole_step: bool  # so every optimizer is to drop its gradients, once
    optimizers: set[int] = field(default_factory=set)  # the ids of those that have


@dataclass
class Attempt:
    """The calls of models that no backward pass has followed yet."""

    calls: Calls = field(default_factory=weakref.WeakKeyDictionary)
    first_node: int | None = None  # None until one of them trains


@dataclass
class Omission:
    """A batch that met a failure, and that the loop seems to have left out by itself."""

    failures: Failures
    nodes: range  # the numbers of its autograd nodes
    had_backward: bool = False
    is_told: bool = False  # the skipper has counted it


@dataclass
class Omitting:
    """What `omissions` knows of a skipping loop."""

    omissions: list[Omission] = field(default_factory=list)
    attempt: Attempt = field(default_factory=Attempt)
    # How many calls each model had in its latest batch.
    usual_calls: Calls = field(default_factory=weakref.WeakKeyDictionary)
    zeroed: dict[int, Tensor] = field(default_factory=dict)  # this step's leaves, after a failure
    zeroed_nodes: range = range(0)  # of the passes that met it


@dataclass
class Progress:
    buffers: Snapshots = field(default_factory=Snapshots)
    first_node: int = field(default_factory=torch_private.next_node_number)  # of this micro-batch
    first_node_of_step: int = field(default_factory=torch_private.next_node_number)
    has_backward: bool = False  # gradients have been gathered since the last step or agreement
    has_optimizer: bool = False
    is_suspect: bool = False  # after a failure, the next step checks its gradients
    spoiled: Spoiled | None = None
    scalers: weakref.WeakSet[GradScaler] = field(default_factory=weakref.WeakSet)
    idle_scalers: weakref.WeakSet[GradScaler] = field(default_factory=weakref.WeakSet)
    scaled_losses: list[Result] = field(default_factory=list)  # checks of them before scaling
    bad_loss: Facts | None = None  # the step's first loss that was not finite
    # The buffers, such as masks, that hold values that are not finite by design.
    unbounded: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    omitting: Omitting = field(default_factory=Omitting)
    surroundings: Surroundings = field(default_factory=Surroundings)


class Account:
    def __init__(self) -> None:
        self.thread = threading.current_thread()
        self.blocks: list[Block] = []  # those that this thread opened
        self.mode = Mode.AT_ONCE
        self.skipper: Skipper | None = None
        self.only_queues = False  # a launch goes on the queue, with nothing else to consider
        self.queue: deque[Queued] = deque()
        self.circumstances: dict[Ticket, Circumstances] = {}  # of those queued while skipping
        self.failures = Failures()
        self.abandoned: Abandoned | None = None
        # Another thread has raised these for this one. They still stop this one's own training.
        self.lent = Failures()
        self.trains = False  # it has run a backward pass or an optimizer step
        self.is_accumulating = False  # its latest backward pass adds to `.grad`
        self.awaits_backward = False  # the queue has a backward kernel's verdict, outside any block
        self.may_update_by_hand = False  # backward has ended, and no optimizer is known
        self.progress = Progress()
        self.lock = threading.RLock()

    def follow(self, block: Block | None) -> None:
        mode = block.mode if block else Mode.AT_ONCE
        if (mode is Mode.AT_ONCE) != (self.mode is Mode.AT_ONCE):
            self.progress, self.trains, self.may_update_by_hand = Progress(), False, False
            self.lent = Failures()
        self.mode, self.skipper = mode, block.skipper if block else None
        self.expect_update_by_hand(self.may_update_by_hand)

    def expect_update_by_hand(self, expects: bool) -> None:
        self.may_update_by_hand = expects
        self.only_queues = self.mode in (Mode.DEFERRED, Mode.ALL_RANKS) and not expects

    def is_idle(self) -> bool:
        return not (self.queue or self.failures or self.lent)

    def note(self, verdict: Verdict, rules: Rules, site: Site, notes: Sequence[Row] = ()) -> bool:
        """Keeps the failure, if the verdict is one. True if it is not."""
        report = verdict and read(verdict, rules, site, notes)
        if report:
            self.failures.add(report)
        return not report

    def note_in(
        self, circumstances: Circumstances | None, verdict: Verdict, rules: Rules, site: Site
    ) -> bool:
        """As `note`. In a skipping loop the failure may be set aside: see `attribution`."""
        if not (circumstances and verdict and self.skipper):
            return self.note(verdict, rules, site)
        if not (report := read(verdict, rules, site)):
            return True
        evaluation, state = circumstances.evaluation, self.progress.surroundings
        if evaluation and evaluation.failures is not None:
            evaluation.failures.add(report)
            return False
        is_between = circumstances.is_between_steps
        report = with_note(report, _OF_EITHER_BATCH) if is_between else report
        offender = None
        with suppress(RuntimeError):  # a dead context refuses, and the report must still come out
            if not backend.native.is_capturing():
                offender = circumstances.offender(as_rule(rules[verdict.subject]), verdict, site)
        loaded = self.skipper.batches_loaded()
        if not (offender and is_between and state.set_aside(report, offender, loaded)):
            self.failures.add(report)
            if offender:
                state.remember(offender)
        return False

    def read_arrived(self) -> None:
        queue, has_arrived = self.queue, backend.native.has_arrived
        with self.lock:
            while queue and has_arrived(queue[0][0]):
                self._read_oldest()

    def read_all(self) -> None:
        """Waits for every check. If the context has died, reads what it left."""
        with self.lock:
            while self.queue:
                oldest = self.queue[0]
                try:
                    self._read_oldest()
                except RuntimeError as error:
                    self.failures.crash = self.failures.crash or error
                    if self.queue and self.queue[0] is oldest:
                        self.queue.popleft()
            self.awaits_backward = False

    def take_failures(self) -> Failures:
        with self.lock:
            taken, self.failures = self.failures, Failures()
        return taken

    def _read_oldest(self) -> None:
        ticket, rules, site = self.queue[0]
        verdict = verdict_of(ticket)  # if interrupted, the ticket stays queued
        self.queue.popleft()
        circumstances = self.circumstances.pop(ticket, None)
        if verdict:
            self.note_in(circumstances, verdict, rules, site)
