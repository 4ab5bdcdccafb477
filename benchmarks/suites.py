"""The suites by name, each as a list of measurements that can be taken one at a time."""

import importlib
from collections.abc import Callable
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple

import torch

from benchmarks.harness import COPY, Case, Result, measure
from benchmarks.memory import Peak, weigh

SUITES = ["headline", "checks", "losses", "segmentation", "failures", "step", "sweep"]

# The main targets, once each: a suite, the name of a case on either device, and the peers to time.
HEADLINE = [
    ("checks", "check_index, uint8, 256M", [COPY, "one-pass reduction"]),
    ("losses", "cross_entropy, float32 (*, 19, 512, 512)", ["eager", "compiled"]),
    ("losses", "cross_entropy, bfloat16 (*, 32000)", ["eager"]),
    ("losses", "binary_cross_entropy_with_logits, float32, *", [COPY, "eager"]),
    ("losses", "binary_cross_entropy_with_logits, bfloat16, *", [COPY, "eager"]),
    ("segmentation", "resize + *, float32 (*, 150, 128, 128) to 512", ["eager", "compiled"]),
    ("segmentation", "resize + *, float32 (*, 21, 65, 65) to 513", ["eager"]),
    ("segmentation", "Dice + *, (*, 14, 96, 96, 96)", ["MONAI", "exacta", "compiled"]),
    ("segmentation", "focal, *", ["eager"]),
    ("segmentation", "confusion matrix, *, trained", [COPY, "one read"]),
    ("segmentation", "SegFormer-B0 step, *", ["eager"]),
    ("failures", "check_finite, float16, all bad", ["clean"]),
    ("failures", "cross_entropy, planes, logits, one bad", ["clean"]),
    ("step", "step with deferred checks, *", ["unchecked"]),
]


class Measurement(NamedTuple):
    name: str
    take: Callable[[], list[Result | Peak]]


def _of_suite(suite: str, device: str, peers: list[str] | None = None) -> list[Measurement]:
    module = importlib.import_module(f"benchmarks.{suite}")

    def take(name: str, build: Callable[[str], Case]) -> list[Result | Peak]:
        torch.manual_seed(0)
        case = build(name)
        if peers:
            case = replace(case, peers={p: call for p, call in case.peers.items() if p in peers})
        times = measure(suite, case, device, module.ROUNDS, module.ROUND_SECONDS)
        return [*times, *weigh(suite, case, device)]

    return [Measurement(name, partial(take, name, build)) for name, build in module.cases(device)]


def measurements(suite: str, device: str) -> list[Measurement]:
    if suite != "headline":
        return _of_suite(suite, device)
    chosen = []
    for source, pattern, peers in HEADLINE:
        (match,) = (m for m in _of_suite(source, device, peers) if fnmatchcase(m.name, pattern))
        chosen.append(match)
    return chosen
