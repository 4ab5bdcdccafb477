"""Times contenders in interleaved rounds, so that a noisy moment hits them all alike."""

import statistics
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

import torch

import pyguard_kernels as pg

OURS, DEFERRED, COPY = "pyguard", "pyguard, deferred", "copy"
Call = Callable[[], object]


@dataclass
class Case:
    """One piece of work. Whoever builds it has verified that the contenders agree."""

    name: str
    ours: Call
    peers: Mapping[str, Call]
    bytes_moved: int = 0  # what the work must read and write
    targets: Mapping[str, float] = field(default_factory=dict)  # least ratio, by peer
    # Peers that only queue their work. Against these we are timed deferred as well.
    queueing: Collection[str] = ()
    weighed: Collection[str] = ()  # peers whose peak memory is set beside ours
    budget: int = 0  # the most bytes that ours should take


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
    deferred: bool = False


def bytes_of(t: torch.Tensor) -> int:
    """What one pass over `t` must read: an expanded dimension is there only once."""
    return t[tuple(slice(None if stride else 1) for stride in t.stride())].nbytes


def beside_a_copy(case: Case, device: str) -> Case:
    """Adds a copy that reads and writes as many bytes in all: the most that a kernel can reach."""
    source = torch.randint(256, (case.bytes_moved // 2,), dtype=torch.uint8, device=device)
    destination = torch.empty_like(source)
    peers = {**case.peers, COPY: lambda: destination.copy_(source)}
    return replace(case, peers=peers, queueing=(*case.queueing, COPY))


def _seconds_per_call(call: Call, repeats: int, device: str, deferred: bool = False) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    with pg.deferred() if deferred else nullcontext():
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        wait()
        return (time.perf_counter() - start) / repeats


def measure(suite: str, case: Case, device: str, rounds: int, round_seconds: float) -> list[Result]:
    calls = {OURS: case.ours, **({DEFERRED: case.ours} if case.queueing else {}), **case.peers}

    def seconds_of(name: str, repeats: int) -> float:
        return _seconds_per_call(calls[name], repeats, device, deferred=name == DEFERRED)

    repeats = {}
    for name in calls:
        seconds_of(name, 1)
        once = seconds_of(name, 1)
        once = seconds_of(name, 20) if once < 1e-4 else once
        repeats[name] = max(1, int(round_seconds / once))
    times: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(rounds):
        for name in list(calls)[:: 1 if turn % 2 else -1]:
            if round_seconds:  # as in a loop, it then reuses its own memory and not a peer's
                seconds_of(name, 1)
            times[name].append(seconds_of(name, repeats[name]))

    def result(ours: str, peer: str) -> Result:
        seconds = statistics.median(times[ours])
        return Result(
            suite,
            case.name,
            peer,
            seconds,
            statistics.median(times[peer]),
            statistics.median(p / o for p, o in zip(times[peer], times[ours], strict=True)),
            case.bytes_moved / seconds / 1e9 or None,
            case.targets.get(peer),
            ours == DEFERRED,
        )

    # A copy measures the kernel's bandwidth, which the wait for a verdict would hide.
    return [
        *(result(OURS, peer) for peer in case.peers if peer != COPY),
        *(result(DEFERRED, peer) for peer in case.peers if peer in case.queueing),
    ]


def fastest(calls: list[Call], device: str) -> Call:
    return min(calls, key=lambda call: min(_seconds_per_call(call, 2, device) for _ in range(3)))


def report_of(check: Callable[[torch.Tensor], object], t: torch.Tensor) -> pg.Report | None:
    try:
        check(t)
    except pg.GuardError as error:
        return error.report
    return None


def label(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
