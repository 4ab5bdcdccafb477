"""A few rough timings beside torch's, to show a build or a device that is far too slow."""

import statistics
import time
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from pyguard_kernels import ops
from pyguard_kernels.checks import check_finite, check_index

_CLASSES, _VOID = 19, 255
_ROUNDS = 7


def _milliseconds(call: Callable[[], object], device: torch.device) -> float:
    times = []
    for _ in range(1 + _ROUNDS):
        start = time.perf_counter()
        call()
        torch.get_device_module(device).synchronize(device)
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[1:])


def lines(device: torch.device) -> Iterator[str]:
    shape = (1 if device.type == "cpu" else 8, _CLASSES, 512, 512)
    logits = torch.randn(shape, device=device, requires_grad=True)
    labels = torch.randint(_CLASSES, logits[:, 0].shape, device=device)
    targets = torch.rand_like(logits)

    def both_ways(loss: Callable[..., Tensor], target: Tensor) -> Callable[[], object]:
        return lambda: torch.autograd.grad(loss(logits, target), logits)

    work: dict[str, tuple[Callable[[], object], Callable[[], object]]] = {
        "check_index of the labels": (
            lambda: check_index(labels, _CLASSES, ignore_index=_VOID),
            lambda: bool((((labels < 0) | (labels >= _CLASSES)) & (labels != _VOID)).any()),
        ),
        "check_finite": (lambda: check_finite(logits), lambda: bool(logits.isfinite().all())),
        "cross entropy and its gradient": (
            both_ways(ops.safe_cross_entropy, labels),
            both_ways(F.cross_entropy, labels),
        ),
        "BCE with logits and its gradient": (
            both_ways(ops.safe_binary_cross_entropy_with_logits, targets),
            both_ways(F.binary_cross_entropy_with_logits, targets),
        ),
    }
    yield f"{f'timings, float32 {shape}':<38}{'ours':>10}{'torch':>13}"
    for name, calls in work.items():
        ours, torchs = (_milliseconds(call, device) for call in calls)
        yield f"{name:<38}{ours:7.3f} ms{torchs:10.3f} ms"
