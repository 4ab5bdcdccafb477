"""What checking labels and all gradients costs a whole segmentation training step.

On a GPU, run it again with CUDA_LAUNCH_BLOCKING=1: the "unchecked" row is then what that costs.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import pyguard_kernels as pg
from benchmarks.checks import labels_idiom
from benchmarks.harness import Case

ROUNDS, ROUND_SECONDS = 21, 0.1
CLASSES, VOID = 150, 255


class Training:
    def __init__(self, device: str, batch: int, size: int) -> None:
        torch.manual_seed(0)
        layers: list[nn.Module] = []
        for before, after, stride in (3, 32, 2), (32, 64, 2), (64, 64, 1), (64, 64, 1):
            layers += [nn.Conv2d(before, after, 3, stride, 1), nn.BatchNorm2d(after), nn.ReLU()]
        head = [nn.Conv2d(64, CLASSES, 1), nn.Upsample(scale_factor=4)]
        self.model = nn.Sequential(*layers, *head).to(device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3)
        self.images = torch.randn(batch, 3, size, size, device=device)
        self.labels = torch.randint(0, CLASSES, (batch, size, size), device=device)
        self.labels[:, : size // 10] = VOID

    def step(
        self, checks: str = "", loss_of: Callable[..., torch.Tensor] = F.cross_entropy
    ) -> torch.Tensor:
        with pg.deferred() if checks == "deferred" else contextlib.nullcontext():
            self.check_labels(checks)
            loss = loss_of(self.model(self.images), self.labels, ignore_index=VOID)
            self.optimizer.zero_grad()
            loss.backward()
            self.check_gradients(checks)
            self.optimizer.step()
        return loss.detach()

    def check_labels(self, checks: str) -> None:
        labels = self.labels
        if checks == "item":
            assert not labels_idiom(labels, CLASSES, VOID)
        elif checks == "assert":
            torch._assert_async((((labels >= 0) & (labels < CLASSES)) | (labels == VOID)).all())
        elif checks in ("default", "deferred"):
            pg.check_index(labels, CLASSES, ignore_index=VOID)

    def check_gradients(self, checks: str) -> None:
        gradients = [parameter.grad for parameter in self.model.parameters()]
        if checks == "item":
            assert all(gradient.isfinite().all() for gradient in gradients)
        elif checks == "assert":
            for gradient in gradients:
                torch._assert_async(gradient.isfinite().all())
        elif checks:
            pg.check_finite(gradients)


def whole_step(device: str, shape: tuple[int, int], checks: str, goal: float, name: str) -> Case:
    loss_of = pg.safe_cross_entropy if checks == "fused" else F.cross_entropy
    training = Training(device, *shape)
    torch.testing.assert_close(
        training.step(checks, loss_of), Training(device, *shape).step(), rtol=1e-3, atol=0
    )
    peers = {
        "unchecked": training.step,
        ".item() idiom": partial(training.step, "item"),
        "_assert_async": partial(training.step, "assert"),
    }
    return Case(name, partial(training.step, checks, loss_of), peers, 0, {"unchecked": goal})


def checks_alone(device: str, shape: tuple[int, int], name: str) -> Case:
    """Their cost is below a step's own jitter, so they are also timed by themselves."""
    training = Training(device, *shape)
    training.step()

    def only(checks: str) -> None:
        training.check_labels(checks)
        training.check_gradients(checks)

    peers = {".item() idiom": partial(only, "item"), "_assert_async": partial(only, "assert")}
    return Case(name, partial(only, "default"), peers)


def cases(device: str) -> Iterator[tuple[str, Callable[[str], Case]]]:
    shape = (8, 512) if device == "cuda" else (2, 256)
    size = f"({shape[0]}, {CLASSES}, {shape[1]}, {shape[1]})"
    yield f"the checks alone, {size}", partial(checks_alone, device, shape)
    yield f"step with checks, {size}", partial(whole_step, device, shape, "default", 0.99)
    yield (
        f"step with deferred checks, {size}",
        partial(whole_step, device, shape, "deferred", 0.995),
    )
    yield f"step with the fused loss, {size}", partial(whole_step, device, shape, "fused", 1)
