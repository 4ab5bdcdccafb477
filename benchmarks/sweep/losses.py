"""Cross entropy, BCE and the lookups, beside torch's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import pyguard_kernels as pg
from benchmarks.checks import labels_idiom
from benchmarks.harness import Case, label
from benchmarks.losses import compiled, loss_case
from benchmarks.sweep.inputs import LAYOUTS, LOGITS, Cases, last


def guarded(loss: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def call(*arguments: torch.Tensor) -> torch.Tensor:
        with pg.guard(fuse=True):
            return loss(*arguments)

    return call


def cross_entropy(
    device: str,
    layout: str,
    name: str,
    dtype: torch.dtype = torch.float32,
    ignored: float = 0,
    way: str = "",
    **options: Any,
) -> Case:
    x = LOGITS[layout](lambda *shape: torch.randn(shape, device=device).to(dtype))
    labels = torch.randint(0, x.shape[1], x[:, 0].shape, device=device)
    labels[torch.rand(labels.shape, device=device) < ignored] = -100
    if options:
        options["weight"] = torch.rand(x.shape[1], device=device)
    torchs, ours = partial(F.cross_entropy, **options), partial(pg.safe_cross_entropy, **options)
    peers = {"eager": torchs, "compiled": compiled(torchs)}
    ways = {
        "": ours,
        "pg.nn": pg.nn.CrossEntropyLoss(),
        "guard": guarded(torchs),
        "compiled": torch.compile(ours, fullgraph=True),
    }
    return loss_case(name, ways[way], peers, x, labels, {})


def binary(device: str, function: str, layout: str, name: str, per_class: bool = False) -> Case:
    x = LAYOUTS[layout](lambda *shape: torch.rand(shape, device=device) * 0.98 + 0.01)
    options = {"weight": torch.rand(x.shape[-1], device=device)} if per_class else {}
    torchs = partial(getattr(F, function), **options)
    peers = {"eager": torchs, "compiled": compiled(torchs)}
    return loss_case(
        name,
        partial(getattr(pg, f"safe_{function}"), **options),
        peers,
        x,
        torch.rand(x.shape, device=device).round(),
        {},
    )


def binary_masks(device: str, channels_last: str, name: str) -> Case:
    """One of the two is channels-last, as a permuted `one_hot` is."""
    x, target = (
        last(torch.rand(3, 211, 223, 13, device=device))
        if which == channels_last
        else torch.rand(3, 13, 211, 223, device=device)
        for which in ("input", "target")
    )
    torchs = F.binary_cross_entropy_with_logits
    peers = {"eager": torchs, "compiled": compiled(torchs)}
    return loss_case(name, pg.safe_binary_cross_entropy_with_logits, peers, x, target.round(), {})


def lookup(device: str, function: str, count: int, name: str) -> Case:
    """These call torch's op after the check, so the peer checks too, by the idiom."""
    ids, table = (
        torch.randint(0, 37, (count,), device=device),
        torch.randn(count if function == "nll_loss" else 37, 37, device=device),
    )
    arguments = {"embedding": (ids, table), "one_hot": (ids, 37), "nll_loss": (table, ids)}[
        function
    ]
    ours, torchs = (
        partial(getattr(pg, f"safe_{function}"), *arguments),
        partial(getattr(F, function), *arguments),
    )
    assert torch.equal(ours(), torchs())
    return Case(name, ours, {"idiom": lambda: labels_idiom(ids, 37, -100) or torchs()})


def cases(device: str) -> Cases:
    for layout in LOGITS:
        yield f"cross_entropy, {layout}", partial(cross_entropy, device, layout)
    for layout in "planes, C=7", "rows, C=1009":
        case = partial(cross_entropy, device, layout)
        yield f"cross_entropy, {layout}, 90% ignored", partial(case, ignored=0.9)
        yield f"cross_entropy, {layout}, weights and smoothing", partial(case, label_smoothing=0.1)
        for dtype in torch.float16, torch.float64:
            yield f"cross_entropy, {layout}, {label(dtype)}", partial(case, dtype=dtype)
        for way in "pg.nn", "guard", "compiled":
            yield f"cross_entropy, {layout}, {way}", partial(case, way=way)
    for function in "binary_cross_entropy", "binary_cross_entropy_with_logits":
        for layout in "1,000,003", "transposed", "every other", "cropped":
            yield f"{function}, {layout}", partial(binary, device, function, layout)
        yield (
            f"{function}, three columns, weighted",
            partial(binary, device, function, "three columns", per_class=True),
        )
    for which in "input", "target":
        yield (
            f"binary_cross_entropy_with_logits, channels-last {which}",
            partial(binary_masks, device, which),
        )
    for function in "embedding", "one_hot", "nll_loss":
        for count in 7, 100_003:
            yield f"safe_{function}, {count:,}", partial(lookup, device, function, count)
