import contextlib
import gc
import os
import sys
from pathlib import Path

import pytest
import torch

import pyguard_kernels as pg


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_level_over_many_calls():
    x, labels = torch.rand(8, 5, requires_grad=True), torch.arange(8) % 5
    calls = [
        lambda: pg.check_index(labels, 5),
        lambda: pg.check_index(labels.numpy(), 2**70),
        lambda: pg.check_finite({"x": x}),
        lambda: pg.check_probability(x),
        lambda: pg.safe_cast(labels, torch.uint8),
        lambda: pg.safe_cross_entropy(x, labels).backward(),
        lambda: pg.safe_binary_cross_entropy(x, x.detach()).backward(),
        lambda: pg.check_index(labels, 4),
        lambda: pg.safe_cross_entropy(x, labels + 1),
        lambda: pg.check_finite(x.to("meta")),
    ]

    def resident_bytes_and_blocks_after(count):
        for i in range(count):
            with contextlib.suppress(pg.GuardError):
                calls[i % len(calls)]()
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE"), sys.getallocatedblocks()

    # Python 3.10 gives a function a cache at its 1,024th call.
    before = resident_bytes_and_blocks_after(1100 * len(calls))
    after = resident_bytes_and_blocks_after(int(os.environ.get("PYGUARD_SOAK_CALLS", "20000")))
    assert after[0] - before[0] < 1 << 20 and after[1] - before[1] < 500
