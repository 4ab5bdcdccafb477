"""The ops that consume a mask, beside the same formulas in torch's ops."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import pyguard_kernels as pg
from benchmarks.harness import Case, fastest
from benchmarks.losses import Loss, compiled, loss_case
from benchmarks.segmentation import (
    VOID,
    counts_by_bincount,
    counts_by_index_add,
    fused_resize,
    plain_dice,
    plain_focal,
    regions,
)
from benchmarks.sweep.inputs import Cases, Make, last

MASKS: dict[str, Callable[[Make], Tensor]] = {
    "tiny": lambda make: make(3, 5, 13, 11),
    "C=2": lambda make: make(3, 2, 331, 337),
    "C=13": lambda make: make(3, 13, 211, 223),
    "C=307": lambda make: make(1, 307, 67, 71),
    "7 x 7 planes": lambda make: make(211, 11, 7, 7),
    "3-D": lambda make: make(1, 7, 37, 41, 43),
    "channels-last": lambda make: last(make(3, 211, 223, 13)),
    "cropped": lambda make: make(3, 13, 211, 223)[..., 3:-5, 7:-9],
    "bfloat16": lambda make: make(3, 13, 211, 223).bfloat16(),
    "float64": lambda make: make(3, 13, 211, 223).double(),
}
RESIZES: dict[str, tuple[Callable[[Make], Tensor], tuple[int, ...]]] = {
    "tiny": (lambda make: make(3, 5, 7, 5), (23, 19)),
    "by 1.1": (lambda make: make(2, 13, 191, 199), (211, 223)),
    "by 2": (lambda make: make(2, 13, 107, 113), (214, 226)),
    "by 4.7": (lambda make: make(2, 13, 67, 71), (317, 331)),
    "by 32": (lambda make: make(2, 13, 11, 13), (352, 416)),
    "C=2": (lambda make: make(3, 2, 83, 89), (331, 337)),
    "C=307": (lambda make: make(1, 307, 37, 41), (149, 163)),
    "downwards": (lambda make: make(2, 13, 211, 223), (97, 101)),
    "3-D": (lambda make: make(1, 7, 17, 19, 23), (37, 41, 43)),
    "channels-last": (lambda make: last(make(2, 67, 71, 13)), (317, 331)),
    "bfloat16": (lambda make: make(2, 13, 67, 71).bfloat16(), (317, 331)),
}


def inputs(device: str, layout: str, resizes: bool, void: bool) -> tuple[Tensor, Tensor]:
    make, size = RESIZES[layout] if resizes else (MASKS[layout], ())
    x = make(lambda *shape: torch.randn(shape, device=device))
    return x, regions(device, x.shape[1], (len(x), *(size or x.shape[2:])), void)


def resized(x: Tensor, labels: Tensor) -> Tensor:
    if x.shape[2:] == labels.shape[1:]:
        return x
    return F.interpolate(x, labels.shape[1:], mode="bilinear" if x.dim() == 4 else "trilinear")


def one_hot(x: Tensor, labels: Tensor) -> Tensor:
    classes = torch.arange(x.shape[1], device=x.device).view(-1, *[1] * (x.dim() - 2))
    return (labels.unsqueeze(1) == classes).to(x.dtype)


def sigmoid_dice(x: Tensor, y: Tensor) -> Tensor:
    p, space = x.sigmoid(), tuple(range(2, x.dim()))
    return 1 - ((2 * (p * y).sum(space) + 1e-5) / (p.sum(space) + y.sum(space) + 1e-5)).mean()


def jaccard(x: Tensor, labels: Tensor) -> Tensor:
    p, y, space = x.softmax(1), one_hot(x, labels), tuple(range(2, x.dim()))
    hits = (p * y).sum(space)
    return 1 - (hits / (p.sum(space) + y.sum(space) - hits)).mean()


def fused_jaccard(x: Tensor, labels: Tensor) -> Tensor:
    sums = pg.overlap_sums(x, labels)
    return 1 - (sums.intersection / (sums.predicted + sums.target - sums.intersection)).mean()


# Ours, and torch's.
LOSSES: dict[str, tuple[Loss, Loss]] = {
    "resize + cross entropy": (
        fused_resize,
        lambda x, labels: F.cross_entropy(resized(x, labels), labels, ignore_index=VOID),
    ),
    "Dice": (
        partial(pg.safe_dice_loss, cross_entropy=1),
        lambda x, labels: plain_dice(x, labels.unsqueeze(1)),
    ),
    "resize + Dice": (
        partial(pg.safe_dice_loss, cross_entropy=1, upsample=True),
        lambda x, labels: plain_dice(resized(x, labels), labels.unsqueeze(1)),
    ),
    "sigmoid Dice, dense": (partial(pg.safe_dice_loss, activation="sigmoid"), sigmoid_dice),
    "overlap_sums": (fused_jaccard, jaccard),
    "focal, dense": (partial(pg.safe_sigmoid_focal_loss, reduction="mean"), plain_focal),
    "focal, ids": (
        partial(pg.safe_sigmoid_focal_loss, reduction="mean"),
        lambda x, labels: plain_focal(x, one_hot(x, labels)),
    ),
}
MODULES = {
    "resize + cross entropy": pg.nn.CrossEntropyLoss(ignore_index=VOID, upsample=True),
    "Dice": pg.nn.DiceLoss(cross_entropy=1),
}


def loss(device: str, which: str, layout: str, name: str, way: str = "") -> Case:
    x, labels = inputs(device, layout, which.startswith("resize"), which.endswith("entropy"))
    ours, torchs = LOSSES[which]
    peers = {"eager": torchs, "compiled": compiled(torchs)}
    if way:
        ours = MODULES[which] if way == "pg.nn" else torch.compile(ours, fullgraph=True)
    target = one_hot(x, labels) if which.endswith("dense") else labels
    return loss_case(name, ours, peers, x, target, {})


def confusion(device: str, layout: str, source: str, name: str) -> Case:
    x, labels = inputs(device, layout, source == "resized", True)
    ids, classes = resized(x, labels).argmax(1), x.shape[1]
    ours = partial(
        pg.confusion_matrix,
        ids if source == "ids" else x,
        labels,
        classes,
        ignore_index=VOID,
        upsample=source == "resized",
    )
    if source == "ids":
        idioms = [partial(counts_by_bincount, x, labels, lambda x: ids)]
    else:
        idioms = [
            lambda: counts_by_bincount(resized(x, labels), labels, lambda x: x.argmax(1)),
            lambda: counts_by_index_add(resized(x, labels), labels),
        ]
    # A resize may round a near tie the other way.
    assert (idioms[0]() - ours().flatten()).abs().sum() <= 4 * (source == "resized"), name
    return Case(name, ours, {"idiom": fastest(idioms, device)})


def cases(device: str) -> Cases:
    some = ["tiny", "C=13", "channels-last"]
    layouts = {
        "resize + cross entropy": RESIZES,
        "Dice": MASKS,
        "resize + Dice": ["by 4.7", "3-D"],
        "sigmoid Dice, dense": some,
        "overlap_sums": ["C=13"],
        "focal, dense": [*some, "bfloat16"],
        "focal, ids": [*some, "7 x 7 planes"],
    }
    for which, chosen in layouts.items():
        for layout in chosen:
            yield f"{which}, {layout}", partial(loss, device, which, layout)
    for which, layout in ("resize + cross entropy", "by 4.7"), ("Dice", "C=13"):
        for way in "pg.nn", "compiled":
            yield f"{which}, {layout}, {way}", partial(loss, device, which, layout, way=way)
    for source, chosen in ("logits", MASKS), ("ids", some[:2]), ("resized", ["by 4.7", "3-D"]):
        for layout in chosen:
            yield (
                f"confusion of {source}, {layout}",
                partial(confusion, device, layout, source),
            )
