"""The kernels that consume a mask, with logits in place and resized, and their failures."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pyguard_kernels import ops
from pyguard_kernels.ops.masks import resized
from pyguard_kernels.runtime.kinds import FLOATS, dtype_name
from pyguard_kernels.selftest.expect import (
    Case,
    Family,
    enough_to_fill,
    expect_equal,
    expect_failure,
    spoiled_places,
)
from pyguard_kernels.selftest.losses import VOID, Layout, compare


class Scene(NamedTuple):
    logits: Layout
    sizes: tuple[int, ...] = ()  # of the mask, if they are not the logits'
    align_corners: bool = False

    @property
    def options(self) -> dict[str, Any]:
        resizing = {"upsample": bool(self.sizes), "align_corners": self.align_corners}
        return {"ignore_index": VOID, **resizing}

    @property
    def classes(self) -> int:
        return self.logits.shape[1]

    def draw_logits(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self.logits.place((3 * torch.randn(self.logits.shape)).to(dtype), device)

    def draw_labels(self, with_void: bool = True) -> Tensor:
        shape = self.logits.shape
        labels = torch.randint(self.classes, (shape[0], *(self.sizes or shape[2:])))
        if with_void:
            labels.view(-1)[1::7] = VOID
        return labels

    def full_size(self, logits: Tensor) -> Tensor:
        return resized(logits, self.sizes, self.align_corners) if self.sizes else logits

    def planes(self, labels: Tensor) -> Tensor:
        return torch.stack([labels == c for c in range(self.classes)], 1).double()


def _channels_last(t: Tensor) -> Tensor:
    return t.movedim(-1, 1)


IN_PLACE = {
    "3 classes": Scene(Layout((2, 3, 24, 56))),
    "64 classes, odd size": Scene(Layout((2, 64, 7, 19))),
    "65 classes, channels-last": Scene(Layout((2, 7, 19, 65), _channels_last)),
    "14 classes, a cropped volume": Scene(Layout((2, 14, 5, 7, 12), lambda t: t[..., 1:, 3:])),
}
# Each weight of these is a multiple of 1/8, so that whole logits are resized with no rounding.
EVEN_RESIZES = {
    "2 classes, x4": Scene(Layout((2, 2, 11, 35)), (44, 140)),
    "70 classes, x4, channels-last": Scene(Layout((1, 5, 6, 70), _channels_last), (20, 24)),
    "21 classes, corners aligned": Scene(Layout((2, 21, 5, 9)), (17, 33), True),
    "4 classes, a volume, x2": Scene(Layout((2, 4, 3, 5, 6)), (6, 10, 12)),
}
RESIZES = EVEN_RESIZES | {
    "7 classes, uneven": Scene(Layout((2, 7, 9, 12), lambda t: t[..., 1:, 3:]), (5, 61)),
    "9 classes, an uneven volume": Scene(Layout((1, 9, 3, 4, 5)), (7, 9, 16), True),
}

Run = Callable[[Scene, torch.dtype, torch.device], None]


def in_every_dtype(run: Run, scenes: dict[str, Scene]) -> Family:
    return lambda: (
        Case(f"{name}, {dtype_name(dtype)}", partial(run, scene, dtype))
        for (name, scene), dtype in itertools.product(scenes.items(), FLOATS)
    )


def cross_entropy(scene: Scene, dtype: torch.dtype, device: torch.device) -> None:
    """A reduced loss of 32 bits or more has its gradient from the forward pass. Others do not."""

    def torchs(logits: Tensor, labels: Tensor, **options: Any) -> Tensor:
        return F.cross_entropy(scene.full_size(logits), labels, ignore_index=VOID, **options)

    ours = partial(ops.safe_cross_entropy, **scene.options)
    holds = partial(compare, ours, torchs, scene.draw_logits(dtype, device))
    labels, weight = scene.draw_labels().to(device), (torch.rand(scene.classes) + 0.5).to(device)
    holds(labels)
    for reduction in "mean", "none":
        holds(labels.to(torch.int8), weight=weight, label_smoothing=0.1, reduction=reduction)


def _exact_overlap(
    scene: Scene, logits: Tensor, target: Tensor, activation: str, weight: Tensor
) -> ops.OverlapSums:
    x = scene.full_size(logits)
    is_dense = target.dim() == x.dim()
    counted = (target if is_dense else target.unsqueeze(1)) != VOID
    y = (target if is_dense else scene.planes(target)) * counted
    if activation == "softmax":
        p, loss = x.softmax(1), F.cross_entropy(x, target.long(), weight, ignore_index=VOID)
    else:
        weight = weight.view(-1, *[1] * (x.dim() - 2))
        terms = F.binary_cross_entropy_with_logits(x, y, weight, reduction="none")
        p, loss = x.sigmoid(), terms[counted.expand_as(x)].mean()
    i, p, q, y = ((part * counted).flatten(2).sum(2) for part in (p * y, p, p * p, y))
    return ops.OverlapSums(i, p, q, y, loss)


def overlap(activation: str, scene: Scene, dtype: torch.dtype, device: torch.device) -> None:
    logits, labels = scene.draw_logits(dtype, device), scene.draw_labels()
    weight = (torch.rand(scene.classes) + 0.5).to(device)

    def holds(part: Callable[[ops.OverlapSums], Tensor], target: Tensor) -> None:
        compare(
            lambda x, y, **options: part(ops.overlap_sums(x, y, **scene.options, **options)),
            lambda x, y, **options: part(_exact_overlap(scene, x, y, **options)),
            logits,
            target.to(device),
            activation=activation,
            weight=weight,
        )

    targets = [labels, labels.float()]
    if activation == "sigmoid":
        soft = torch.rand(scene.planes(labels).shape)
        targets[1] = soft.masked_fill(soft < 0.1, VOID)
    for target in targets:
        holds(lambda sums: torch.stack(sums[:4]), target)
        holds(lambda sums: sums.cross_entropy, target)


def focal(scene: Scene, dtype: torch.dtype, device: torch.device) -> None:
    def torchs(x: Tensor, target: Tensor, alpha: float, gamma: float, reduction: str) -> Tensor:
        is_dense = target.shape == x.shape
        counted = ((target if is_dense else target.unsqueeze(1)) != VOID).expand_as(x)
        y = target if is_dense else scene.planes(target)
        terms = F.binary_cross_entropy_with_logits(x, y, reduction="none") * counted
        terms = terms * torch.lerp(x.sigmoid(), (-x).sigmoid(), y * counted) ** gamma
        terms = terms * (alpha * y + (1 - alpha) * (1 - y) if alpha >= 0 else 1)
        return terms if reduction == "none" else terms[counted].mean()

    ours = partial(ops.safe_sigmoid_focal_loss, ignore_index=VOID)
    logits = scene.draw_logits(dtype, device)
    for target in torch.rand(logits.shape).to(dtype), scene.draw_labels():
        holds = partial(compare, ours, torchs, logits, target.to(device))
        holds(alpha=0.25, gamma=2, reduction="mean")
        holds(alpha=-1, gamma=1.5, reduction="none")


def _expect_counts(matrix: Tensor, labels: Tensor, predicted: Tensor) -> None:
    cells = (labels * len(matrix) + predicted)[labels != VOID]
    exact = cells.bincount(minlength=matrix.numel()).view_as(matrix)
    expect_equal("the first wrong cell", (matrix.cpu() != exact).nonzero()[:1].tolist(), [])


def confusion(scene: Scene, dtype: torch.dtype, device: torch.device) -> None:
    """The logits are whole and few, so ties abound."""
    logits, labels = torch.randint(-8, 8, scene.logits.shape).to(dtype), scene.draw_labels()
    predicted = scene.full_size(logits.double()).argmax(1)
    count = partial(ops.confusion_matrix, target=labels.to(device), num_classes=scene.classes)
    _expect_counts(count(scene.logits.place(logits, device), **scene.options), labels, predicted)
    of_ids = {torch.float32: torch.int64, torch.float16: torch.uint8}.get(dtype, dtype)
    _expect_counts(count(predicted.to(device, of_ids), ignore_index=VOID), labels, predicted)


def _failures(op: Callable[..., object], scene: Scene, device: torch.device) -> None:
    logits, labels = torch.randn(scene.logits.shape), scene.draw_labels(with_void=False)
    is_focal = op is ops.safe_sigmoid_focal_loss
    input, target = ("inputs", "targets") if is_focal else ("input", "target")

    def call(logits: Tensor, labels: Tensor) -> Callable[[], object]:
        options = {} if is_focal else scene.options
        return partial(op, scene.logits.place(logits, device), labels.to(device), **options)

    for is_bad in spoiled_places(labels.shape):
        for bad in labels.masked_fill(is_bad, scene.classes), labels.where(~is_bad, 0.5):
            expect_failure(call(logits, bad), target, bad, is_bad)
    for is_bad in spoiled_places(logits.shape):
        bad = logits.masked_fill(is_bad, math.nan)
        expect_failure(call(bad, labels), input, bad, is_bad)


def _dense_failures(scene: Scene, device: torch.device) -> None:
    logits = scene.draw_logits(torch.float32, device)
    planes = scene.planes(scene.draw_labels()).to(torch.uint8)
    for is_bad in spoiled_places(planes.shape):
        bad = planes.masked_fill(is_bad, 255)
        operands = logits, bad.to(device)
        dice = partial(ops.safe_dice_loss, *operands, activation="sigmoid", **scene.options)
        expect_failure(dice, "target", bad, is_bad)
        if not scene.sizes:
            expect_failure(partial(ops.safe_sigmoid_focal_loss, *operands), "targets", bad, is_bad)


def _id_failures(scene: Scene, device: torch.device) -> None:
    labels = scene.draw_labels(with_void=False)
    for is_bad in spoiled_places(labels.shape):
        bad = labels.masked_fill(is_bad, scene.classes)
        count = partial(ops.confusion_matrix, bad.to(device), labels.to(device), scene.classes)
        expect_failure(count, "input", bad, is_bad)


def failures() -> Iterator[Case]:
    either: dict[str, Callable[..., object]] = {
        "softmax Dice": ops.safe_dice_loss,
        "sigmoid Dice": partial(ops.safe_dice_loss, activation="sigmoid"),
        "confusion matrix": ops.confusion_matrix,
    }
    for name, scene in (IN_PLACE | EVEN_RESIZES).items():
        own = ops.safe_cross_entropy if scene.sizes else ops.safe_sigmoid_focal_loss
        for what, op in (either | {own.__name__: own}).items():
            yield Case(f"{what}, {name}", partial(_failures, op, scene))
        yield Case(f"a dense target, {name}", partial(_dense_failures, scene))
        yield Case(f"predicted ids, {name}", partial(_id_failures, scene))


def _large(run: Run, factor: int, device: torch.device) -> None:
    rows = enough_to_fill(device) // 4096 // factor
    sizes = (rows * factor, 1024) if factor > 1 else ()
    run(Scene(Layout((2, 2, rows, 1024 // factor)), sizes), torch.float32, device)


def large() -> Iterator[Case]:
    yield Case("resized cross entropy", partial(_large, cross_entropy, 4))
    yield Case("overlap sums", partial(_large, partial(overlap, "softmax"), 1))
    yield Case("confusion matrix", partial(_large, confusion, 1))
