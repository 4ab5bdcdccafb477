"""setuptools' build backend, which also checks the compiler, fetches NVIDIA's and says so."""

import contextlib
import shutil
import sys
from pathlib import Path
from typing import Any

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403

from buildkit.requirements import require_compiler
from buildkit.toolkit import NVIDIA_WHEELS, describe_build, find_toolkit, needs_wheels


def _tell_terminal() -> None:
    """pip shows a build's output only with -v, so minutes would pass with no word of why."""
    if sys.stdout.isatty():
        return
    text = describe_build(find_toolkit())
    with contextlib.suppress(OSError), open("/dev/tty", "w") as terminal:
        terminal.write(f"\n{text}\n")


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    require_compiler()  # pip calls this first, before it downloads gigabytes of torch
    return [NVIDIA_WHEELS] if needs_wheels() else []


get_requires_for_build_editable = get_requires_for_build_wheel


def build_wheel(*arguments: Any, **options: Any) -> Any:  # type: ignore[no-redef]
    _tell_terminal()
    for earlier in Path("build").glob("lib.*"):  # setuptools would pack modules since deleted
        shutil.rmtree(earlier)
    return build_meta.build_wheel(*arguments, **options)


def build_editable(*arguments: Any, **options: Any) -> Any:  # type: ignore[no-redef]
    _tell_terminal()
    return build_meta.build_editable(*arguments, **options)
