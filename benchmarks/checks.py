"""The checks beside torch's idioms, and beside its fastest way of reading the same bytes once."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

import pyguard_kernels as pg
from benchmarks.harness import COPY, Call, Case, beside_a_copy, fastest, label
from pyguard_kernels.runtime.kinds import FLOATS, INTEGERS

ROUNDS, ROUND_SECONDS = 9, 0.02


def verify(check: Callable[[], object], t: torch.Tensor, bad: float) -> None:
    """The check passes, and finds one planted value."""
    check()
    place = tuple(size * 2 // 3 for size in t.shape)
    kept, t[place] = t[place].item(), bad
    try:
        check()
    except pg.GuardError as error:
        assert error.report and (error.report.count, error.report.positions) == (1, [place])
    else:
        raise AssertionError("the planted value was missed")
    t[place] = kept


def labels_idiom(t: torch.Tensor, classes: int, ignore_index: int) -> bool:
    return bool((((t < 0) | (t >= classes)) & (t != ignore_index)).any())


def one_pass(t: torch.Tensor, device: str) -> Call:
    """Whichever reduction torch runs fastest over `t`'s bytes, under any dtype."""
    raw = torch.empty(0, dtype=torch.uint8, device=device).set_(t.untyped_storage())
    views = [raw.view(dtype) for dtype in (torch.float32, torch.float64, torch.int32, torch.int64)]
    calls = [
        partial(lambda f, v: f(v).item(), f, view)
        for view in views
        for f in (torch.sum, torch.amax)
    ]
    return fastest(calls, device)


def with_bandwidth(case: Case, device: str) -> Case:
    if device == "cpu":
        return case
    share = {COPY: 0.9} if case.bytes_moved >= 2**28 else {}
    return beside_a_copy(replace(case, targets={**case.targets, **share}), device)


def few_labels(device: str, name: str) -> Case:
    t = torch.randint(0, 150, (256,), device=device)
    verify(lambda: pg.check_index(t, 150), t, 150)

    def idiom() -> tuple[float, float]:
        low, high = torch.aminmax(t)
        return low.item(), high.item()

    peer = "aminmax, two .item()"
    return Case(
        name, lambda: pg.check_index(t, 150), {peer: idiom}, 0, {peer: 2 if device == "cuda" else 5}
    )


def bandwidth(
    device: str, check: str, dtype: torch.dtype, count: int, permuted: bool, name: str
) -> Case:
    classes = 1 if dtype == torch.bool else 2  # so that one value is left to be bad
    t = torch.randint(classes, (count // 4096, 64, 64), dtype=torch.uint8, device=device).to(dtype)
    t = t.permute(2, 0, 1) if permuted else t
    ours, bad = {
        "check_index": (lambda: pg.check_index(t, classes, ignore_index=100), classes),
        "check_finite": (lambda: pg.check_finite(t), math.nan),
        "check_probability": (lambda: pg.check_probability(t), 2),
    }[check]
    verify(ours, t, bad)
    peer = "one-pass reduction"
    targets = {peer: 0.9} if device == "cpu" else {}
    return with_bandwidth(Case(name, ours, {peer: one_pass(t, device)}, t.nbytes, targets), device)


def masks(device: str, shape: tuple[int, ...], dtype: torch.dtype, name: str) -> Case:
    t = torch.randint(0, 151, shape, device=device).to(dtype)
    t[t == 150] = 255
    ours = partial(pg.check_index, t, 150, ignore_index=255)
    verify(ours, t, 150)
    assert not labels_idiom(t, 150, 255)
    peers = {"mask and any()": partial(labels_idiom, t, 150, 255)}
    targets = {"mask and any()": 4 if device == "cuda" else 8}
    return with_bandwidth(Case(name, ours, peers, t.nbytes, targets), device)


def finite(device: str, shape: tuple[int, ...], dtype: torch.dtype, name: str) -> Case:
    t = torch.randn(shape, device=device).to(dtype)
    verify(lambda: pg.check_finite(t), t, math.inf)
    peers = {"isfinite().all()": lambda: bool(t.isfinite().all())}
    targets = {"isfinite().all()": 4 if device == "cuda" else 12}
    return with_bandwidth(Case(name, lambda: pg.check_finite(t), peers, t.nbytes, targets), device)


def resnet50_shapes() -> list[tuple[int, ...]]:
    convolutions, channels = [(64, 3, 7, 7)], 64
    for width, blocks in (64, 3), (128, 4), (256, 6), (512, 3):
        for block in range(blocks):
            convolutions += [
                (width, channels, 1, 1),
                (width, width, 3, 3),
                (4 * width, width, 1, 1),
            ]
            convolutions += [(4 * width, channels, 1, 1)] * (block == 0)
            channels = 4 * width
    shapes = [shape for kernel in convolutions for shape in (kernel, kernel[:1], kernel[:1])]
    return [*shapes, (1000, 2048), (1000,)]


def gradients(device: str, name: str) -> Case:
    tensors = [torch.randn(shape, device=device) for shape in resnet50_shapes()]
    assert (len(tensors), sum(t.numel() for t in tensors)) == (161, 25_557_032)
    verify(lambda: pg.check_finite(tensors), tensors[150], math.nan)
    peers = {"isfinite().all()": lambda: all(bool(t.isfinite().all()) for t in tensors)}
    target = {"isfinite().all()": 20 if device == "cuda" else 10}
    read = sum(t.nbytes for t in tensors)
    return with_bandwidth(Case(name, lambda: pg.check_finite(tensors), peers, read, target), device)


def cases(device: str) -> Iterator[tuple[str, Callable[[str], Case]]]:
    yield "check_index, 256 labels", partial(few_labels, device)
    for shape in (8, 512, 512), (16, 1024, 2048):
        for dtype in torch.int64, torch.uint8:
            yield (
                f"check_index, ignore_index, {label(dtype)} {shape}",
                partial(masks, device, shape, dtype),
            )
        for dtype in torch.float32, torch.bfloat16:
            yield f"check_finite, {label(dtype)} {shape}", partial(finite, device, shape, dtype)
    yield "check_finite, ResNet-50's 161 gradients", partial(gradients, device)
    tests = [("check_index", dtype) for dtype in INTEGERS + FLOATS]
    tests += [("check_finite", dtype) for dtype in FLOATS] + [("check_probability", torch.float32)]
    for millions, permuted in (2, False), (32, True), (256, False):
        for check, dtype in tests:
            name = f"{check}, {label(dtype)}, {millions}M{' permuted' * permuted}"
            yield name, partial(bandwidth, device, check, dtype, millions << 20, permuted)
