"""What a deferred check costs the host: python -m benchmarks.deferred

With a GPU it times the real call. Everywhere it times the Python share, by putting functions
that cost next to nothing where the launch and the poll would be.
"""

import time
import types

import torch

import pyguard_kernels as pg
from pyguard_kernels import _native
from pyguard_kernels.runtime import backend

CALLS = 500  # fewer than the report slots, so that no call waits for one


def microseconds_per_check(labels: torch.Tensor) -> float:
    times = []
    for _ in range(200):
        with pg.deferred():
            start = time.perf_counter()
            for _ in range(CALLS):
                pg.check_index(labels, 150, ignore_index=255)
            times.append((time.perf_counter() - start) / CALLS * 1e6)
    return sorted(times)[len(times) // 2]


def python_share() -> float:
    labels = torch.zeros(256, dtype=torch.int64)
    stand_ins = {
        "holds_labels": lambda t, n, ignore_index: False,  # as for any CUDA tensor
        "scan": {labels: 1}.get,  # a ticket
        "has_arrived": bool,  # so that every check is also read, within the timing
        "take": {}.get,  # clean
    }
    backend.native = types.SimpleNamespace(**{**vars(_native), **stand_ins})
    try:
        return microseconds_per_check(labels)
    finally:
        backend.native = _native


if __name__ == "__main__":
    print(f"Python share of a deferred check: {python_share():.2f} µs (target: under 2)")
    if torch.cuda.is_available():
        whole = microseconds_per_check(torch.zeros(256, dtype=torch.int64, device="cuda"))
        print(f"Host time of a deferred check: {whole:.2f} µs (target: at most 5)")
