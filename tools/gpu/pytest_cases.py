"""A pytest plugin that runs only the GPU's tests, as a worker's cases."""

from collections.abc import Callable
from functools import partial

import pytest

from tools.gpu import journal
from tools.gpu.cases import run_cases


def _stands_in(item: pytest.Item) -> bool:
    """Whether a fixture would have given this very test a card, if there were one."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    twins = {"backend": "emulated", "gpu": "emulated", "place": "emulator", "device": "cpu"}
    return any(parameters.get(fixture) == twin for fixture, twin in twins.items())


class GpuTests:
    def __init__(self, is_rehearsal: bool, probe: Callable[[], None]) -> None:
        self._is_rehearsal, self._probe = is_rehearsal, probe
        self._reports: list[pytest.TestReport] = []

    def pytest_addoption(self, parser: pytest.Parser) -> None:
        parser.addoption("--all-on-cpu", action="store_true", help="Rehearse with every test.")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            journal.tell("problem", name=f"collecting {report.nodeid}", detail=report.longreprtext)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        takes_all = session.config.getoption("--all-on-cpu")
        items = [
            item
            for item in session.items
            if item.get_closest_marker("gpu")
            or (self._is_rehearsal and (takes_all or _stands_in(item)))
        ]
        run_cases([(item.nodeid, partial(self._run, item)) for item in items], self._probe)
        return True

    def _run(self, item: pytest.Item) -> tuple[str, str] | None:
        self._reports.clear()
        # Which test comes next is not known yet, so every fixture is torn down.
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        if failed := [report for report in self._reports if report.failed]:
            texts = [*(report.longreprtext for report in failed), failed[-1].capstderr]
            return journal.FAILED, "\n".join(texts)
        return (journal.SKIPPED, "") if any(report.skipped for report in self._reports) else None
