"""What `skip_bad_batches()` adds to a clean training step: python -m benchmarks.skipping"""

import argparse
import contextlib
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import pyguard_kernels as pg
from benchmarks.guard import Training, bert
from benchmarks.output import machine

TARGET = 1.01


class Bottleneck(nn.Module):
    def __init__(self, before: int, width: int, stride: int) -> None:
        super().__init__()

        def layer(before: int, after: int, size: int, stride: int = 1) -> list[nn.Module]:
            convolution = nn.Conv2d(before, after, size, stride, size // 2, bias=False)
            return [convolution, nn.BatchNorm2d(after)]

        self.body = nn.Sequential(
            *(*layer(before, width, 1), nn.ReLU(inplace=True)),
            *(*layer(width, width, 3, stride), nn.ReLU(inplace=True)),
            *layer(width, 4 * width, 1),
        )
        is_same = before == 4 * width and stride == 1
        self.shortcut = nn.Sequential(*([] if is_same else layer(before, 4 * width, 1, stride)))

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.shortcut(x)).relu_()


def resnet50(device: str) -> Training:
    layers = [nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.ReLU(inplace=True)]
    layers.append(nn.MaxPool2d(3, 2, 1))
    before = 64
    for width, depth in (64, 3), (128, 4), (256, 6), (512, 3):
        for index in range(depth):
            layers.append(Bottleneck(before, width, 2 if index == 0 and width > 64 else 1))
            before = 4 * width
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(before, 1000)
    model = nn.Sequential(*layers, *head).to(device)
    images = torch.randn(128 if device == "cuda" else 4, 3, 224, 224, device=device)
    labels = torch.randint(1000, (len(images),), device=device)
    return model, lambda run: F.cross_entropy(run(images), labels)


def compare(training: Training, device: str, rounds: int, steps: int) -> tuple[float, list[float]]:
    """The plain step's seconds, and each round's ratio. The block is entered outside the timing."""
    model, loss_of = training
    optimizer = torch.optim.AdamW(model.parameters(), lr=0)  # so that every step is the same
    wait = torch.get_device_module(device).synchronize

    def seconds(block: Callable[[], contextlib.AbstractContextManager[object]]) -> float:
        with block():
            wait()
            start = time.perf_counter()
            for _ in range(steps):
                optimizer.zero_grad()
                loss_of(model).backward()
                optimizer.step()
            wait()
            return (time.perf_counter() - start) / steps

    blocks = [contextlib.nullcontext, pg.skip_bad_batches]
    for block in blocks * (1 + 5 // steps):  # past the calls in which the guard looks for mistakes
        seconds(block)
    times = [
        {block: seconds(block) for block in blocks[:: 1 if turn % 2 else -1]}
        for turn in range(rounds)
    ]
    plain, skipping = blocks
    return statistics.median(t[plain] for t in times), [t[skipping] / t[plain] for t in times]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.skipping", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=31, help="interleaved rounds")
    options = parser.parse_args()
    steps = 10 if options.device == "cuda" else 1  # a wait costs only if the host could run ahead
    torch.manual_seed(0)
    print(f"skipping: {machine(options.device)}\n")
    print("| Step | Plain | Ratio | Quartiles | Target |\n|---|--:|--:|--:|--:|")
    for name, build in {"ResNet-50": resnet50, "BERT": bert}.items():
        plain, ratios = compare(build(options.device), options.device, options.rounds, steps)
        low, median, high = statistics.quantiles(ratios, n=4)
        spread = f"{low:.3f} to {high:.3f}"
        print(
            f"| {name} | {plain * 1e3:.0f} ms | {median:.3f}x | {spread} | {TARGET}x |", flush=True
        )


if __name__ == "__main__":
    main()
