"""Builds the real `.cu` files and their host code with g++, into a module that takes CPU tensors.

It shows logic, barriers, fences, alignment and the report protocol. It shows no speed, and is no
substitute for `make gpu`.
"""

import fcntl
import functools
import importlib.util
import os
from pathlib import Path

from buildkit.native import CSRC, Build

HERE = Path(__file__).parent
BUILD = CSRC.parent / "build"


def build(folder, flags=(), csrc=CSRC):
    build = Build(folder, flags, csrc=csrc)
    # The fibers' jumps are at odds with fortified longjmp and with shadow stacks.
    emulated = [
        f"-I{HERE / 'include'}",
        "-U_FORTIFY_SOURCE",
        "-fcf-protection=none",
        "-fno-strict-aliasing",
    ]
    binding = [*emulated, *build.binding_flags("_emulated", "emulated", "none")]
    replaced = {"exchange.cpp", "driver.cpp"}
    build.add_bindings(
        {f for f in (csrc / "python").glob("*.cpp") if f.name not in replaced}, [*binding, "-O1"]
    )
    build.add_cpp(HERE.glob("*.cpp"), [*binding, "-O2"])
    cuda = [*(csrc / "cuda").glob("*.cu"), *(csrc / "cuda").glob("*.cpp")]
    device = [*emulated, "-O1", "-DPG_EMULATED_DEVICE", "-fsanitize=alignment"]
    build.add_cpp({f for f in cuda if f.name not in replaced}, device)
    build.add_cpu(baseline_only=True)
    return build.link_module("_emulated")


def load(library):
    """The emulated extension, and the module that controls its devices."""

    def module(name):
        spec = importlib.util.spec_from_file_location(name, library)
        loaded = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(loaded)
        return loaded

    return module("_emulated"), module("_controls")


@functools.cache
def library():
    """PYGUARD_EMULATOR names a library that is already built, such as a sanitised one."""
    if built := os.environ.get("PYGUARD_EMULATOR"):
        return built
    BUILD.mkdir(exist_ok=True)
    with open(BUILD / "emulator.lock", "w") as lock:  # several processes may want it at once
        fcntl.flock(lock, fcntl.LOCK_EX)
        return build(BUILD / "emulator")


@functools.cache
def modules():
    return load(library())
