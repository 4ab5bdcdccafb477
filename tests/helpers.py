"""Plain references and tensor builders that several test files share."""

import math
import os
import re
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
import torch
from hypothesis import strategies as st

import pyguard_kernels as pg
from pyguard_kernels.runtime.kinds import FLOATS, INTEGERS
from pyguard_kernels.runtime.ledger import ledger

ROOT = Path(__file__).parent.parent
DTYPES = INTEGERS + FLOATS
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def report_of(function, *args, **kwargs):
    # `pytest.raises` would keep the frames alive, and on torch 2.10 a checkpoint's hooks with them.
    try:
        function(*args, **kwargs)
    except pg.GuardError as error:
        return error.report
    pytest.fail("no GuardError was raised")


def import_monai():
    try:
        return pytest.importorskip("monai")
    except AttributeError as error:
        if error.obj is not torch.jit:
            raise
        pytest.skip(f"MONAI cannot be imported: this torch has no jit.{error.name}")


def flush_until_graphs_are_released():
    """CUDA tells of a deleted graph on a thread of its own, which no wait is ordered with."""
    deadline = time.monotonic() + 10
    pg.flush()
    while not ledger.is_idle() and time.monotonic() < deadline:
        time.sleep(0.001)
        pg.flush()


def bits_of(t):
    return t.view(_SIGNED[t.dtype.itemsize])


def same_numbers(a, b):
    return len(a) == len(b) and all(
        x == y or (x != x and y != y) for x, y in zip(a, b, strict=True)
    )


def expect(check, t, is_valid):
    """Runs `check(t)` and holds it to `is_valid`, which takes one Python number at a time."""
    before = bits_of(t).clone()
    values = t.cpu().reshape(-1).tolist()
    bad = [i for i, value in enumerate(values) if not is_valid(value)]
    if bad:
        report = report_of(check, t)
        assert report.count == len(bad)
        assert report.positions == [unravel(i, t.shape) for i in bad[:8]]
        assert same_numbers(report.values, [values[i] for i in bad[:8]])
    else:
        check(t)
    assert torch.equal(bits_of(t), before)


def unravel(index, shape):
    return tuple(index // math.prod(shape[dim + 1 :]) % size for dim, size in enumerate(shape))


def embedded(values, order=None, step=1, offset=0, poison=0):
    """`values` inside a larger buffer of `poison`, so that a stray read is seen."""
    order = list(range(values.dim())) if order is None else list(order)
    strides, size = [0] * values.dim(), step
    for dim in reversed(order):
        strides[dim] = size
        size *= values.shape[dim] + (step > 1)
    buffer = torch.tensor(poison, dtype=values.dtype).repeat(64 + offset + size + 64)
    view = buffer.as_strided(values.shape, strides, 64 + offset)
    bits_of(view).copy_(bits_of(values))
    return view


@st.composite
def strided(draw, values, poison):
    """Any order of dimensions, with gaps, misalignment and a broadcast dimension."""
    order = draw(st.permutations(range(values.dim())))
    t = embedded(
        values, order, draw(st.sampled_from([1, 1, 1, 2, 3])), draw(st.integers(0, 17)), poison
    )
    if draw(st.integers(0, 5)) == 0:
        dim = draw(st.integers(0, t.dim()))
        t = t.unsqueeze(dim).expand(*t.shape[:dim], 3, *t.shape[dim:])
    return t


# Seconds to wait before a rank exits. A gloo thread that drops its last work while Python
# finalizes aborts the process.
GLOO_LINGERS = 1
# Two ranks may write their greetings into one another.
_GREETING = re.compile(r".*(\[Gloo\]|peer ranks).*|\d*")


def printed(done):
    """A process's lines, without the greeting that gloo prints for each rank in torch 2.10."""
    return [line for line in done.stdout.splitlines() if not _GREETING.fullmatch(line)]


def run_script(folder, source, *launcher, env=(), timeout=180):
    script = folder / "script.py"
    script.write_text(textwrap.dedent(source))
    command = [sys.executable, *launcher, script]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **dict(env)}
    return subprocess.run(
        command, capture_output=True, text=True, timeout=timeout, env=environment, cwd=folder
    )
