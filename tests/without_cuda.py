"""`pytest -p tests.without_cuda` runs the part of the suite that bears on the build without CUDA.

It leaves out what never loads that build or is the same on both: the emulator, the machine code,
the GPU tools, and most slow tests, which spend their time in torch's compiler or in a browser.
"""

import inspect

import pytest

from pyguard_kernels import _native
from tests import emulator

_LEFT_OUT = ("tests/native/", "tests/tools/", "tests/gpu/")
_KEPT_THOUGH_SLOW = (
    "tests/test_building.py::test_the_kernels_run_on_torchs_threads",
    "tests/test_package.py",
    "tests/test_selftest.py",
    "tests/guarding/test_libraries.py",
    "tests/guarding/test_run.py",
    "tests/runtime/test_deferred.py",
    "tests/runtime/test_distributed.py",
)


def pytest_configure():
    if _native.cuda_version is not None:
        raise pytest.UsageError(f"{_native.__file__} was built with CUDA")
    emulator.library = lambda: pytest.skip("the emulator is a build of its own")


def _is_wanted(item):
    if item.nodeid.startswith(_LEFT_OUT):
        return False
    if item.get_closest_marker("slow") is None:
        return True
    # A script that a test starts would build the emulator for itself.
    starts_emulator = "emulator" in inspect.getsource(item.function)
    return item.nodeid.startswith(_KEPT_THOUGH_SLOW) and not starts_emulator


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _is_wanted(item)])
    items[:] = filter(_is_wanted, items)
