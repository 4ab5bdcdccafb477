"""setuptools' build backend, asking also for NVIDIA's compiler when the machine needs it."""

from typing import Any

from setuptools.build_meta import *  # noqa: F403

from buildkit.toolkit import NVIDIA_WHEELS, needs_wheels


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return [NVIDIA_WHEELS] if needs_wheels() else []


get_requires_for_build_editable = get_requires_for_build_wheel
