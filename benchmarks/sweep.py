"""Every function, by every way in, on inputs that nothing was tuned for. The worst come first."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import pyguard_kernels as pg
from benchmarks.checks import labels_idiom
from benchmarks.harness import Case, bytes_of, label, report_of
from benchmarks.losses import compiled, loss_case

ROUNDS, ROUND_SECONDS = 5, 0.01
Make = Callable[..., torch.Tensor]

LAYOUTS: dict[str, Callable[[Make], torch.Tensor]] = {
    "7": lambda make: make(7),
    "10,007": lambda make: make(10_007),
    "1,000,003": lambda make: make(1_000_003),
    "10,000,019": lambda make: make(10_000_019),
    "transposed": lambda make: make(1009, 997).T,
    "every other": lambda make: make(2_000_006)[::2],
    "three columns": lambda make: make(333_337, 5)[:, 1:4],
    "cropped": lambda make: make(11, 331, 337)[:, 5:-7, 3:-9],
    "one column": lambda make: make(100_003, 67)[:, 3],
    "expanded": lambda make: make(1, 997).expand(1009, 997),
}


def cast_idiom(t: torch.Tensor) -> torch.Tensor:
    cast = t.to(torch.int16)
    assert (cast == t).all()
    return cast


CHECKS: dict[str, tuple[torch.dtype, Callable[[Any], object], Callable[[Any], object]]] = {
    "check_index int64": (
        torch.int64,
        lambda t: pg.check_index(t, 19, ignore_index=255),
        lambda t: labels_idiom(t, 19, 255),
    ),
    "check_index uint8": (
        torch.uint8,
        lambda t: pg.check_index(t, 19, ignore_index=255),
        lambda t: labels_idiom(t, 19, 255),
    ),
    "check_finite": (torch.float16, pg.check_finite, lambda t: not t.isfinite().all()),
    "check_probability": (
        torch.float32,
        pg.check_probability,
        lambda t: not ((t >= 0) & (t <= 1)).all(),
    ),
    "check_range": (
        torch.float64,
        lambda t: pg.check_range(t, -1, 5),
        lambda t: not ((t >= -1) & (t <= 5)).all(),
    ),
    "safe_cast": (torch.int64, lambda t: pg.safe_cast(t, torch.int16), cast_idiom),
}


def check(device: str, which: str, layout: str, way: str, name: str) -> Case:
    dtype, ours, idiom = CHECKS[which]
    t: Any = LAYOUTS[layout](lambda *shape: torch.randint(0, 2, shape, device=device).to(dtype))
    assert idiom(t) is False or torch.equal(ours(t), idiom(t))
    moved = bytes_of(t) + (cast_idiom(t).nbytes if which == "safe_cast" else 0)
    if way == "NumPy":
        t = t.numpy()
    elif way == "compiled":
        ours = torch.compile(lambda t, ours=ours: ours(t), fullgraph=True, dynamic=False)
    return Case(name, partial(ours, t), {"idiom": partial(idiom, t)}, moved)


def all_bad(device: str, which: str, name: str) -> Case:
    """The idiom then has to find the count, the first positions and the range as well."""
    dtype, ours, _ = CHECKS[which]
    t = torch.randint(20, 200, (1_000_003,), device=device).to(dtype)

    fail = partial(report_of, ours, t)

    def idiom() -> tuple[int, list[int], list[float]]:
        places = (((t < 0) | (t >= 19)) & (t != 255)).nonzero()
        return len(places), places[:8, 0].tolist(), [end.item() for end in t.aminmax()]

    report = fail()
    assert report and report.count == idiom()[0]
    return Case(name, fail, {"idiom": idiom})


def last(t: torch.Tensor) -> torch.Tensor:
    return t.movedim(-1, 1)


LOGITS: dict[str, Callable[[Make], torch.Tensor]] = {
    **{f"rows, C={c}": partial(lambda c, make: make(300_007, c), c) for c in (1, 2, 3, 5, 7, 11)},
    **{f"planes, C={c}": partial(lambda c, make: make(3, c, 331, 337), c) for c in (1, 4, 6, 7)},
    "rows, C=17": lambda make: make(30_011, 17),
    "rows, C=101": lambda make: make(5003, 101),
    "rows, C=1009": lambda make: make(307, 1009),
    "rows, ten times": lambda make: make(3070, 1009),
    "two rows": lambda make: make(2, 1_000_003),
    "transposed rows": lambda make: make(211, 5003).T,
    "sliced classes": lambda make: make(1009, 1031)[:, :1009],
    "every other class": lambda make: make(1009, 2018)[:, ::2],
    "language model": lambda make: last(make(3, 68, 5003)[:, :-1]),
    "short sequences": lambda make: make(101, 1009, 7),
    "7 x 7 planes": lambda make: make(211, 101, 7, 7),
    "cropped planes": lambda make: make(3, 13, 211, 223)[..., 3:-5, 7:-9],
    "transposed planes": lambda make: make(3, 13, 211, 223).mT,
    "expanded": lambda make: make(1, 13, 211, 223).expand(3, -1, -1, -1),
}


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


def cases(device: str) -> Iterator[tuple[str, Callable[[str], Case]]]:
    for which in CHECKS:
        for layout in LAYOUTS:
            yield f"{which}, {layout}", partial(check, device, which, layout, "")
    for way in ["compiled"] + ["NumPy"] * (device == "cpu"):
        for layout in "7", "1,000,003", "cropped":
            yield (
                f"check_index int64, {layout}, {way}",
                partial(check, device, "check_index int64", layout, way),
            )
    for which in "check_index int64", "check_index uint8", "check_probability":
        yield f"{which}, all bad", partial(all_bad, device, which)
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
    for function in "embedding", "one_hot", "nll_loss":
        for count in 7, 100_003:
            yield f"safe_{function}, {count:,}", partial(lookup, device, function, count)
