"""Runs the kernels' tests under ASan and UBSan, on every CPU instruction set and emulated CUDA."""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

from buildkit.native import build_extension
from tests import emulator

FLAGS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O1", "-g1"]


def runtime_library(name: str) -> str:
    return subprocess.check_output(
        [os.environ.get("CXX", "c++"), f"-print-file-name={name}"], text=True
    ).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", default="100", help="for each property-based test")
    examples = parser.parse_args().examples

    # A copy of the package, with the sanitised extension in place of the ordinary one.
    folder = Path("build/sanitized").resolve()
    package = folder / "path" / "pyguard_kernels"
    shutil.rmtree(package, ignore_errors=True)
    shutil.copytree("src/pyguard_kernels", package, ignore=shutil.ignore_patterns("*.so"))
    shutil.copy(build_extension(folder / "native", None, FLAGS), package)
    environment = {
        **os.environ,
        "LD_PRELOAD": f"{runtime_library('libasan.so')} {runtime_library('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0",  # Python and torch leak at exit by design
        "PYGUARD_EMULATOR": str(emulator.build(folder / "emulator", FLAGS)),
        "PYGUARD_EXAMPLES": examples,
        "PYTHONPATH": str(package.parent),  # for pytest's workers too
        "OMP_WAIT_POLICY": "passive",
    }
    tests = [
        Path("tests", name).resolve()
        for name in ("checks", "ops", "segmentation", "runtime/test_graphs.py")
    ]
    script = (
        f"import sys, pytest, pyguard_kernels as pg; assert pg.__path__ == [{str(package)!r}]; "
        "sys.exit(pytest.main())"
    )
    options = ["-q", "--capture=sys", "-m", "not slow", "--numprocesses=auto", "--dist=worksteal"]
    command = [sys.executable, "-c", script, *options, *tests]
    sys.exit(subprocess.run(command, env=environment, cwd=package.parent).returncode)


if __name__ == "__main__":
    main()
