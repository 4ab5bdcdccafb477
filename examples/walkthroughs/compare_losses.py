"""Compares torch's resize and cross entropy with the fused loss, in result, memory and time."""

import time
from collections.abc import Callable

import torch
import torch.nn.functional as F

import pyguard_kernels as pg

ROUNDS = 5
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
logits = torch.randn(2, 19, 64, 64, device=device, requires_grad=True)
masks = torch.randint(19, (2, 256, 256), device=device)


def torch_loss() -> torch.Tensor:
    resized = F.interpolate(logits, masks.shape[1:], mode="bilinear")
    return F.cross_entropy(resized, masks, ignore_index=255)


def fused_loss() -> torch.Tensor:
    return pg.safe_cross_entropy(logits, masks, ignore_index=255, upsample=True)


def megabytes_saved_for_backward(loss: Callable[[], torch.Tensor]) -> float:
    """Leaves out the logits and the masks, which the program holds anyway."""
    sizes = {}

    def note(tensor: torch.Tensor) -> None:
        if tensor.data_ptr() not in (logits.data_ptr(), masks.data_ptr()):
            sizes[tensor.data_ptr()] = tensor.nbytes

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: None):
        loss()
    return sum(sizes.values()) / 1e6


def milliseconds(loss: Callable[[], torch.Tensor]) -> float:
    start = time.perf_counter()
    (gradient,) = torch.autograd.grad(loss(), logits)
    gradient.sum().item()  # waits for the GPU
    return (time.perf_counter() - start) * 1000


for name, loss in (("torch", torch_loss), ("fused", fused_loss)):
    saved = megabytes_saved_for_backward(loss)
    fastest = min(milliseconds(loss) for _ in range(ROUNDS))
    print(f"{name}: loss {loss():.4f}, {saved:.1f} MB saved for backward, {fastest:.1f} ms")
