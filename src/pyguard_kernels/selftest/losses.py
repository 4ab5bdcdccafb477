"""The fused losses, forward, backward and failing, on inputs that select each of their kernels."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pyguard_kernels import ops
from pyguard_kernels.runtime.kinds import FLOATS, dtype_name
from pyguard_kernels.selftest.expect import (
    Case,
    Mismatch,
    enough_to_fill,
    expect_close,
    expect_failure,
    spoiled_places,
)

Loss = Callable[..., Tensor]
VOID = -1


class Layout(NamedTuple):
    stored: tuple[int, ...]
    view: Callable[[Tensor], Tensor] = lambda t: t

    def place(self, values: Tensor, device: torch.device) -> Tensor:
        """`values` in this layout. Floats lie among NaNs, so that a stray read shows."""
        filler = math.nan if values.is_floating_point() else 1
        buffer = torch.full(self.stored, filler, dtype=values.dtype, device=device)
        return self.view(buffer).copy_(values)

    @property
    def shape(self) -> torch.Size:
        return self.view(torch.empty(self.stored, device="meta")).shape


FEW_PLANES = {
    **{f"{classes} classes": Layout((2, classes, 24, 56)) for classes in (2, 3, 4)},
    "2 classes, odd size": Layout((2, 2, 23, 29)),
}
PLANES = {
    "19 classes": Layout((2, 19, 24, 40)),
    "19 classes, odd size": Layout((2, 19, 23, 29)),
    "150 classes": Layout((1, 150, 8, 16)),
    "cropped": Layout((2, 7, 21, 25), lambda t: t[..., 1:-2, 3:]),
    "transposed rows": Layout((37, 203), lambda t: t.T),
}
SHORT_ROWS = {
    "7 classes": Layout((1031, 7)),
    "101 classes": Layout((203, 101)),
    "channels-last": Layout((2, 13, 29, 19), lambda t: t.movedim(-1, 1)),
}
ROWS = {
    "24 classes": Layout((203, 24)),
    "1,031 classes": Layout((19, 1031)),
    "4,104 classes": Layout((129, 4104)),
    "50,257 classes": Layout((3, 50_257)),
    "sliced classes": Layout((19, 310), lambda t: t[:, 3:304]),
}


def _is_fused(node: Any) -> bool:
    if node is None or isinstance(node, torch.autograd.function.BackwardCFunction):
        return node is not None
    return any(_is_fused(earlier) for earlier, _ in node.next_functions)


def compare(ours: Loss, torchs: Loss, input: Tensor, target: Tensor, **options: Any) -> None:
    """Holds a loss and its gradient to torch's, computed on the CPU in float64."""

    def widened(value: Any) -> Any:
        return value.cpu().double() if isinstance(value, Tensor) else value

    exact_input = widened(input).detach().requires_grad_()
    holds_ids = target.shape != input.shape and not target.is_floating_point()
    exact = torchs(
        exact_input,
        target.cpu().long() if holds_ids else widened(target),
        **{name: widened(value) for name, value in options.items()},
    )
    # Exact in every dtype, and large enough to keep a float16 gradient from vanishing.
    upstream = torch.randint(64, 128, exact.shape).double()
    input = input.detach().requires_grad_()
    loss = ours(input, target, **options)
    if not _is_fused(loss.grad_fn):
        raise Mismatch("the fused kernel did not run: torch's op stood in for it")
    expect_close("loss", loss.detach(), exact.detach())
    expect_close(
        "gradient",
        torch.autograd.grad(loss, input, upstream.to(loss))[0],
        torch.autograd.grad(exact, exact_input, upstream)[0],
    )


