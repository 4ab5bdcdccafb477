"""The ops that consume a mask, and a whole SegFormer step, beside what people run today."""

import importlib
import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import pyguard_kernels as pg
from benchmarks.harness import COPY, Case, beside_a_copy, fastest, label
from benchmarks.losses import Loss, compiled, loss_case

ROUNDS, ROUND_SECONDS = 5, 0.05
VOID = 255
Shape = tuple[int, ...]


def regions(device: str, classes: int, shape: Shape, void: bool = True) -> Tensor:
    """A mask of blocks that are 16 wide, since a real one has long runs of one label."""
    coarse = torch.randint(classes, (shape[0], 1, *(-(-n // 16) for n in shape[1:])), device=device)
    if void:
        coarse[torch.rand(coarse.shape, device=device) < 0.05] = VOID
    return F.interpolate(coarse.float(), shape[1:])[:, 0].long()


def resize_then_cross_entropy(x: Tensor, labels: Tensor) -> Tensor:
    logits = F.interpolate(x, labels.shape[1:], mode="bilinear")
    return F.cross_entropy(logits, labels, ignore_index=VOID)


fused_resize = partial(pg.safe_cross_entropy, ignore_index=VOID, upsample=True)


def resize(
    device: str, shape: Shape, size: int, dtype: torch.dtype, goals: dict[str, float], name: str
) -> Case:
    x = torch.randn(shape, dtype=dtype, device=device)
    labels = regions(device, shape[1], (shape[0], size, size))
    peers = {"eager": resize_then_cross_entropy, "compiled": compiled(resize_then_cross_entropy)}
    case = loss_case(name, fused_resize, peers, x, labels, goals)
    return replace(case, weighed=["eager"], budget=3 * x.nbytes + 8 * labels.numel())


def plain_dice(x: Tensor, labels: Tensor) -> Tensor:
    """With the one-hot mask as a comparison, which a compiler need not store."""
    log_p, space = x.float().log_softmax(1), tuple(range(2, x.dim()))
    classes = torch.arange(x.shape[1], device=x.device).view(-1, *[1] * len(space))
    p, y = log_p.exp(), labels == classes
    scores = (2 * (p * y).sum(space) + 1e-5) / (p.sum(space) + y.sum(space) + 1e-5)
    return 1 - scores.mean() + F.nll_loss(log_p, labels[:, 0])


def installed_dice_peers() -> dict[str, Loss]:
    peers: dict[str, Loss] = {}
    try:
        losses = importlib.import_module("monai.losses")
    except (ModuleNotFoundError, AttributeError):  # 1.6 uses a name that torch 2.16 has dropped
        pass
    else:
        peers["MONAI"] = losses.DiceCELoss(to_onehot_y=True, softmax=True)
    if importlib.util.find_spec("exacta"):
        theirs = importlib.import_module("exacta.losses").DiceCELoss()
        peers["exacta"] = lambda x, labels: theirs(x, labels[:, 0])
    return peers


def dice(device: str, shape: Shape, goals: dict[str, float], name: str) -> Case:
    x = torch.randn(shape, device=device)
    labels = regions(device, shape[1], (shape[0], *shape[2:]), void=False).unsqueeze(1)
    ours, libraries = partial(pg.safe_dice_loss, cross_entropy=1), installed_dice_peers()
    for theirs in libraries.values():
        torch.testing.assert_close(theirs(x, labels), ours(x, labels), rtol=1e-3, atol=0)
    peers = {"eager": plain_dice, **libraries, "compiled": compiled(plain_dice)}
    return loss_case(name, ours, peers, x, labels, goals)


def plain_focal(x: Tensor, y: Tensor) -> Tensor:
    """The formula of RetinaNet's paper, op by op, as libraries have it."""
    p = x.sigmoid()
    right, balance = p * y + (1 - p) * (1 - y), 0.25 * y + 0.75 * (1 - y)
    terms = F.binary_cross_entropy_with_logits(x, y, reduction="none")
    return (balance * (terms * (1 - right) ** 2)).mean()


def focal(device: str, shape: Shape, goals: dict[str, float], name: str) -> Case:
    x = torch.randn(shape, device=device)
    y = (torch.rand_like(x) < 0.1).float()
    peers = {"eager": plain_focal, "compiled": compiled(plain_focal)}
    ours = partial(pg.safe_sigmoid_focal_loss, reduction="mean")
    return loss_case(name, ours, peers, x, y, goals)


def counts_by_bincount(x: Tensor, labels: Tensor, predict: Callable[[Tensor], Tensor]) -> Tensor:
    cells = (labels * x.shape[1] + predict(x))[labels != VOID]
    return cells.bincount(minlength=x.shape[1] ** 2)


def counts_by_index_add(x: Tensor, labels: Tensor) -> Tensor:
    """No size depends on the data, so it compiles whole and waits for nothing."""
    size = x.shape[1] ** 2
    cells = (labels * x.shape[1] + x.max(1).indices).where(labels != VOID, size).flatten()
    return cells.new_zeros(size + 1).index_add_(0, cells, torch.ones_like(cells))[:size]


def confusion(device: str, shape: Shape, lead: float, name: str) -> Case:
    """`lead` is the true class's, in standard deviations."""
    labels = regions(device, shape[1], (shape[0], *shape[2:]))
    x = torch.randn(shape, device=device)
    x += lead * pg.safe_one_hot(labels, shape[1], ignore_index=VOID, dim=1, dtype=x.dtype)
    ours = partial(pg.confusion_matrix, x, labels, ignore_index=VOID)
    idioms = [
        partial(counts_by_bincount, x, labels, lambda x: x.argmax(1)),
        partial(counts_by_bincount, x, labels, lambda x: x.max(1).indices),
        partial(counts_by_index_add, x, labels),
    ]
    assert all(torch.equal(idiom(), ours().flatten()) for idiom in idioms), name
    peers = {"fastest idiom": fastest(idioms, device), "one read": fastest([x.sum, x.amax], device)}
    # With AVX2, torch 2.13 compiles this argmax wrongly, and then fails on its index.
    if device == "cuda" or torch.backends.cpu.get_cpu_capability() != "AVX2":
        peers["compiled"] = partial(compiled(counts_by_index_add), x, labels)
    case = Case(name, ours, peers, x.nbytes + labels.nbytes)
    if device == "cuda":
        return beside_a_copy(replace(case, targets={COPY: 0.8}, queueing=["compiled"]), device)
    return replace(case, targets={"fastest idiom": 7, "one read": 1 / 1.6})


def segformer(device: str, batch: int, name: str) -> Case:
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    model = SegformerForSemanticSegmentation(SegformerConfig(num_labels=150)).to(device)  # B0
    optimizer = torch.optim.AdamW(model.parameters(), lr=6e-5)
    images = torch.randn(batch, 3, 512, 512, device=device)
    labels = regions(device, 150, (batch, 512, 512))

    def its_own() -> Tensor:
        return model(images, labels=labels).loss

    def with_loss(loss: Loss) -> Tensor:
        return loss(model(images).logits, labels)

    def step(forward: Callable[[], Tensor]) -> None:
        forward().backward()
        optimizer.step()
        optimizer.zero_grad()

    ours = partial(with_loss, fused_resize)
    with torch.no_grad():
        model.eval()
        torch.testing.assert_close(ours(), its_own(), rtol=1e-3, atol=0)
    model.train()
    with_compiled_loss = partial(with_loss, compiled(resize_then_cross_entropy))
    peers = {"eager": partial(step, its_own), "compiled": partial(step, with_compiled_loss)}
    goals = {} if device == "cuda" else {"eager": 1.7}
    return Case(name, partial(step, ours), peers, 0, goals, weighed=["eager"])


def cases(device: str) -> Iterator[tuple[str, Callable[[str], Case]]]:
    gpu = device == "cuda"
    n = 8 if gpu else 2
    many = {"eager": 8, "compiled": 2} if gpu else {"eager": 25}
    few = {"eager": 4 if gpu else 12}
    resizes = [
        ((n, 150, 128, 128), 512, torch.float32, many),
        ((n, 21, 65, 65), 513, torch.float32, few),
        ((2 * n, 2, 256, 256), 1024, torch.float32, few),
    ]
    if gpu:
        resizes.append(((n, 150, 128, 128), 512, torch.bfloat16, many))
    for shape, size, dtype, goals in resizes:
        yield (
            f"resize + cross entropy, {label(dtype)} {shape} to {size}",
            partial(resize, device, shape, size, dtype, goals),
        )
    goals = {"MONAI": 4, "exacta": 1.3, "compiled": 1.3} if gpu else {"MONAI": 8, "compiled": 6}
    for classes, side in (3, 128), (14, 96), (100, 96 if gpu else 48):
        shape = (4 if gpu else 2, classes, side, side, side)
        yield f"Dice + cross entropy, {shape}", partial(dice, device, shape, goals)
    shape, goals = (n * n, 4, 1024, 512), {"eager": 4} if gpu else {"eager": 15, "compiled": 1.5}
    yield f"focal, {shape}", partial(focal, device, shape, goals)
    shape = (n * n, 19, 512, 512)
    for words, lead in ("untrained", 0), ("trained", 4):
        yield f"confusion matrix, {shape}, {words}", partial(confusion, device, shape, lead)
    yield f"SegFormer-B0 step, ({n}, 150, 512, 512)", partial(segformer, device, n)
