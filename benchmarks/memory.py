"""The most memory that a call holds, beyond what was there before it."""

import ctypes
import gc
import re
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.harness import Call, Case

BUDGET = "budget"


@dataclass
class Peak:
    suite: str
    case: str
    peer: str
    bytes: int
    peer_bytes: int
    ratio: float  # above 1 when we take less
    target: float | None


def _most_resident() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def peak_bytes(call: Call, device: str) -> int:
    """On the CPU it is resident memory, which counts what the kernels allocate for themselves."""
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        most = torch.cuda.max_memory_allocated
    else:
        ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse freed pages unseen
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        most = _most_resident
    before = most()
    call()
    return most() - before


def weigh(suite: str, case: Case, device: str) -> list[Peak]:
    peers = {
        name: peak_bytes(call, device) for name, call in case.peers.items() if name in case.weighed
    }
    if case.budget:
        peers[BUDGET] = case.budget
    if not peers:
        return []
    ours = max(peak_bytes(case.ours, device), 1)
    return [
        Peak(
            suite,
            f"{case.name}, peak memory",
            peer,
            ours,
            theirs,
            theirs / ours,
            1 if peer == BUDGET else None,
        )
        for peer, theirs in peers.items()
    ]
