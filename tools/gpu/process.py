"""A worker as the runner sees it: a process group, its output and its events."""

import contextlib
import json
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tools.gpu import journal

GRACE_SECONDS = 2.0  # between asking a worker to stop and killing it
_KEPT_CHARACTERS = 6000


class _Growing:
    """A file that another process writes. Unlike a pipe, it can block neither side."""

    def __init__(self, path: Path) -> None:
        path.touch()
        self.path, self._offset = path, 0

    def new_lines(self, is_final: bool) -> str:
        with open(self.path, "rb") as file:
            file.seek(self._offset)
            data = file.read()
        data = data if is_final else data[: data.rfind(b"\n") + 1]
        self._offset += len(data)
        return data.decode(errors="replace")


class Worker:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str], stem: Path) -> None:
        self._output = _Growing(stem.with_suffix(".output"))
        self._events = _Growing(stem.with_suffix(".events"))
        self.case: tuple[int, str] | None = None  # the index and name of the one in progress
        self.since = time.monotonic()  # its latest event
        self.recent = ""  # its latest output
        self.has_listed = self.has_hung = False
        self.stopped_at: float | None = None
        with open(self._output.path, "ab") as output:
            self._process = subprocess.Popen(
                command,
                env={**os.environ, **environment, journal.VARIABLE: str(self._events.path)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                preexec_fn=os.setpgrp,
            )

    def poll(self) -> tuple[int | None, str, list[dict[str, Any]]]:
        """Its exit status if it has ended, and its output and events since the last call."""
        if self.stopped_at and time.monotonic() > self.stopped_at + GRACE_SECONDS:
            self.kill()
        status = self._process.poll()
        if status is not None:
            self.kill()  # what it started must not keep the card
        events = [json.loads(line) for line in self._events.new_lines(False).splitlines()]
        output = self._output.new_lines(status is not None)
        self.recent = (self.recent + output)[-_KEPT_CHARACTERS:]
        if events:
            self.since = time.monotonic()
        return status, output, events

    def stop(self) -> None:
        """A worker answers by printing its Python stack."""
        if not self.stopped_at:
            self.stopped_at = time.monotonic()
            self._signal(signal.SIGTERM)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)
