"""The stages, most valuable first, and how each is rehearsed without a card."""

import math
import os
import sys
from dataclasses import replace
from pathlib import Path

from tools.gpu.runner import Stage

# Tests spend most of their time on the host, so several processes can share one card.
_TEST_WORKERS = max(1, min(8, len(os.sched_getaffinity(0)) // 2))

_KERNEL_TESTS = ["tests/checks", "tests/ops", "tests/segmentation"]
_GUARD_TESTS = ["tests/guarding"]
_COMPILE_TESTS = ["tests/runtime/test_compile.py"]
# The scan's tests use no GPU, and need packages that a GPU machine may lack.
_ELSEWHERE = [*_KERNEL_TESTS, *_GUARD_TESTS, *_COMPILE_TESTS, "tests/scanning"]
_OTHER_TESTS = ["tests", *(f"--ignore={path}" for path in _ELSEWHERE)]

_EMULATED = "rehearsed in the emulator"
_SKIPS = "tests that only a card can run are skipped"
_TIMED = "rehearsed on the CPU's kernels, with the CPU's sizes and targets"


def stages_for(device: str, masks: Path | None) -> list[Stage]:
    is_rehearsal = device == "cpu"

    def stage(
        name: str, job: list[str], rehearsal: str, seconds: float = 120, **more: str
    ) -> Stage:
        command = [sys.executable, "-u", "-m", "tools.gpu.worker", device, *job]
        folders = [os.getcwd(), os.path.abspath("src"), os.environ.get("PYTHONPATH")]
        path = os.pathsep.join(filter(None, folders))
        return Stage(
            name,
            command,
            rehearsal if is_rehearsal else "",
            case_seconds=seconds * (4 if is_rehearsal else 1),
            environment={"PYTHONPATH": path, **more},
        )

    def tests(name: str, arguments: list[str], rehearsal: str, **more: str) -> Stage:
        alone = stage(name, ["tests", *arguments], rehearsal, 200, OMP_NUM_THREADS="2", **more)
        return replace(alone, workers=_TEST_WORKERS)

    def sanitizer(tool: str) -> Stage:
        if is_rehearsal:
            return Stage(tool, [], "compute-sanitizer needs a card, so this is not rehearsed")
        # Without torch's cache each tensor is an allocation of its own, so an overrun shows.
        plain = tests(
            tool,
            ["-m", "not slow", *_KERNEL_TESTS],
            "",
            PYGUARD_EXAMPLES="10",
            PYTORCH_NO_CUDA_MEMORY_CACHING="1",
        )
        prefix = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        prefix += ["--kernel-name", "kns=2pg4cuda", "--report-api-errors", "no"]
        return replace(
            plain,
            command=[*prefix, *plain.command],
            case_seconds=400,
            alarm=r"^=+ (Invalid|Barrier error|Error: (Race|Potential))",
        )

    def timed(suite: str) -> Stage:
        return stage(suite, ["suite", suite], _TIMED)

    with_cuda = {} if is_rehearsal else {"PYGUARD_CUDA": "1"}
    build = stage("build", ["build"], "the same build, and the emulator's", math.inf, **with_cuda)
    return [
        replace(build, is_needed=True),
        stage("smoke", ["selftest"], f"{_EMULATED}, without timings"),
        timed("headline"),
        *([stage("masks", ["masks", str(masks)], _EMULATED)] if masks else []),
        tests("kernels", _KERNEL_TESTS, _EMULATED),
        # From here on, a test that fails may take the context with it.
        tests("runtime", _OTHER_TESTS, f"{_EMULATED}; {_SKIPS}"),
        tests("guard", _GUARD_TESTS, f"rehearsed on CPU tensors; {_SKIPS}"),
        sanitizer("memcheck"),
        tests("compile", ["--all-on-cpu", *_COMPILE_TESTS], "rehearsed on CPU tensors"),
        timed("losses"),
        timed("segmentation"),
        timed("checks"),
        timed("failures"),
        sanitizer("racecheck"),
        sanitizer("synccheck"),
        timed("step"),
        stage(
            "step-blocking",
            ["suite", "step", "step with checks"],
            f"{_TIMED}, where CUDA_LAUNCH_BLOCKING does nothing",
            CUDA_LAUNCH_BLOCKING="1",
        ),
        stage(
            "host-cost", ["script", "benchmarks.deferred"], "rehearsed for the Python share only"
        ),
        stage("guard-cost", ["script", "benchmarks.guard", "--device", device], _TIMED, 300),
        timed("sweep"),
    ]