def _batch(layout: Layout, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    logits = (3 * torch.randn(layout.shape)).to(dtype)
    labels = torch.randint(logits.shape[1], logits[:, 0].shape)
    labels.view(-1)[1::7] = VOID
    return logits, labels


def _cross_entropy(layout: Layout, dtype: torch.dtype, device: torch.device) -> None:
    logits, labels = _batch(layout, dtype)
    classes = logits.shape[1]
    holds = partial(
        compare,
        ops.safe_cross_entropy,
        F.cross_entropy,
        layout.place(logits, device),
        ignore_index=VOID,
    )
    holds(labels.to(device))
    holds(
        labels.to(device, torch.int8 if classes < 128 else torch.int32),
        weight=(torch.rand(classes) + 0.5).to(device),
        label_smoothing=0.1,
        reduction="none",
    )


def cross_entropy(layouts: dict[str, Layout]) -> Iterator[Case]:
    for (name, layout), dtype in itertools.product(layouts.items(), FLOATS):
        yield Case(f"{name}, {dtype_name(dtype)}", partial(_cross_entropy, layout, dtype))


def _cross_entropy_failures(layout: Layout, device: torch.device) -> None:
    logits, labels = _batch(layout, torch.float32)
    labels.clamp_(min=0)

    def call(logits: Tensor, labels: Tensor) -> Callable[[], Tensor]:
        return partial(ops.safe_cross_entropy, layout.place(logits, device), labels.to(device))

    for is_bad in spoiled_places(labels.shape):
        spoiled = labels.masked_fill(is_bad, logits.shape[1])
        expect_failure(call(logits, spoiled), "target", spoiled, is_bad)
        # A report names one logit for each position whose loss is not finite.
        spoiled = logits.clone()
        spoiled[:, -1].masked_fill_(is_bad, math.nan)
        expect_failure(call(spoiled, labels), "input", spoiled, spoiled.isnan())


def cross_entropy_failures() -> Iterator[Case]:
    for name, layout in (FEW_PLANES | PLANES | SHORT_ROWS | ROWS).items():
        yield Case(name, partial(_cross_entropy_failures, layout))


_FLAT = Layout((37, 139))
_UNALIGNED = Layout((37 * 139 + 1,), lambda t: t[1:].view(37, 139))
_TRANSPOSED = Layout((139, 37), lambda t: t.T)
_CROPPED = Layout((37, 145), lambda t: t[:, 2:-4])


class _Binary(NamedTuple):
    name: str
    ours: Loss
    torchs: Loss
    draw: Callable[[torch.Size], Tensor]
    bad_input: float
    weights: tuple[str, ...]


_BINARIES = (
    _Binary(
        "probabilities",
        ops.safe_binary_cross_entropy,
        F.binary_cross_entropy,
        lambda shape: torch.rand(shape) * 0.96 + 0.02,
        1.5,
        ("weight",),
    ),
    _Binary(
        "logits",
        ops.safe_binary_cross_entropy_with_logits,
        F.binary_cross_entropy_with_logits,
        lambda shape: 3 * torch.randn(shape),
        math.nan,
        ("weight", "pos_weight"),
    ),
)


def _binary(
    loss: _Binary,
    layouts: tuple[Layout, Layout],
    dtypes: tuple[torch.dtype, torch.dtype],
    device: torch.device,
    weighted: bool = False,
) -> None:
    shape = layouts[0].shape
    input = layouts[0].place(loss.draw(shape).to(dtypes[0]), device)
    soft = torch.rand(shape)
    target = (soft if dtypes[1].is_floating_point else soft.round()).to(dtypes[1])
    target = layouts[1].place(target, device)
    weights = {name: (torch.rand(shape[-1]) + 0.5).to(input) for name in loss.weights if weighted}
    for reduction in "mean", "none":
        compare(loss.ours, loss.torchs, input, target, reduction=reduction, **weights)


def binary_flat() -> Iterator[Case]:
    for loss, dtype in itertools.product(_BINARIES, FLOATS):
        for of_target in dict.fromkeys((dtype, torch.float32, torch.uint8, torch.bool)):
            if dtype == torch.float64 and of_target == torch.float32:
                continue  # torch's rule makes that loss float32
            name = f"{loss.name}, {dtype_name(dtype)}, {dtype_name(of_target)} target"
            yield Case(name, partial(_binary, loss, (_FLAT, _FLAT), (dtype, of_target)))


def binary_general() -> Iterator[Case]:
    for loss, dtype in itertools.product(_BINARIES, FLOATS):
        name, same = f"{loss.name}, {dtype_name(dtype)}", (dtype, dtype)
        yield Case(f"{name}, unaligned", partial(_binary, loss, (_UNALIGNED, _FLAT), same))
        yield Case(
            f"{name}, strided, int64 target",
            partial(_binary, loss, (_CROPPED, _TRANSPOSED), (dtype, torch.int64)),
        )
        yield Case(f"{name}, weighted", partial(_binary, loss, (_FLAT, _FLAT), same, weighted=True))


def _binary_failures(loss: _Binary, layout: Layout, device: torch.device) -> None:
    clean = {"input": loss.draw(layout.shape), "target": torch.rand(layout.shape)}
    for name, bad in ("input", loss.bad_input), ("target", -0.5):
        for is_bad in spoiled_places(layout.shape):
            spoiled = clean | {name: clean[name].masked_fill(is_bad, bad)}
            operands = [layout.place(t, device) for t in spoiled.values()]
            expect_failure(partial(loss.ours, *operands), name, spoiled[name], is_bad)


def binary_failures() -> Iterator[Case]:
    for loss in _BINARIES:
        yield Case(f"{loss.name}, flat", partial(_binary_failures, loss, _FLAT))
        yield Case(f"{loss.name}, strided", partial(_binary_failures, loss, _CROPPED))


def _large_cross_entropy(device: torch.device) -> None:
    layout = Layout((2, 2, enough_to_fill(device) // 4096, 1024))
    _cross_entropy(layout, torch.float32, device)
    _cross_entropy_failures(layout, device)


def _large_binary(device: torch.device) -> None:
    layout = Layout((enough_to_fill(device),))
    _binary(_BINARIES[1], (layout, layout), (torch.float32, torch.uint8), device)


def large() -> Iterator[Case]:
    yield Case("cross entropy", _large_cross_entropy)
    yield Case("binary cross entropy", _large_binary)
