"""Breaks one line of the kernels at a time, to show that the suite notices.

`python -m tests.native.mutations` tries them all; test_mutations.py tries the first two.
test_fences.py deletes every fence, which needs no build.
"""

import os
import re
import subprocess
import sys

from buildkit.native import CSRC
from tests import emulator

SCAN, LOSS, MASKS = "tests/checks", "tests/ops", "tests/segmentation"
# name: (file, pattern, replacement, the tests that should fail)
MUTATIONS = {
    "misaligned labels": (
        "cuda/planes.cuh",
        r"is_flat_and_aligned\(problem.target\)",
        "problem.target.is_flat()",
        LOSS,
    ),
    "waits for a block that cannot start": (
        "cuda/roll_call.cuh",
        r"if \(read\(roll, kStarted\) < blocks\) return nothing_to_do;",
        "",
        SCAN,
    ),
    "removed barrier": (
        "cuda/roll_call.cuh",
        r"__syncthreads\(\);  // thread 0 has written the result",
        "",
        SCAN,
    ),
    "off-by-one tail": (
        "cuda/scan.cu",
        r"threadIdx.x < run.loose",
        "threadIdx.x + 1 < run.loose",
        SCAN,
    ),
    "report read too early": ("cuda/report.cuh", r"__threadfence_system\(\);", "", SCAN),
    "suspicion never reset": (
        "cuda/roll_call.cuh",
        r"store_relaxed\(&receipt_.scratch->suspicion, 0\);",
        "",
        SCAN,
    ),
    "carry between lanes": (
        "cuda/packed_test.cuh",
        r"carry = \(word & kLows\)",
        "carry = word",
        SCAN,
    ),
    "merge without a barrier": (
        "cuda/dossier.cuh",
        r"__syncthreads\(\);  // the block's part has been sent",
        "//",
        SCAN,
    ),
    "shares read too early": (
        "cuda/positions.cuh",
        r"__syncthreads\(\);  // this one's have",
        "//",
        LOSS,
    ),
    "tile overwritten": (
        "cuda/cross_entropy_forward.cu",
        r"__syncthreads\(\);  // the previous tile has been read",
        "//",
        LOSS,
    ),
    "last packet counted twice": (
        "cuda/cross_entropy_forward.cu",
        r"if \(packet < run.packets\)\s+print",
        "print",
        LOSS,
    ),
    "warp results overwritten": (
        "cuda/collectives.cuh",
        r"__syncthreads\(\);  // the previous call's",
        "//",
        LOSS,
    ),
    "label equal to the class count": (
        "core/cross_entropy.h",
        r"value < Bits\(classes\)",
        "value <= Bits(classes)",
        LOSS,
    ),
    "max starts at -inf": ("core/softmax.h", r"-double\{FLT_MAX\}", "-double{INFINITY}", LOSS),
    "ignored rows get a gradient": (
        "cuda/cross_entropy_backward.cu",
        r"label >= 0 \? value : 0",
        "value",
        LOSS,
    ),
    "partial chunk summed whole": (
        "cuda/pointwise.cu",
        r"sum \+= i < count \? losses.at\[i\] : 0",
        "sum += losses.at[i]",
        LOSS,
    ),
    "a band without its last cell": (
        "cuda/segmentation_backward.cu",
        r"y_cell <= lesser",
        "y_cell < lesser",
        MASKS,
    ),
    "counts read too early": (
        "cuda/segmentation_forward.cu",
        r"__syncthreads\(\);  // every thread has added",
        "//",
        MASKS,
    ),
    "clean replay erases a failure": (
        "cuda/report.cuh",
        r"if \(header.verdict == Verdict::kClean\) return;",
        "",
        "tests/runtime/test_graphs.py",
    ),
}


def is_caught(name):
    """Builds the emulator with the mutation, and runs the emulated tests against it."""
    file, pattern, replacement, tests = MUTATIONS[name]
    folder = emulator.BUILD / "mutant"
    for source in filter(lambda path: path.is_file(), CSRC.rglob("*")):
        text, copy = source.read_text(), folder / "csrc" / source.relative_to(CSRC)
        if source == CSRC / file:
            text, changes = re.subn(pattern, replacement, text)
            assert changes == 1, f"{name}: the line to break is gone"
        if (
            not copy.exists() or copy.read_text() != text
        ):  # so that ninja rebuilds only what changed
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(text)
    library = emulator.build(folder, csrc=folder / "csrc")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-qx",
        "-p",
        "no:cacheprovider",
        "-k",
        "emulated or graph",
        "-m",
        "not slow",
        tests,
    ]
    environment = {**os.environ, "PYGUARD_EMULATOR": str(library), "PYGUARD_NO_SHRINKING": "1"}
    done = subprocess.run(command, cwd=CSRC.parent, env=environment, capture_output=True, text=True)
    assert done.returncode <= 1, done.stdout  # 1 is a failed test, and below 0 a crash
    return done.returncode != 0


if __name__ == "__main__":
    missed = []
    for name in sys.argv[1:] or MUTATIONS:
        caught = is_caught(name)
        print(f"{name}: {'caught' if caught else 'MISSED'}", flush=True)
        missed += [name] * (not caught)
    sys.exit(bool(missed))
