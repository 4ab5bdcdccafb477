"""`skip_bad_batches()`."""

import logging
import sys
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

import torch
from torch.nn import Module

from pyguard_kernels.diagnosis.report import GuardError, Report
from pyguard_kernels.guarding.running import overloads
from pyguard_kernels.guarding.switch import guard_as_it_is
from pyguard_kernels.provenance.history import history
from pyguard_kernels.runtime import arguments
from pyguard_kernels.runtime.accounts import Block, Mode
from pyguard_kernels.runtime.deferral import opened
from pyguard_kernels.runtime.ranks import rank_and_world_size
from pyguard_kernels.skipping.phase import Phase, is_model

_MAX_REPORTS = 100
_LOSSES = {
    *(overload.op for overload in overloads().values() if overload.row.loss),
    *("binary_cross_entropy_with_logits", "dice_loss", "overlap_sums", "sigmoid_focal_loss"),
}
_log = logging.getLogger("pyguard_kernels")


@dataclass
class Skipped:
    """What `skip_bad_batches()` has dropped so far. Every rank has the same.

    Attributes:
        count: How many optimizer steps were dropped. A bad batch that the loop left out by itself
            counts as one.
        reports: The first `Report` of each of the latest 100, oldest first.

    >>> model = torch.nn.Linear(2, 1)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    >>> with pg.skip_bad_batches() as skipped:
    ...     model(torch.tensor([1.0, torch.nan])).backward()
    ...     optimizer.step()
    >>> skipped.count, skipped.reports[0].name
    (1, 'weight.grad')
    """

    count: int = 0
    reports: list[Report] = field(default_factory=list)


def skip_bad_batches(limit: int = 10) -> AbstractContextManager[Skipped]:
    """Opens a block that drops each training step with a bad label or a NaN, and trains on.

    Put it around the whole run, on every rank. It turns the guard on. A dropped step is logged, and
    leaves no trace in the weights, the buffers or the optimizer. The block gives an object whose
    `count` is the number of dropped steps, and whose `reports` say what the latest ones met.

    It raises `GuardError` once `limit` steps in a row have been dropped. A failure outside
    training, such as in validation, raises too.

    >>> model = torch.nn.Linear(4, 3)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    >>> with pg.skip_bad_batches() as skipped:
    ...     for labels in torch.tensor([[0, 1], [2, 7], [1, 1]]):
    ...         optimizer.zero_grad()
    ...         torch.nn.functional.cross_entropy(model(torch.ones(2, 4)), labels).backward()
    ...         optimizer.step()
    >>> skipped.count, skipped.reports[0].values
    (1, [7])
    """
    limit = arguments.integer(limit, "skip_bad_batches", "limit")
    if limit < 1:
        raise ValueError(f"skip_bad_batches: limit must be at least 1, and is {limit}")
    return _skipping(_Skipper(limit))


@contextmanager
def _skipping(skipper: "_Skipper") -> Iterator[Skipped]:
    earlier = getattr(sys, "last_value", None)
    try:
        with guard_as_it_is(), opened(Block(Mode.SKIPPING, skipper)):
            yield skipper.skipped
    except Exception as error:
        skipper.explain(error)
        raise
    else:  # `pyguard run` ends the block at exit, after Python has printed a fatal exception
        fatal = getattr(sys, "last_value", None)
        if fatal is not earlier and isinstance(fatal, Exception):
            skipper.explain(fatal)
    finally:
        skipper.log_summary()


class _Skipper:
    def __init__(self, limit: int) -> None:
        self.skipped = Skipped()
        self._limit, self._steps, self._is_logging = limit, 0, True
        self.most_omissions = max(limit, _MAX_REPORTS)
        self._phase = Phase()
        self._just_dropped: Report | None = None  # until a model is trained on the next batch
        self._in_a_row: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()

    def saw_call(self, module: Module | None) -> None:
        self._phase.saw_call(module)
        if self._just_dropped and torch.is_grad_enabled() and is_model(module):
            self._just_dropped = None

    def batches_loaded(self) -> int:
        return history.arrivals

    def saw_echo(self, report: Report) -> None:
        words = "pyguard: the dropped batch failed again after its step, which costs no other: %s"
        _log.warning(words, "\n".join(report.message.split("\n")[:2]))

    def saw_abandoned(self, failure: GuardError) -> None:
        _log.warning("pyguard undid a step that an exception cut short earlier: %s", failure)

    def explain(self, error: Exception) -> None:
        """Code that the guard does not check, such as a metric, may have died of a bad batch."""
        if not self._just_dropped or isinstance(error, GuardError):
            return
        note = (
            f"pyguard: this {type(error).__name__} came right after a dropped step. If a metric "
            "raised it, leave out each batch whose loss is NaN. That step met this:\n"
            f"{self._just_dropped}"
        )
        _log.warning("%s", note)
        if sys.version_info >= (3, 11):
            error.add_note(note)

    def is_training(self) -> bool:
        return self._phase.is_training()

    def makes_nan(self, report: Report) -> bool:
        return report.kind == "finite" or report.op in _LOSSES

    def saw_omission(self, report: Report, is_agreed: bool) -> None:
        self._steps += 1
        self._count(report)
        if not (is_agreed and rank_and_world_size()[0]):
            _log.warning("pyguard undid a batch that the loop left out: %s", report)

    def _count(self, report: Report) -> None:
        self.skipped.count += 1
        self.skipped.reports[:] = [*self.skipped.reports, report][-_MAX_REPORTS:]

    def saw_step(self, optimizer: object, failure: GuardError | None) -> None:
        self._steps += 1
        self._just_dropped = failure.report if failure and optimizer is not None else None
        if failure is None:
            self._in_a_row.pop(optimizer, None)
            return
        assert failure.report is not None
        self._count(failure.report)
        if optimizer is None:  # no other rank knows of it
            _log.warning("pyguard dropped the run's last, unfinished step: %s", failure)
            return
        self._is_logging = not rank_and_world_size()[0]
        self._in_a_row[optimizer] = in_a_row = self._in_a_row.get(optimizer, 0) + 1
        if in_a_row >= self._limit:
            del self._in_a_row[optimizer]
            reason = f"skip_bad_batches: dropped {in_a_row} step(s) in a row, which is its limit"
            raise GuardError(f"{reason}. The last met this:\n{failure}", failure.report)
        if self._is_logging:
            _log.warning("pyguard dropped step %d: %s", self._steps, failure)

    def log_summary(self) -> None:
        if self._steps and self._is_logging:
            level = logging.WARNING if self.skipped.count else logging.INFO
            _log.log(level, "pyguard dropped %d of %d steps", self.skipped.count, self._steps)
