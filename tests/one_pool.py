"""A script that fails unless the kernels run on torch's own OpenMP threads."""

import os
import re
from pathlib import Path

import numpy as np
import torch

import pyguard_kernels as pg


def threads():
    return set(os.listdir("/proc/self/task"))


torch.set_num_threads(4)
values = torch.from_numpy(np.ones(1 << 23, np.float32))  # torch's own fill would start the pool
before = threads()
pg.check_finite(values)
pool = threads() - before
assert len(pool) == 3, f"the check started {len(pool)} threads"
values.exp().sum()
assert threads() - before == pool, "torch started threads of its own"

runtimes = set(re.findall(r"/\S*/lib[gi]?omp\S*", Path("/proc/self/maps").read_text()))
assert len(runtimes) == 1, runtimes
print(*runtimes)
