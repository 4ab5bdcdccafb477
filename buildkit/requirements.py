"""Tries the compilers on a few lines before the build, and says how to mend what is missing."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import NoReturn

from buildkit.native import compiler, linker_flags
from buildkit.toolkit import Toolkit

_OLDEST_GCC = 9  # __builtin_convertvector
_OLDEST_CLANG = 11  # `!` on a vector
_IS_RECENT = f"""
#if defined(__clang__) ? __clang_major__ < {_OLDEST_CLANG} : __GNUC__ < {_OLDEST_GCC}
#error too old
#endif
"""
_PROGRAM = "#include <optional>\nint main() { delete new std::optional<int>; }"


def _stop(problem: str, *remedies: str) -> NoReturn:
    # An exit, so that pip shows these lines and no traceback.
    sys.exit("\n  ".join([f"pyguard_kernels cannot be built: {problem}", *remedies]))


def _installing(debian: str, fedora: str, conda: str) -> list[str]:
    if sys.platform == "darwin":
        return ["xcode-select --install"]
    return [
        f"Debian, Ubuntu:  sudo apt install {debian}",
        f"Fedora, RHEL:    sudo dnf install {fedora}",
        f"conda:           conda install -c conda-forge {conda}",
    ]


def _complaint(command: list[str], source: str, *libraries: str) -> str:
    """What the compiler says if it refuses the source, and otherwise nothing."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trial.cpp")
        path.write_text(source)
        line = [*command, "-std=c++17", str(path), *libraries, "-o", f"{path}.out"]
        done = subprocess.run(line, capture_output=True, text=True, errors="replace")
    if not done.returncode:
        return ""
    said = "\n    ".join(done.stderr.strip().splitlines()[:6])
    return f"{Path(command[0]).name} said:\n    {said}" if said else f"{command[0]} failed"


def require_compiler() -> None:
    command = compiler()
    name = shlex.join(command)
    get_compiler = _installing("g++", "gcc-c++", "cxx-compiler")
    if not shutil.which(command[0]):
        problem = f"CXX is {name}, which is not there" if os.environ.get("CXX") else "there is none"
        _stop(f"it needs a C++ compiler, and {problem}. To get one:", *get_compiler)
    if _complaint([*command, "-E"], _IS_RECENT):
        version = subprocess.run([*command, "--version"], capture_output=True, text=True).stdout
        _stop(
            f"it needs GCC {_OLDEST_GCC} or clang {_OLDEST_CLANG}, or later, and {name} is "
            f"{next(iter(version.splitlines()), 'neither')}. To get one:",
            *_installing(
                "g++-10 && export CXX=g++-10",
                "gcc-toolset-12 && source /opt/rh/gcc-toolset-12/enable",
                "cxx-compiler",
            ),
        )
    if said := _complaint(command, _PROGRAM):
        _stop(f"{name} cannot build a C++17 program. To get one that can:", *get_compiler, said)
    if said := _complaint(command, "int main() {}", *linker_flags()):
        _stop(
            f"{name} cannot link to libgomp, the OpenMP runtime that torch uses. To get it:",
            *_installing("libgomp1", "libgomp", "libgomp"),
            said,
        )
    if not Path(headers := sysconfig.get_path("include"), "Python.h").exists():
        python = "python{}.{}".format(*platform.python_version_tuple())
        _stop(
            f"it needs Python's headers, and {headers} has no Python.h. To get them:",
            *_installing(f"{python}-dev", f"{python}-devel", "python"),
        )


def require_working(toolkit: Toolkit) -> None:
    """Each nvcc accepts only some versions of GCC, and finds it by itself."""
    if said := _complaint([str(toolkit.nvcc), "-x", "cu", "-E"], ""):
        _stop(
            f"nvcc {toolkit.version} ({toolkit.nvcc}) does not work with this machine's compiler.",
            "To give it another:         export NVCC_PREPEND_FLAGS='-ccbin g++-12'",
            "To build for the CPU only:  export PYGUARD_CUDA=0",
            said,
        )
