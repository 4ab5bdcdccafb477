"""The emulator's memory is weak enough that every fence in the kernels is missed when deleted."""

import re

import pytest
import torch

import pyguard_kernels as pg
from buildkit.native import CSRC
from tests.helpers import report_of, run_script

FENCES = [
    f"{path.name}:{number}"
    for path in sorted((CSRC / "cuda").iterdir())
    for number, line in enumerate(path.read_text().splitlines(), 1)
    if re.match(r"\s*__threadfence", line)
]


def fail_in_many_blocks():
    tensors = [torch.zeros(9000) for _ in range(3)]
    for turn in range(40):
        tensors[turn % 3][turn::500] = torch.inf
        report = report_of(pg.check_finite, tensors)
        assert (report.name, report.count) == (f"tensor[{turn % 3}]", 18)
        assert report.positions == [(turn + 500 * i,) for i in range(8)]
        tensors[turn % 3].zero_()
        pg.check_finite(tensors)


@pytest.mark.parametrize("seed", range(3))
def test_the_unbroken_kernels_pass(emulator, seed):
    emulator.reset(seed)
    fail_in_many_blocks()


@pytest.mark.slow
@pytest.mark.parametrize("fence", FENCES)
def test_a_deleted_fence_is_caught(tmp_path, fence):
    source = f"""
        from pyguard_kernels.runtime import backend
        from tests import emulator
        from tests.native.test_fences import fail_in_many_blocks

        backend.native, controls = emulator.modules()
        controls.delete_fence({fence!r})
        print("deleted", flush=True)
        fail_in_many_blocks()
    """
    done = run_script(tmp_path, source)
    assert "deleted" in done.stdout and done.returncode != 0
