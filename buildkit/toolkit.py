"""Finds nvcc and decides which GPUs to compile for."""

import importlib.util
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

NVIDIA_WHEELS = "cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.*"
_DRIVER_FOR_WHEELS = 580
_OLDEST_ARCHITECTURE = 70  # __grid_constant__ needs Volta
PTX_ONLY = " (PTX only)"
_NAMED_ARCHITECTURES = {
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 12.0+PTX",
}


def _output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def _ask_driver(field: str) -> list[str]:
    """One answer for each GPU in this machine."""
    try:
        answers = _output("nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader")
    except (OSError, subprocess.CalledProcessError):
        return []
    return re.findall(r"^\d+\.\d+", answers, re.MULTILINE)


@dataclass(frozen=True)
class Toolkit:
    nvcc: Path

    @property
    def version(self) -> str:
        return str(re.findall(r"release (\d+\.\d+)", _output(self.nvcc, "--version"))[0])

    def static_runtime(self) -> Path:
        # nvcc may be a wrapper script, so it is asked where it really lives.
        plan = subprocess.run(
            [self.nvcc, "--dryrun", "-c", "-x", "cu", os.devnull], capture_output=True, text=True
        ).stderr
        folders = [Path(folder) for folder in re.findall(r'-L([^"\s]+)', plan)]
        folders += [Path(top.strip()) / "lib" for top in re.findall(r"#\$ TOP=(.+)", plan)]
        for folder in folders:
            if (library := folder / "libcudart_static.a").exists():
                return library.resolve()
        raise RuntimeError(f"{self.nvcc} has no libcudart_static.a; PYGUARD_CUDA=0 skips CUDA")

    def architectures(self) -> list[str]:
        """Such as ["8.0", "9.0+PTX"]: TORCH_CUDA_ARCH_LIST, else this machine's.

        With no GPU in sight it is the oldest one's PTX, which a driver compiles for any card.
        """
        known = {int(n) for n in re.findall(r"sm_(\d+)", _output(self.nvcc, "--list-gpu-code"))}
        usable = {f"{n // 10}.{n % 10}" for n in known if n >= _OLDEST_ARCHITECTURE}
        if requested := os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip():
            for name, numbers in _NAMED_ARCHITECTURES.items():
                requested = requested.replace(name, numbers)
            listed = re.findall(r"(\d+\.\d+)[af]?(\+PTX)?", requested)
            chosen = [number + ptx for number, ptx in listed if number in usable]
            if not chosen:
                raise RuntimeError(
                    f"TORCH_CUDA_ARCH_LIST={requested!r} names none of {sorted(usable, key=float)}"
                )
            return list(dict.fromkeys(chosen))
        present = sorted(usable.intersection(_ask_driver("compute_cap")), key=float)
        if not present:
            return [min(usable, key=float) + PTX_ONLY]
        return [*present[:-1], present[-1] + "+PTX"]

    def architecture_flags(self) -> list[str]:
        flags = []
        for architecture in self.architectures():
            number = re.sub(r"\D", "", architecture)
            if not architecture.endswith(PTX_ONLY):
                flags.append(f"-gencode=arch=compute_{number},code=sm_{number}")
            if "PTX" in architecture:
                flags.append(f"-gencode=arch=compute_{number},code=compute_{number}")
        return flags


def _installed_nvcc() -> Path | None:
    if home := os.environ.get("CUDA_HOME"):
        found = shutil.which("nvcc", path=Path(home) / "bin")
    else:
        found = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    usable = found and float(Toolkit(Path(found)).version) >= 12
    return Path(found) if found and usable else None


def _wheel_nvcc() -> Path | None:
    package = importlib.util.find_spec("nvidia")
    roots = package.submodule_search_locations or [] if package else []
    return next((nvcc for root in roots for nvcc in Path(root).glob("cu13/bin/nvcc")), None)


def needs_wheels() -> bool:
    setting = os.environ.get("PYGUARD_CUDA")
    if setting == "0" or _installed_nvcc():
        return False
    drivers = _ask_driver("driver_version")
    return setting == "1" or any(float(driver) >= _DRIVER_FOR_WHEELS for driver in drivers)


def find_toolkit() -> Toolkit | None:
    setting = os.environ.get("PYGUARD_CUDA", "")
    if setting not in ("", "0", "1"):
        raise RuntimeError(f"PYGUARD_CUDA must be 0 or 1, not {setting!r}")
    if setting == "0":
        return None
    if nvcc := _installed_nvcc() or _wheel_nvcc():
        return Toolkit(nvcc)
    if setting == "1":
        raise RuntimeError(f"PYGUARD_CUDA=1, but there is no nvcc: pip install '{NVIDIA_WHEELS}'")
    return None


def describe_build(toolkit: Toolkit | None) -> str:
    if toolkit:
        architectures = " ".join(toolkit.architectures())
        lines = [
            "the CPU and CUDA kernels, which takes some minutes.",
            f"nvcc {toolkit.version} compiles for compute capability {architectures}.",
        ]
        if architectures.endswith(PTX_ONLY):
            lines += [
                "It knows no GPU here, so the driver will compile the PTX for a card at first use.",
                "To compile for yours now, set TORCH_CUDA_ARCH_LIST, such as to 8.0 for an A100.",
            ]
        lines.append("PYGUARD_CUDA=0 leaves CUDA out.")
    elif os.environ.get("PYGUARD_CUDA") == "0":
        lines = ["the CPU kernels alone, since PYGUARD_CUDA=0."]
    else:
        lines = [
            "the CPU kernels alone, since it found no nvcc 12 or later.",
            "PYGUARD_CUDA=1 downloads NVIDIA's compiler and adds the CUDA kernels.",
        ]
    return "pyguard_kernels is building " + "\n  ".join(lines)
