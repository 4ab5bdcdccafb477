"""What describing a failure costs, beside the same call on clean data."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import pyguard_kernels as pg
from benchmarks.checks import resnet50_shapes
from benchmarks.harness import Case, report_of

ROUNDS, ROUND_SECONDS = 5, 0.02
SLOWDOWN = 20  # the most that is allowed
CLASSES = 150


class Work(NamedTuple):
    call: Callable[[Tensor], object]
    clean: Tensor
    bad: float
    values_per_failure: int = 1  # a position's logits fail together


def _count(device: str, dtype: torch.dtype) -> int:
    return (2**28 if device == "cuda" else 2**26) // dtype.itemsize


def index(dtype: torch.dtype, device: str) -> Work:
    labels = torch.randint(CLASSES, (_count(device, dtype),), dtype=dtype, device=device)
    return Work(lambda t: pg.check_index(t, CLASSES, ignore_index=255), labels, CLASSES)


def finite(dtype: torch.dtype, device: str) -> Work:
    values = torch.randn(_count(device, dtype), dtype=dtype, device=device)
    return Work(pg.check_finite, values, math.inf)


def gradients(device: str) -> Work:
    others = [torch.randn(shape, device=device) for shape in resnet50_shapes()]
    largest = others.pop(max(range(len(others)), key=lambda i: others[i].numel()))
    return Work(lambda t: pg.check_finite([*others, t]), largest, math.nan)


def cross_entropy(layout: str, spoiled: str, device: str) -> Work:
    gpu = device == "cuda"
    shape, dtype = {
        "planes": ((8, CLASSES, 512, 512) if gpu else (2, CLASSES, 256, 256), torch.float32),
        "two planes": ((32 if gpu else 8, 2, 1024, 1024), torch.float32),
        "rows": ((8192 if gpu else 320, 128256), torch.bfloat16),
    }[layout]
    logits = torch.randn(shape, dtype=dtype, device=device)
    labels = torch.randint(shape[1], logits[:, 0].shape, device=device)
    if spoiled == "labels":
        return Work(partial(pg.safe_cross_entropy, logits), labels, shape[1])
    return Work(lambda t: pg.safe_cross_entropy(t, labels), logits, math.nan, shape[1])


def binary(spoiled: str, device: str) -> Work:
    logits = torch.randn(_count(device, torch.float32), device=device)
    targets = torch.rand_like(logits).round()
    loss = pg.safe_binary_cross_entropy_with_logits
    if spoiled == "targets":
        return Work(partial(loss, logits), targets, 255)
    return Work(lambda t: loss(t, targets), logits, math.nan)


WORK: dict[str, Callable[[str], Work]] = {
    "check_index, int64": partial(index, torch.int64),
    "check_index, uint8": partial(index, torch.uint8),
    "check_finite, float32": partial(finite, torch.float32),
    "check_finite, float16": partial(finite, torch.float16),
    "check_finite, the largest of ResNet-50's gradients": gradients,
    **{
        f"cross_entropy, {layout}, {spoiled}": partial(cross_entropy, layout, spoiled)
        for layout in ("planes", "two planes", "rows")
        for spoiled in ("labels", "logits")
    },
    "binary_cross_entropy_with_logits, targets": partial(binary, "targets"),
    "binary_cross_entropy_with_logits, logits": partial(binary, "logits"),
}


def failure(device: str, build: Callable[[str], Work], all_bad: bool, name: str) -> Case:
    call, clean, bad, values_per_failure = build(device)
    spoiled = clean.clone()
    # The last place is the worst for a search that stops early.
    spoiled.view(-1)[0 if all_bad else -1 :] = bad

    fail = partial(report_of, call, spoiled)

    report = fail()
    assert report and report.count == (spoiled.numel() // values_per_failure if all_bad else 1)
    return Case(name, fail, {"clean": partial(call, clean)}, targets={"clean": 1 / SLOWDOWN})


def cases(device: str) -> Iterator[tuple[str, Callable[[str], Case]]]:
    for name, build in WORK.items():
        yield f"{name}, one bad", partial(failure, device, build, False)
        yield f"{name}, all bad", partial(failure, device, build, True)
