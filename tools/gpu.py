"""`make gpu`: builds, tests, sanitises and benchmarks on a machine with a GPU and no network.

`make gpu STAGES="build test"` runs some stages alone. Each rewrites its own part of results/gpu.md.
"""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

RESULTS = Path("results/gpu.md")
STAGE_SECONDS = 470
PYTEST = "$PYTHON -m pytest -q --tb=short -p no:cacheprovider"
BENCH = "$PYTHON -m benchmarks"
REQUIRE_GPU = 'from tests.conftest import HAS_GPU; assert HAS_GPU, "no usable GPU"'


def sanitizer(tool: str) -> str:
    # Without torch's cache each tensor is an allocation of its own, so an overrun shows.
    return (
        "PYGUARD_EXAMPLES=10 PYTORCH_NO_CUDA_MEMORY_CACHING=1 "
        f"compute-sanitizer --tool {tool} --error-exitcode 1 --kernel-name kns=2pg4cuda "
        f"{PYTEST} -m 'gpu and not slow' tests/checks/test_collections.py tests/ops"
    )


STAGES = {
    "build": "$PYTHON setup.py -q build_ext --inplace && $PYTHON -m pyguard_kernels info",
    "test": f"$PYTHON -c '{REQUIRE_GPU}' && {PYTEST} -m gpu",
    "test-rest": f"{PYTEST} -m 'not gpu' --ignore tests/scanning -k 'not test_mutations'",
    **{tool: sanitizer(tool) for tool in ("memcheck", "racecheck", "synccheck")},
    "checks": f"{BENCH} checks --device cuda --out results/gpu-checks && {BENCH}.deferred",
    "losses-float32": f"{BENCH} losses --device cuda --only ' float32' --out results/gpu-float32",
    "losses-bfloat16": f"{BENCH} losses --device cuda --only bfloat16 --out results/gpu-bfloat16",
    "step": f"{BENCH} step --device cuda --out results/gpu-step && "
    f"CUDA_LAUNCH_BLOCKING=1 {BENCH} step --device cuda --only 'with checks' --out results/sync",
    "guard": f"{BENCH}.guard --device cuda",
    "sweep": f"{BENCH} sweep --device cuda --out results/gpu-sweep",
}


def record(stage: str, section: str) -> None:
    RESULTS.parent.mkdir(exist_ok=True)
    pieces = re.split(
        r"^## (\S+)\n", RESULTS.read_text() if RESULTS.exists() else "", flags=re.MULTILINE
    )
    sections = {**dict(zip(pieces[1::2], pieces[2::2], strict=True)), stage: section}
    RESULTS.write_text(
        "".join(f"## {name}\n{sections[name]}" for name in STAGES if name in sections)
    )


def run(stage: str) -> bool:
    start = time.monotonic()
    done = subprocess.run(
        ["timeout", "--kill-after=5", str(STAGE_SECONDS), "sh", "-c", STAGES[stage]],
        env={**os.environ, "PYTHON": sys.executable, "PYTHONPATH": os.getcwd()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    verdict = {0: "passed", 124: "RAN OUT OF TIME"}.get(done.returncode, "FAILED")
    summary = f"{verdict} in {time.monotonic() - start:.0f} s"
    record(stage, f"\n{summary}\n\n```\n{done.stdout}\n```\n\n")
    print(f"{done.stdout[-4000:]}\n{stage}: {summary}", flush=True)
    return done.returncode == 0


def main() -> None:
    stages = sys.argv[1:] or list(STAGES)
    if unknown := set(stages) - set(STAGES):
        sys.exit(f"no such stage: {', '.join(unknown)}. There are: {' '.join(STAGES)}")
    failed = []
    for stage in stages:
        failed += [] if run(stage) else [stage]
        if "build" in failed:
            break
    sys.exit(f"failed: {' '.join(failed)}; see {RESULTS}" if failed else 0)


if __name__ == "__main__":
    main()
