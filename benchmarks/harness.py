"""Times contenders in interleaved rounds, so that a noisy moment hits them all alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch

OURS = "pyguard"
Call = Callable[[], object]


@dataclass
class Case:
    """One piece of work. Whoever builds it has verified that the contenders agree."""

    name: str
    ours: Call
    peers: Mapping[str, Call]
    bytes_moved: int = 0  # what the work must read and write
    targets: Mapping[str, float] = field(default_factory=dict)  # least ratio, by peer


@dataclass
class Result:
    suite: str
    case: str
    peer: str
    seconds: float
    peer_seconds: float
    ratio: float  # above 1 when we are faster: the median of the rounds' own ratios
    gigabytes_per_second: float | None
    target: float | None


def _seconds_per_call(call: Call, repeats: int, device: str) -> float:
    wait = torch.cuda.synchronize if device == "cuda" else torch.cpu.synchronize
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    wait()
    return (time.perf_counter() - start) / repeats


def measure(suite: str, case: Case, device: str, rounds: int, round_seconds: float) -> list[Result]:
    calls = {OURS: case.ours, **case.peers}
    repeats = {}
    for name, call in calls.items():
        call()
        once = _seconds_per_call(call, 1, device)
        once = _seconds_per_call(call, 20, device) if once < 1e-4 else once
        repeats[name] = max(1, int(round_seconds / once))
    times: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(rounds):
        for name in list(calls)[:: 1 if turn % 2 else -1]:
            times[name].append(_seconds_per_call(calls[name], repeats[name], device))
    seconds = statistics.median(times[OURS])
    return [
        Result(
            suite,
            case.name,
            peer,
            seconds,
            statistics.median(times[peer]),
            statistics.median(p / o for p, o in zip(times[peer], times[OURS], strict=True)),
            case.bytes_moved / seconds / 1e9 or None,
            case.targets.get(peer),
        )
        for peer in case.peers
    ]


def fastest(calls: list[Call], device: str) -> Call:
    return min(calls, key=lambda call: min(_seconds_per_call(call, 2, device) for _ in range(3)))


def label(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
