"""The blocks around a training loop, beside the same protection written by hand."""

import contextlib
import warnings
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import pyguard_kernels as pg
from benchmarks.checks import labels_idiom
from benchmarks.guard import Block
from benchmarks.harness import Case
from benchmarks.sweep.inputs import Cases

STEPS = 20  # in one block
WORDS, CLASSES = 1009, 37
SIZES = {"tiny model": (7, 13), "small model": (503, 131)}  # rows, and the width


def anomalies() -> contextlib.AbstractContextManager[object]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.autograd.detect_anomaly()


def training(device: str, mode: str, size: str, name: str) -> Case:
    rows, width = SIZES[size]
    hidden = [nn.Linear(width, width), nn.BatchNorm1d(width), nn.ReLU()]
    model = nn.Sequential(nn.Embedding(WORDS, width), *hidden, nn.Linear(width, CLASSES)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)  # so that every step is the same
    ids, labels = (torch.randint(n, (rows,), device=device) for n in (WORDS, CLASSES))

    def train(block: Block = contextlib.nullcontext, by_hand: bool = False) -> torch.Tensor:
        with block():
            for _ in range(STEPS):
                optimizer.zero_grad()
                if by_hand:
                    assert not labels_idiom(ids, WORDS, -100)
                    assert not labels_idiom(labels, CLASSES, -100)
                if by_hand and mode == "skip_bad_batches":
                    _to_restore = [buffer.clone() for buffer in model.buffers()]
                loss = F.cross_entropy(model(ids), labels)
                loss.backward()
                if by_hand:
                    assert all(weight.grad.isfinite().all() for weight in model.parameters())
                optimizer.step()
        return loss.detach()

    blocks: dict[str, Callable[[], contextlib.AbstractContextManager[object]]] = {
        "guard": pg.guard,
        "guard, fuse": partial(pg.guard, fuse=True),
        "skip_bad_batches": pg.skip_bad_batches,
        "watch": partial(pg.watch, model),
    }
    torch.testing.assert_close(train(blocks[mode]), train())
    peers = (
        {"detect_anomaly": partial(train, anomalies)}
        if mode == "watch"
        else {"by hand": partial(train, by_hand=True)}
    )
    return Case(name, partial(train, blocks[mode]), peers)


def without_values(name: str) -> Case:
    t = torch.empty(1009, 997, device="meta")
    return Case(name, partial(pg.check_finite, t), {"idiom": lambda: t.isfinite().all()})


def cases(device: str) -> Cases:
    yield "check_finite, meta", without_values
    for mode in "guard", "guard, fuse", "skip_bad_batches", "watch":
        for size in SIZES:
            yield f"{mode}, {size}", partial(training, device, mode, size)
