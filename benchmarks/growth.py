"""How time and memory grow with ten times the data: python -m benchmarks.growth

A plain pass over the same tensor shows what the caches and fresh memory alone explain.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import pyguard_kernels as pg
from benchmarks.harness import Call, Case, measure
from benchmarks.losses import both_ways
from benchmarks.memory import peak_bytes
from benchmarks.output import machine

PLANES = 13, 211, 223  # 2.4 MB of float32 for each sample
BATCHES = 1, 10, 100


def labels_for(x: Tensor, scale: int = 1) -> Tensor:
    return torch.randint(x.shape[1], (len(x), *(scale * size for size in x.shape[2:])))


# Each takes the input and gives the call.
READS: dict[str, Callable[[Tensor], Call]] = {
    "check_finite": lambda x: partial(pg.check_finite, x),
    "check_index, int32": lambda x: partial(pg.check_index, x.abs().int(), 19),
    "confusion matrix": lambda x: partial(pg.confusion_matrix, x, labels_for(x)),
}
LOSSES: dict[str, tuple[Callable[..., Tensor], Callable[[Tensor], Tensor]]] = {
    "cross entropy": (pg.safe_cross_entropy, labels_for),
    "BCE with logits": (pg.safe_binary_cross_entropy_with_logits, torch.rand_like),
    "focal": (partial(pg.safe_sigmoid_focal_loss, reduction="mean"), labels_for),
    "Dice": (pg.safe_dice_loss, labels_for),
    "resize + cross entropy": (
        partial(pg.safe_cross_entropy, upsample=True),
        partial(labels_for, scale=2),
    ),
}


def costs(name: str, batch: int) -> tuple[float, float, int]:
    """Our seconds, those of the plain pass, and our peak bytes."""
    x = torch.randn(batch, *PLANES)
    if name in READS:
        ours, plain = READS[name](x), x.sum
    else:
        loss, make_target = LOSSES[name]
        ours = partial(both_ways, loss, x.detach().requires_grad_(), make_target(x))
        plain = x.clone
    (result,) = measure("growth", Case(name, ours, {"plain": plain}), "cpu", 7, 0.03)
    return result.seconds, result.peer_seconds, peak_bytes(ours, "cpu")


def main() -> None:
    print(f"growth: {machine('cpu')}\n")
    print("| Work | Samples | Time | Growth | Of a plain pass | Peak memory |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in *READS, *LOSSES:
        before = None
        for batch in BATCHES:
            seconds, plain, peak = costs(name, batch)
            growth = f"{seconds / before[0]:.1f} | {plain / before[1]:.1f}" if before else " | "
            print(f"| {name} | {batch} | {seconds * 1e3:.3f} ms | {growth} | {peak / 1e6:.1f} MB |")
            before = seconds, plain


if __name__ == "__main__":
    main()
