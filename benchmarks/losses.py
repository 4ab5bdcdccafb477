"""The checked losses, forward and backward, beside torch's unchecked ones."""

import importlib
import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F

import pyguard_kernels as pg
from benchmarks.harness import COPY, Case, beside_a_copy, bytes_of, label

ROUNDS, ROUND_SECONDS = 7, 0.03
Loss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def both_ways(
    loss: Loss, x: torch.Tensor, target: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    value = loss(x, target)
    return value.detach(), torch.autograd.grad(value, x)[0]


def bytes_both_ways(x: torch.Tensor, target: torch.Tensor) -> int:
    """Each direction reads the input and the target, and backward writes the gradient.

    Logits under an ignored label need not be read. What a kernel saves for its backward pass is its
    own choice, and so is not counted.
    """
    counted = 1.0 if target.shape == x.shape else (target != -100).double().mean().item()
    return 2 * (round(bytes_of(x) * counted) + bytes_of(target)) + x.nbytes


def loss_case(
    name: str,
    ours: Loss,
    peers: dict[str, Loss],
    x: torch.Tensor,
    target: torch.Tensor,
    goals: dict[str, float],
) -> Case:
    x.requires_grad_()
    # Ours is held to torch in float32: torch's own 16-bit results are too rough to compare with.
    wide_target = target.float() if target.is_floating_point() else target
    expected = both_ways(
        next(iter(peers.values())), x.detach().float().requires_grad_(), wide_target
    )
    for mine, theirs in zip(both_ways(ours, x, target), expected, strict=True):
        error = (mine.float() - theirs.to(x.dtype)).norm()
        assert error <= max(torch.finfo(x.dtype).eps, 1e-4) * theirs.norm(), name
    calls = {peer: partial(both_ways, loss, x, target) for peer, loss in peers.items()}
    case = Case(name, partial(both_ways, ours, x, target), calls, bytes_both_ways(x, target), goals)
    return beside_a_copy(replace(case, queueing=tuple(peers)), "cuda") if x.is_cuda else case


def compiled(loss: Loss) -> Loss:
    torch.compiler.reset()
    return torch.compile(lambda x, target: loss(x, target), dynamic=False)


def installed_gpu_peers() -> dict[str, Loss]:
    """Liger overwrites the logits with their gradient, so it runs on values that drift."""
    peers = {}
    if importlib.util.find_spec("liger_kernel"):
        peers["Liger"] = importlib.import_module(
            "liger_kernel.transformers"
        ).LigerCrossEntropyLoss()
    if importlib.util.find_spec("quack"):
        peers["quack"] = importlib.import_module("quack").cross_entropy
    return peers


def cross_entropy(
    device: str,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    layout: str,
    goals: dict[str, float],
    name: str,
) -> Case:
    x = torch.randn(shape, dtype=dtype, device=device)
    if layout:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    labels = torch.randint(0, shape[1], x[:, 0].shape, device=device)
    peers: dict[str, Loss] = {"eager": F.cross_entropy, "compiled": compiled(F.cross_entropy)}
    if device == "cuda" and len(shape) == 2 and shape[1] > 1000:
        peers |= installed_gpu_peers()
    return loss_case(name, pg.safe_cross_entropy, peers, x, labels, goals)


def binary(device: str, function: str, dtype: torch.dtype, name: str) -> Case:
    shape = (64 if device == "cuda" else 8, 16 // dtype.itemsize, 1024, 512)
    x = (torch.rand(shape, device=device) * 0.98 + 0.01).to(dtype)
    peers = {"eager": getattr(F, function), "compiled": compiled(getattr(F, function))}
    share = 0.8 if dtype == torch.float32 else 0.6
    goals = {"eager": 2.0, COPY: share} if device == "cuda" else {"eager": 3.0}
    return loss_case(
        name, getattr(pg, f"safe_{function}"), peers, x, torch.rand_like(x).round(), goals
    )


SPATIAL = [
    ((8, 2, 1024, 1024), ""),
    ((4, 19, 512, 512), ""),
    ((2, 150, 256, 256), ""),
    ((4, 21, 513, 513), ""),
    ((2, 14, 96, 96, 96), ""),
    ((8, 2, 1024, 1024), " channels-last"),
    ((4, 19, 512, 512), " channels-last"),
    ((2, 150, 256, 256), " channels-last"),
]
ROWS = [(20000, 1000), (640, 32000), (400, 50257), (160, 128256)]


def cases(device: str) -> Iterator[tuple[str, Callable[[str], Case]]]:
    gpu = device == "cuda"
    spatial = {"eager": 3, "compiled": 1.3, COPY: 0.8} if gpu else {"eager": 6, "compiled": 2.5}
    rows = {"eager": 2.5, "compiled": 1.0} if gpu else {"eager": 4, "compiled": 2}
    work = [
        ((32, 10), torch.float32, "", {"eager": 0.8}),
        ((256, 1000), torch.float32, "", {"eager": 1} if gpu else {"eager": 1.5, "compiled": 1.5}),
    ]
    for dtype in torch.float32, torch.bfloat16:
        scale = 4 // dtype.itemsize * (4 if gpu else 1)  # at least 64 MB in either dtype
        work += [((n * scale, *rest), dtype, layout, spatial) for (n, *rest), layout in SPATIAL]
        work += [((n * scale, classes), dtype, "", rows) for n, classes in ROWS]
    if gpu:
        work.append(((8192, 128256), torch.bfloat16, "", rows))
    for shape, dtype, layout, goals in work:
        yield (
            f"cross_entropy, {label(dtype)} {shape}{layout}",
            partial(cross_entropy, device, shape, dtype, layout, goals),
        )
    for function in "binary_cross_entropy", "binary_cross_entropy_with_logits":
        for dtype in torch.float32, torch.bfloat16:
            yield (
                f"{function}, {label(dtype)}, {512 if gpu else 64} MB",
                partial(binary, device, function, dtype),
            )
