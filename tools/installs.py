"""`make installs`: installs the committed tree as users do, outside the checkout, and runs it.

`make installs STAGES="cpu-only neon"` runs some stages alone. The other torch versions download
gigabytes. `cuda-12` needs micromamba; `neon` also needs qemu-user and g++-aarch64-linux-gnu.
"""

import functools
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TEST_TOOLS = ["pytest", "hypothesis", "pybind11", "ninja"]
work: Path


def run(*command: str | Path, cwd: Path | None = None, **variables: str) -> str:
    done = subprocess.run(
        command,
        cwd=cwd or work,
        env={**os.environ, **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if done.returncode:
        sys.exit(f"{done.stdout[-6000:]}\nfailed: {' '.join(map(str, command))}")
    return done.stdout


def new_venv(*requirements: str) -> Path:
    venv = Path(tempfile.mkdtemp(dir=work))
    run(sys.executable, "-m", "venv", venv)
    run(venv / "bin/pip", "install", *requirements)
    return venv / "bin"


def new_conda_environment(prefix: Path, *arguments: str) -> None:
    run("micromamba", "create", "-y", "-p", prefix, "-c", "conda-forge", *arguments)


def new_clone() -> Path:
    folder = Path(tempfile.mkdtemp(dir=work))
    run("git", "clone", ROOT, folder)
    return folder


def install_and_demo(
    source: str | Path, cuda: str, then: Callable[[Path], None] | None = None, **variables: str
) -> None:
    """`then` gets the folder of the installed package."""
    scripts = new_venv("torch==2.13.0")
    run(scripts / "pip", "install", source, **variables)
    assert f"CUDA kernels     {cuda}" in run(scripts / "pyguard", "info")
    assert "ignore_index=255" in run(scripts / "python", ROOT / "examples/demo.py")
    if then:
        then(next(scripts.parent.glob("lib/*/site-packages/pyguard_kernels")))
    shutil.rmtree(scripts.parent)


def run_suite_without_cuda(package: Path) -> None:
    """With this environment's test tools and libraries, and `package` in place of the source."""
    clone = new_clone()
    shutil.rmtree(clone / "src" / package.name)
    shutil.copytree(package, clone / "src" / package.name)
    pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "tests.without_cuda"]
    pytest += ["--numprocesses=2", "--dist=loadfile"]
    variables = {"PYGUARD_EXAMPLES": "20", "OMP_WAIT_POLICY": "passive"}
    print(run(*pytest, cwd=clone, PYTHONPATH=str(clone / "src"), **variables).splitlines()[-1])


@functools.cache
def built(kind: str) -> Path:
    """The sdist, or the wheel with the default set of architectures."""
    run(
        sys.executable,
        "-m",
        "build",
        f"--{kind}",
        "-o",
        work / kind,
        new_clone(),
        TORCH_CUDA_ARCH_LIST="",
    )
    return next((work / kind).iterdir())


def without_a_toolkit() -> dict[str, str]:
    return {"CUDA_HOME": str(work / "no-toolkit")}


def on_torch(requirement: str) -> None:
    scripts = new_venv(requirement, f"{built('wheel')}[formats]", "playwright", *TEST_TOOLS)
    clone = new_clone()
    print(run(scripts / "python", "-c", "import torch; print(torch.__version__)"), end="")
    print(
        run(
            scripts / "pytest", "-q", "--tb=short", "--ignore=tests/native", cwd=clone
        ).splitlines()[-1]
    )
    shutil.rmtree(scripts.parent)


def offline() -> None:
    """The build of `make gpu`: no network, no build isolation, and dlpack.h from torch."""
    scripts = new_venv(
        "torch==2.11.0", "numpy", "pillow", "typer", "jinja2", "setuptools>=77", *TEST_TOOLS
    )
    output = run(
        "unshare",
        "--net",
        "--map-root-user",
        "make",
        "gpu",
        "STAGES=build",
        f"PYTHON={scripts / 'python'}",
        cwd=new_clone(),
    )
    assert "build: passed" in output and "nvcc 13" in output
    shutil.rmtree(scripts.parent)


def cuda_12() -> None:
    prefix = work / "cuda-12"
    new_conda_environment(prefix, "cuda-nvcc-impl=12", "cuda-cudart-static=12")
    install_and_demo(new_clone(), "nvcc 12", CUDA_HOME=str(prefix), TORCH_CUDA_ARCH_LIST="7.0 9.0")


def neon() -> None:
    prefix, clone = work / "aarch64", new_clone()
    new_conda_environment(prefix, "--platform=linux-aarch64", "python=3.11")
    platforms = [
        f"--platform=manylinux{tag}_aarch64" for tag in ("_2_28", "_2_27", "_2_17", "2014")
    ]
    packages = ["numpy", "pytest", "hypothesis", "pybind11", "setuptools"]
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--target",
        prefix / "packages",
        "--python-version=3.11",
        "--only-binary=:all:",
    ]
    # Without its dependencies, which pip would choose for this machine's processor.
    run(*pip, *platforms, "--no-deps", "torch==2.10.0")
    run(
        *pip,
        *platforms,
        *packages,
        "filelock",
        "typing-extensions",
        "sympy",
        "networkx",
        "jinja2",
        "fsspec",
    )
    python = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", prefix / "bin/python3.11"]
    variables = {
        "PYTHONPATH": f"{prefix / 'packages'}:{clone / 'src'}",
        "CXX": "aarch64-linux-gnu-g++",
        "PYGUARD_CUDA": "0",
        "PYGUARD_EXAMPLES": "20",
    }
    run(*python, "setup.py", "build_ext", "--inplace", cwd=clone, **variables)
    tests = [
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-k",
        "neon",
        "-m",
        "not slow",
        "tests/checks",
        "tests/ops",
    ]
    print(run(*python, *tests, cwd=clone, **variables).splitlines()[-1])


def old_torch() -> None:
    scripts = new_venv("torch==2.9.1")
    run(scripts / "pip", "install", "--no-deps", built("wheel"))
    done = subprocess.run(
        [scripts / "python", "-c", "import pyguard_kernels"],
        cwd=work,
        capture_output=True,
        text=True,
    )
    assert "ImportError: pyguard_kernels needs torch 2.10 or later" in done.stderr
    shutil.rmtree(scripts.parent)


STAGES: dict[str, Callable[[], None]] = {
    "cpu-only": lambda: install_and_demo(
        built("sdist"), "not built", run_suite_without_cuda, PYGUARD_CUDA="", **without_a_toolkit()
    ),
    "wheel": lambda: install_and_demo(built("wheel"), "nvcc"),
    "sdist": lambda: install_and_demo(built("sdist"), "nvcc"),
    "git": lambda: install_and_demo(
        f"git+{ROOT.as_uri()}", "nvcc 13.0", PYGUARD_CUDA="1", **without_a_toolkit()
    ),
    "torch-2.10": lambda: on_torch("torch==2.10.0"),
    "torch-2.13": lambda: on_torch("torch==2.13.0"),
    "torch-newest": lambda: on_torch("torch"),
    "old-torch": old_torch,
    "offline": offline,
    "cuda-12": cuda_12,
    "neon": neon,
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(STAGES):
        sys.exit(f"no such stage: {', '.join(unknown)}. There are: {' '.join(STAGES)}")
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        for stage in sys.argv[1:] or STAGES:
            STAGES[stage]()
            print(f"{stage}: passed", flush=True)
