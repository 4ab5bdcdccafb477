"""Takes the stages in order until the deadline, and keeps track of what is left of each."""

import itertools
import json
import re
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tools.gpu import journal
from tools.gpu.process import GRACE_SECONDS, Worker
from tools.gpu.records import Failure, Records

_POLL_SECONDS = 0.02
_PROGRESS_SECONDS = 20
_LOSSES_IN_A_TURN = 3  # for each worker; the stage then goes to the back, and others get their time


@dataclass(frozen=True)
class Stage:
    name: str
    command: Sequence[str]  # a worker, as journal.py describes; empty if the stage cannot run
    note: str = ""  # how it is rehearsed, or why it cannot run
    workers: int = 1
    case_seconds: float = 120  # a case that takes longer has hung
    environment: Mapping[str, str] = field(default_factory=dict)
    is_needed: bool = False  # by all later stages
    alarm: str = ""  # a pattern of output that fails the stage, even if it is cut short


class Progress:
    """One stage's part in one run, from its case number `first` on."""

    def __init__(self, stage: Stage, first: int, folder: Path, records: Records) -> None:
        self.stage, self.first, self._folder, self._records = stage, first, folder, records
        self.count: int | None = None  # of its cases, once a worker has listed them
        self.outcomes: dict[int, str] = {}
        self.seconds = 0.0
        self.is_broken = False  # its workers fail outside any case, so another would too
        self._numbers = itertools.count()
        folder.mkdir()
        for index in range(first):
            journal.claim(folder, index)

    @property
    def has_failed(self) -> bool:
        return any(failure.stage == self.stage.name for failure in self._records.failures)

    @property
    def resume_at(self) -> int | None:
        """The first case that has no outcome, or None if nothing is left."""
        index = next(i for i in itertools.count(self.first) if i not in self.outcomes)
        is_done = not self.stage.command or (self.count is not None and index >= self.count)
        return None if is_done else index

    def verdict(self) -> str:
        tally = Counter(self.outcomes.values())
        if not self.stage.command:
            return "cannot run"
        if self.has_failed:
            return "FAILED"
        if self.resume_at is not None:
            return "unfinished" if self.seconds else "not started"
        return "passed" if tally[journal.PASSED] else "all skipped"

    def in_a_line(self) -> str:
        tally = Counter(self.outcomes.values())
        parts = [f"{count} {outcome}" for outcome, count in sorted(tally.items())]
        if self.count and self.resume_at is not None:
            parts.append(f"{self.count - self.first - len(self.outcomes)} left")
        if self.first:
            parts.append(f"from case {self.first}")
        took = f"{self.seconds:4.0f} s  " if self.seconds else ""
        return f"{self.stage.name:<15}{self.verdict():<12}{took}{', '.join(parts)}".rstrip()

    def take_turn(self, is_over: Callable[[], bool]) -> None:
        start = shown = time.monotonic()
        workers: list[Worker] = []
        starts_left = self.stage.workers * _LOSSES_IN_A_TURN
        try:
            workers += (self._start() for _ in range(self.stage.workers))
            while workers:
                time.sleep(_POLL_SECONDS)
                for worker in list(workers):
                    if not self._has_ended(worker, is_over()):
                        continue
                    workers.remove(worker)
                    starts_left -= 1
                    if starts_left >= self.stage.workers and self.has_unclaimed() and not is_over():
                        workers.append(self._start())
                if time.monotonic() > shown + _PROGRESS_SECONDS:
                    shown = time.monotonic()
                    done = self.first + len(self.outcomes)
                    self._records.say(f"{self.stage.name}: {done} of {self.count or '?'} done")
        except OSError as error:  # a tool that is not installed
            self._break(str(error))
        finally:
            for worker in workers:
                worker.kill()
            self.seconds += time.monotonic() - start

    def has_unclaimed(self) -> bool:
        claims = len(list(self._folder.glob("*.claim")))
        return not self.is_broken and claims < (self.count or 0)

    def _start(self) -> Worker:
        stem = self._folder / f"worker-{next(self._numbers)}"
        return Worker(self.stage.command, self.stage.environment, stem)

    def _has_ended(self, worker: Worker, is_over: bool) -> bool:
        status, output, events = worker.poll()
        self._records.relay(self.stage.name, output)
        if self.stage.alarm and (found := re.search(self.stage.alarm, output, re.MULTILINE)):
            self._fail("its output reports an error", output[found.start() :])
        for event in events:
            self._hear(worker, event)
        if status is not None:
            self._account_for_exit(worker, status)
            return True
        if not worker.stopped_at:
            worker.has_hung = time.monotonic() > worker.since + self.stage.case_seconds
            if worker.has_hung or is_over:
                where = worker.case[1] if worker.case else "no case"
                why = "it has hung" if worker.has_hung else "time is up"
                self._records.say(f"{self.stage.name}: stopping a worker, as {why}, in {where}")
                worker.stop()
        # One that is stuck in the driver may outlast even SIGKILL.
        elif time.monotonic() > worker.stopped_at + 1.5 * GRACE_SECONDS:
            self._account_for_exit(worker, None)
            return True
        return False

    def _hear(self, worker: Worker, event: dict[str, Any]) -> None:
        match event.pop("event"):
            case "listed":
                self.count, worker.has_listed = event["count"], True
            case "began":
                worker.case = event["index"], event["name"]
            case "ended":
                self._end_case(worker, event["outcome"], event["detail"])
            case "measured":
                as_json = json.dumps({"stage": self.stage.name, **event["result"]})
                self._records.measure(self.stage.name, event["row"], as_json)
            case "problem":
                self._fail(event["name"], event["detail"])

    def _end_case(self, worker: Worker, outcome: str, detail: str) -> None:
        assert worker.case
        (index, name), worker.case = worker.case, None
        self.outcomes[index] = outcome
        if outcome == journal.FAILED:
            self._fail(name, detail or worker.recent)

    def _account_for_exit(self, worker: Worker, status: int | None) -> None:
        if worker.stopped_at and not worker.has_hung:
            return  # the deadline is no fault of its case, which is left for the next run
        how = (
            f"The worker hung for {self.stage.case_seconds:g} s."
            if worker.has_hung
            else f"The worker ended with status {status}."
        )
        detail = f"{worker.recent.rstrip()}\n{how}"
        if worker.case:
            self._end_case(worker, journal.FAILED, detail)
        elif not worker.has_listed:
            self._break(f"{how}\n{worker.recent}")
        elif self.count is not None and self.count <= self.first:
            self._break(f"It has {self.count} cases, and was to start at case {self.first}.")
        elif status != 0:
            self._fail("after its cases", detail)

    def _break(self, detail: str) -> None:
        self.is_broken = True
        self._fail("before its first case", detail)

    def _fail(self, case: str, detail: str) -> None:
        # Each of several workers meets a problem that belongs to no case.
        if not any((f.stage, f.case) == (self.stage.name, case) for f in self._records.failures):
            self._records.fail(Failure(self.stage.name, case, detail))


def run(
    stages: Sequence[Progress],
    records: Records,
    is_over: Callable[[], bool],
    after_each: Callable[[], None],
) -> None:
    queue = deque(stages)
    while queue and not is_over():
        progress = queue.popleft()
        stage = progress.stage
        records.say(f"\n== {stage.name}{': ' if stage.note else ''}{stage.note}")
        if stage.command:
            progress.take_turn(is_over)
            records.say(progress.in_a_line())
        after_each()
        if stage.is_needed and progress.verdict() != "passed":
            return
        if progress.has_unclaimed():
            queue.append(progress)
