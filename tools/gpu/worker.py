"""One process of a stage: python -m tools.gpu.worker DEVICE JOB [ARGUMENT...]

Each job imports what it needs, because the build must start before the package can be imported.
"""

import runpy
import subprocess
import sys
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from tools.gpu import journal
from tools.gpu.cases import print_the_stack_when_stopped, run_cases


def _probe(device: str) -> None:
    import torch

    import pyguard_kernels as pg

    torch.get_device_module(device).synchronize()
    pg.flush()


def _require_device(device: str) -> None:
    import torch

    if not torch.get_device_module(device).is_available():
        sys.exit("Torch sees no GPU. DEVICE=cpu rehearses the run without one.")


def _require_kernels(device: str) -> None:
    """Checks on a CPU copy would pass most tests, and show nothing."""
    import torch

    from pyguard_kernels.selftest import why_unserved

    if reason := why_unserved(torch.device(device)):
        sys.exit(f"The kernels cannot run on {device}: {reason}.")


def _emulated() -> Any:
    """The extension whose CUDA kernels run on the CPU. It is built if it is not there yet."""
    from tests import emulator

    native, controls = emulator.modules()
    controls.reset(0)
    return native


def build(device: str) -> None:
    def extension() -> None:
        subprocess.run([sys.executable, "setup.py", "-q", "build_ext", "--inplace"], check=True)
        _require_kernels(device)
        if device == "cpu":
            _emulated()

    run_cases([("the extension", extension)], lambda: None)


def script(device: str, module: str, *arguments: str) -> None:
    def run() -> tuple[str, str] | None:
        sys.argv = [module, *arguments]
        try:
            runpy.run_module(module, run_name="__main__")
        except SystemExit as leaving:
            if leaving.code:
                return journal.FAILED, ""  # its output says why
        return None

    run_cases([(" ".join([module, *arguments]), run)], partial(_probe, device))


def selftest(device: str) -> None:
    from pyguard_kernels.runtime import backend

    if device == "cpu":
        backend.native = _emulated()
    timings = "--no-timings" if device == "cpu" else "--timings"
    script(device, "pyguard_kernels", "selftest", "--device", device, timings)


def masks(device: str, folder: str) -> None:
    from pyguard_kernels import _native
    from tools.gpu.masks import cases

    run_cases(
        cases(Path(folder), device, _emulated() if device == "cpu" else _native),
        partial(_probe, device),
    )


def tests(device: str, *arguments: str) -> None:
    import pytest

    from tools.gpu.pytest_cases import GpuTests

    if device == "cpu":
        _emulated()  # so that no test's time limit has to cover its build
    # The runner reports each test as it ends, so pytest's own account goes unprinted.
    quiet = ["-qq", "--no-summary", "--tb=short", "-o", "console_output_style=classic"]
    plugin = GpuTests(device == "cpu", partial(_probe, device))
    status = pytest.main([*quiet, "-p", "no:cacheprovider", *arguments], [plugin])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        sys.exit(status)


def suite(device: str, name: str, only: str = "") -> None:
    from benchmarks import output
    from benchmarks.suites import Measurement, measurements

    machine = output.machine(device)

    def record(measurement: Measurement) -> None:
        for result in measurement.take():
            figures = {"machine": machine, **asdict(result)}
            journal.tell("measured", row=output.row(result), result=figures)

    print(f"{machine}\n\n{output.HEADER}")
    chosen = [m for m in measurements(name, device) if only in m.name]
    run_cases([(m.name, partial(record, m)) for m in chosen], partial(_probe, device))


JOBS: dict[str, Callable[..., None]] = {
    job.__name__: job for job in (build, script, selftest, masks, tests, suite)
}


def main() -> None:
    device, job, *arguments = sys.argv[1:]
    print_the_stack_when_stopped()
    _require_device(device)
    if job not in ("build", "selftest"):
        _require_kernels(device)
    JOBS[job](device, *arguments)


if __name__ == "__main__":
    main()
