"""Writes a ninja file for the sources in csrc/ and runs it."""

import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Sequence
from pathlib import Path

from buildkit.toolkit import Toolkit

CSRC = Path(__file__).resolve().parent.parent / "csrc"

_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_X86_ISAS = {
    "avx2": _AVX2,
    "avx512": [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"],
}
_FLAGS = ["-std=c++17", "-O3", "-DNDEBUG"]
_GCC_KERNEL_FLAGS = [
    *("-fschedule-insns", "-fsched-pressure"),  # or exp's long chains are left end to end
    "--param=vect-epilogues-nomask=0",  # or each loop is compiled again at half the width
]
_HOST_FLAGS = ["-fPIC", "-fvisibility=hidden"]
_WARNINGS = ["-Wall", "-Wextra", "-Wno-psabi", "-Wno-unknown-pragmas"]


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def is_clang() -> bool:
    return b"clang" in subprocess.check_output([*compiler(), "--version"])


def linker_flags() -> list[str]:
    """Links to libgomp.so.1, which torch has loaded by then, so the kernels run on its threads."""
    # Given -fopenmp, clang would link to its own runtime, which starts a second pool.
    openmp = "-l:libgomp.so.1" if is_clang() else "-fopenmp"
    given = shlex.split(os.environ.get("LDFLAGS", ""))
    return given if sys.platform == "darwin" else [*given, openmp]


def _escape(text: str | Path) -> str:
    return str(text).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


class Build:
    """Objects and the steps that make them, linked in the order in which they were added."""

    def __init__(self, folder: Path, flags: Sequence[str] = (), csrc: Path = CSRC) -> None:
        self.folder = folder.resolve()
        self._csrc = csrc
        self.folder.mkdir(parents=True, exist_ok=True)
        self._compiler = compiler()
        self._flags = list(flags)
        self._objects: list[str] = []
        self._steps = [
            "rule compile\n  command = $line -MD -MF $out.d -c $in -o $out",
            "  depfile = $out.d\n  deps = gcc\n  description = $out",
            "rule link\n  command = $line $in $libraries -o $out\n  description = $out",
        ]

    def _add(self, source: Path, variant: str, line: Sequence[str | Path]) -> None:
        target = f"{source.parent.name}_{source.name}{variant}.o"
        self._objects.append(target)
        self._steps.append(f"build {target}: compile {_escape(source)}")
        self._steps.append(f"  line = {_escape(shlex.join(map(str, line)))}")

    def add_cpp(
        self, sources: Iterable[Path], flags: Sequence[str] = (), variant: str = ""
    ) -> None:
        line = [*self._compiler, *_FLAGS, *_HOST_FLAGS, *_WARNINGS, *self._flags, *flags]
        for source in sorted(sources):
            self._add(source, variant, [*line, f"-I{self._csrc}", "-x", "c++"])

    def add_bindings(self, sources: Iterable[Path], flags: Sequence[str]) -> None:
        """As one file, since most of the time that each would take goes to pybind11's headers."""
        joined = self.folder / "bindings.cpp"
        text = "".join(f'#include "{path.relative_to(self._csrc)}"\n' for path in sorted(sources))
        if not joined.exists() or joined.read_text() != text:
            joined.write_text(text)
        self.add_cpp([joined], flags)

    def add_cpu(self, baseline_only: bool = False) -> None:
        wider = {} if baseline_only or platform.machine() != "x86_64" else _X86_ISAS
        self.add_cpp((self._csrc / "cpu").glob("*.cpp"), ["-DPG_X86_ISAS"] if wider else [])
        for isa, flags in {"baseline": [], **wider}.items():
            flags = [
                *flags,
                f"-DPG_ISA={isa}",
                "-ffp-contract=fast",
                *([] if is_clang() else _GCC_KERNEL_FLAGS),
            ]
            self.add_cpp((self._csrc / "cpu" / "simd").glob("*.cpp"), flags, f".{isa}")

    def add_cuda(self, toolkit: Toolkit) -> None:
        line: list[str | Path] = [
            toolkit.nvcc,
            *_FLAGS,
            f"-I{self._csrc}",
            "-Xfatbin=-compress-all",
        ]
        line += [f"-Xcompiler={flag}" for flag in _HOST_FLAGS]
        line += toolkit.architecture_flags()
        for source in sorted(
            [*(self._csrc / "cuda").glob("*.cu"), *(self._csrc / "cuda").glob("*.cpp")]
        ):
            self._add(source, "", line)

    def binding_flags(
        self, module: str, cuda_version: str = "", architectures: str = ""
    ) -> list[str]:
        import pybind11

        # Copied out, because the folder that holds it in torch has a core/ and a cuda/ of its own.
        shutil.copy2(_dlpack_header(), self.folder / "dlpack.h")
        folders = [self.folder, pybind11.get_include(), sysconfig.get_path("include")]
        flags = [f"-DPG_MODULE={module}", *(f"-isystem{folder}" for folder in folders)]
        if cuda_version:
            flags += [
                f'-DPG_CUDA_VERSION="{cuda_version}"',
                f'-DPG_CUDA_ARCHITECTURES="{architectures}"',
            ]
        return flags

    def link(self, name: str, libraries: Sequence[str]) -> Path:
        self._steps += [
            f"build {name}: link {' '.join(self._objects)}",
            f"  line = {_escape(shlex.join([*self._compiler, *self._flags]))}",
            f"  libraries = {_escape(shlex.join(libraries))}",
        ]
        (self.folder / "build.ninja").write_text("\n".join(self._steps) + "\n")
        path = os.pathsep.join([os.environ.get("PATH", ""), sysconfig.get_path("scripts")])
        jobs = [f"-j{os.environ['MAX_JOBS']}"] if "MAX_JOBS" in os.environ else []
        subprocess.run(
            [shutil.which("ninja", path=path) or "ninja", "-C", self.folder, *jobs], check=True
        )
        return self.folder / name

    def link_module(self, module: str, libraries: Sequence[str] = ()) -> Path:
        if sys.platform == "darwin":
            flags = ["-undefined", "dynamic_lookup"]
        else:  # keeps the static CUDA runtime from binding to torch's
            flags = ["-Wl,--exclude-libs,ALL", "-ldl", "-lrt", "-pthread"]
        flags += linker_flags()
        return self.link(
            module + sysconfig.get_config_var("EXT_SUFFIX"), ["-shared", *libraries, *flags]
        )


def _dlpack_header() -> Path:
    for package, header in [("tvm_ffi", "dlpack/dlpack.h"), ("torch", "ATen/dlpack.h")]:
        spec = importlib.util.find_spec(package)
        for root in spec.submodule_search_locations or [] if spec else []:
            path = Path(root) / "include" / header
            if path.exists() and b"DLPackExchangeAPI" in path.read_bytes():
                return path
    raise RuntimeError("dlpack.h is missing: install apache-tvm-ffi, or torch 2.10 or later")


def build_extension(folder: Path, toolkit: Toolkit | None, flags: Sequence[str] = ()) -> Path:
    build = Build(folder, flags)
    cuda = (toolkit.version, " ".join(toolkit.architectures())) if toolkit else ()
    build.add_bindings((CSRC / "python").glob("*.cpp"), build.binding_flags("_native", *cuda))
    build.add_cpu()
    if toolkit:
        build.add_cuda(toolkit)
    return build.link_module("_native", [str(toolkit.static_runtime())] if toolkit else [])
