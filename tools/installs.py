"""`make installs`: installs the committed tree as users do, outside the checkout, and runs it.

`make installs STAGES="cpu-only neon"` runs some stages alone. The other torch and Python versions
download gigabytes. docs/development.md lists the stages and the programs that they need.
"""

import functools
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TORCH = "torch==2.13.0"
TEST_TOOLS = ["pytest", "hypothesis", "pybind11", "ninja"]
work: Path


def run(*command: str | Path, cwd: Path | None = None, status: int = 0, **variables: str) -> str:
    done = subprocess.run(
        command,
        cwd=cwd or work,
        env={**os.environ, "PYTHONPATH": "", **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if done.returncode != status:
        sys.exit(f"{done.stdout[-6000:]}\nstatus {done.returncode}: {' '.join(map(str, command))}")
    return done.stdout


def new_venv(*requirements: str | Path, python: str | Path = sys.executable) -> Path:
    venv = Path(tempfile.mkdtemp(dir=work))
    run(python, "-m", "venv", venv)
    if requirements:
        run(venv / "bin/pip", "install", "--no-compile", *requirements)
    return venv / "bin"


def new_conda_environment(prefix: Path, *arguments: str) -> None:
    run("micromamba", "create", "-y", "-p", prefix, "-c", "conda-forge", *arguments)


def new_clone() -> Path:
    folder = Path(tempfile.mkdtemp(dir=work))
    run("git", "clone", ROOT, folder)
    return folder


def use(scripts: Path, cuda: str, **variables: str) -> None:
    assert f"CUDA kernels     {cuda}" in run(scripts / "pyguard", "info", **variables)
    assert "ignore_index=255" in run(scripts / "python", ROOT / "examples/demo.py", **variables)
    run(scripts / "pyguard", "selftest", "--no-timings", **variables)
    runtime = run(scripts / "python", ROOT / "tests/one_pool.py", **variables)
    assert str(scripts.parent) in runtime, f"torch's own libgomp is not in use: {runtime}"


def install_and_use(source: str | Path, cuda: str, **variables: str) -> None:
    scripts = new_venv(TORCH)
    run(scripts / "pip", "install", source, **variables)
    use(scripts, cuda)
    shutil.rmtree(scripts.parent)


def cpu_only() -> None:
    """The README's commands as typed, with no nvcc, and then the tests on what they installed."""
    scripts, clone = new_venv(TORCH), new_clone()
    path = f"{scripts}{os.pathsep}{os.environ['PATH']}"

    def typed(line: str, cwd: Path = clone, status: int = 0, **variables: str) -> str:
        return run("sh", "-c", line, cwd=cwd, status=status, PATH=path, **variables)

    # What `git pull` leaves of a package that was once at the top of the clone.
    (clone / "pyguard_kernels/runtime/__pycache__").mkdir(parents=True)
    for folder in (clone, clone / "src"):
        shutil.copy(clone / "examples/failures/label_past_last_class.py", folder / "train.py")

    typed("pip install .", PYGUARD_CUDA="", **without_a_toolkit())
    for line in ("pyguard run train.py", "python -m pyguard_kernels run src/train.py"):
        assert "one past the last class" in typed(line, status=1)
    assert "kernels are not built" in typed("python -m pyguard_kernels", clone / "src", status=1)

    check_sdist()
    run_suite_without_cuda(next(scripts.parent.glob("lib/*/site-packages/pyguard_kernels")))
    shutil.rmtree(scripts.parent)


def check_sdist() -> None:
    needed = ["src", "csrc", "buildkit", "setup.py", "pyproject.toml", "README.md", "LICENSE"]
    tracked = run("git", "ls-tree", "-r", "--name-only", "HEAD", *needed, cwd=ROOT).splitlines()
    with tarfile.open(built("sdist")) as sdist:
        packed = {name.partition("/")[2] for name in sdist.getnames()}
    assert packed >= set(tracked), f"the sdist lacks {set(tracked) - packed}"


def editable() -> None:
    scripts, clone = new_venv(TORCH), new_clone()
    run(scripts / "pip", "install", "-e", ".", cwd=clone, PYGUARD_CUDA="0")
    found = run(scripts / "python", "-c", "import pyguard_kernels as pg; print(pg._native)")
    assert str(clone / "src") in found
    use(scripts, "not built")
    shutil.rmtree(scripts.parent)


def no_compiler() -> None:
    scripts = new_venv()
    said = run(scripts / "pip", "install", new_clone(), status=1, PATH=str(scripts), CXX="")
    assert "apt install g++" in said and "Traceback" not in said and "Collecting torch" not in said


def manylinux() -> None:
    """The wheel of `make wheel`, with no program on PATH, beside a CPU and a CUDA torch."""
    run("make", "wheel", cwd=ROOT)
    wheel = max((ROOT / "dist").glob("*manylinux_2_28*.whl"), key=os.path.getmtime)
    for torch in (TORCH, "torch==2.10.0"):
        scripts = new_venv(torch)
        run(scripts / "pip", "install", wheel, PATH=str(scripts))
        use(scripts, "nvcc 12.9, for 7.0 8.0 9.0 10.0 12.0+PTX", PATH=str(scripts))
        shutil.rmtree(scripts.parent)


def on_python(requirement: str) -> None:
    prefix = Path(tempfile.mkdtemp(dir=work)) / "python"
    new_conda_environment(prefix, requirement)
    print(run(prefix / "bin/python", "--version"), end="")
    scripts = new_venv(python=prefix / "bin/python")
    run(scripts / "pip", "install", new_clone(), PYGUARD_CUDA="0")
    use(scripts, "not built")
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
    """The sdist, or a wheel for this machine alone."""
    build = [sys.executable, "-m", "build", f"--{kind}", "-o", work / kind]
    run(*build, "--no-isolation", "--skip-dependency-check", new_clone(), TORCH_CUDA_ARCH_LIST="")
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
    install_and_use(new_clone(), "nvcc 12", CUDA_HOME=str(prefix), TORCH_CUDA_ARCH_LIST="7.0 9.0")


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
    said = run(scripts / "python", "-c", "import pyguard_kernels", status=1)
    assert "ImportError: pyguard_kernels needs torch 2.10 or later" in said
    shutil.rmtree(scripts.parent)


STAGES: dict[str, Callable[[], None]] = {
    "cpu-only": cpu_only,
    "no-compiler": no_compiler,
    "manylinux": manylinux,
    "editable": editable,
    "wheel": lambda: install_and_use(built("wheel"), "nvcc"),
    "sdist": lambda: install_and_use(built("sdist"), "nvcc"),
    "git": lambda: install_and_use(
        f"git+{ROOT.as_uri()}", "nvcc 13.0", PYGUARD_CUDA="1", **without_a_toolkit()
    ),
    "clang": lambda: install_and_use(new_clone(), "not built", CXX="clang++", PYGUARD_CUDA="0"),
    "python-3.10": lambda: on_python("python=3.10"),
    "python-newest": lambda: on_python("python"),
    "torch-2.10": lambda: on_torch("torch==2.10.0"),
    "torch-2.13": lambda: on_torch(TORCH),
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
