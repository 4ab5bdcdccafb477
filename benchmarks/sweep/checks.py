"""The checks, beside the idioms that people write."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import pyguard_kernels as pg
from benchmarks.checks import labels_idiom
from benchmarks.harness import Case, bytes_of, report_of
from benchmarks.sweep.inputs import LAYOUTS, Cases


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


def are_labels(t: torch.Tensor) -> torch.Tensor:
    """The idiom, as it compiles whole."""
    return (((t >= 0) & (t < 19)) | (t == 255)).all()


def check(device: str, which: str, layout: str, way: str, name: str) -> Case:
    dtype, ours, idiom = CHECKS[which]
    t: Any = LAYOUTS[layout](lambda *shape: torch.randint(0, 2, shape, device=device).to(dtype))
    assert idiom(t) is False or torch.equal(ours(t), idiom(t))
    moved = bytes_of(t) + (cast_idiom(t).nbytes if which == "safe_cast" else 0)
    t = t.numpy() if way == "NumPy" else t
    peers = {"idiom": partial(idiom, t)}
    if way == "compiled":
        torch.compiler.reset()
        # Returning the tensor would copy it, and the peer returns only its verdict.
        ours = torch.compile(lambda t, ours=ours: ours(t).dim(), fullgraph=True, dynamic=False)
        theirs = torch.compile(are_labels, dynamic=False)
        peers["compiled"] = lambda: theirs(t).item()
    return Case(name, partial(ours, t), peers, moved)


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


def cases(device: str) -> Cases:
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
