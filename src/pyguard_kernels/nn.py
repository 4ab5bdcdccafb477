"""Torch's loss and embedding modules, with the `safe_*` functions inside.

Each but `DiceLoss` is a subclass of torch's module of the same name, with the same arguments and
the same `state_dict`. So you can swap one in and still load your checkpoints.

>>> embedding = pg.nn.Embedding(10, 4)
>>> embedding.load_state_dict(torch.nn.Embedding(10, 4).state_dict())
<All keys matched successfully>
"""

from typing import Any

import torch
from torch import Tensor

from pyguard_kernels import ops

__all__ = ["BCELoss", "BCEWithLogitsLoss", "CrossEntropyLoss", "DiceLoss", "Embedding", "NLLLoss"]

_DICE_DEFAULTS = ops.safe_dice_loss.__kwdefaults__ or {}


class _MayAllowNonfinite:
    def __init__(self, *args: Any, allow_nonfinite: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.allow_nonfinite = allow_nonfinite


class CrossEntropyLoss(_MayAllowNonfinite, torch.nn.CrossEntropyLoss):
    """`torch.nn.CrossEntropyLoss`, fused, and with a clear error for a bad label or a NaN.

    It takes torch's arguments, and the keywords `allow_nonfinite`, `upsample` and `align_corners`
    of `safe_cross_entropy`.

    >>> criterion = pg.nn.CrossEntropyLoss(ignore_index=255)
    >>> criterion(torch.zeros(2, 3), torch.tensor([0, 255]))
    tensor(1.0986)
    >>> criterion(torch.zeros(2, 3), torch.tensor([0, 3]))
    Traceback (most recent call last):
    pyguard_kernels.GuardError: cross_entropy: 1 of 2 target values is not a class in 0..2
    ...
    """

    upsample = align_corners = False  # for a module that was pickled without them

    def __init__(
        self, *args: Any, upsample: bool = False, align_corners: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.upsample, self.align_corners = upsample, align_corners

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return ops.safe_cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            allow_nonfinite=self.allow_nonfinite,
            upsample=self.upsample,
            align_corners=self.align_corners,
        )


class DiceLoss(torch.nn.Module):
    """The Dice loss of logits against a mask, with a cross entropy added if you ask.

    It takes the keywords of `safe_dice_loss`, and keeps them as attributes. `weight` is a buffer,
    so it moves with the module.

    >>> criterion = pg.nn.DiceLoss(cross_entropy=1.0, include_background=False)
    >>> criterion(torch.zeros(1, 2, 2, 2), torch.tensor([[[0, 0], [1, 1]]]))
    tensor(1.1931)
    """

    weight: Tensor | None

    def __init__(
        self,
        *,
        activation: str = "softmax",
        cross_entropy: float = 0.0,
        weight: Tensor | None = None,
        ignore_index: int | None = -100,
        include_background: bool = True,
        batch: bool = False,
        squared: bool = False,
        smooth: float = 1e-5,
        upsample: bool = False,
        align_corners: bool = False,
    ) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.activation, self.cross_entropy = activation, cross_entropy
        self.ignore_index, self.include_background = ignore_index, include_background
        self.batch, self.squared, self.smooth = batch, squared, smooth
        self.upsample, self.align_corners = upsample, align_corners

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        options = {name: getattr(self, name) for name in _DICE_DEFAULTS}
        return ops.safe_dice_loss(input, target, **options)

    def extra_repr(self) -> str:
        return ", ".join(
            f"{name}={getattr(self, name)!r}"
            for name, default in _DICE_DEFAULTS.items()
            if name != "weight" and getattr(self, name) != default
        )


class NLLLoss(torch.nn.NLLLoss):
    """`torch.nn.NLLLoss`, with a clear error for a bad label. It calls `safe_nll_loss`.

    >>> log_probabilities = torch.zeros(2, 3).log_softmax(1)
    >>> pg.nn.NLLLoss()(log_probabilities, torch.tensor([0, 2]))
    tensor(1.0986)
    >>> pg.nn.NLLLoss()(log_probabilities, torch.tensor([0, 3]))
    Traceback (most recent call last):
    pyguard_kernels.GuardError: nll_loss: 1 of 2 target values is not a class in 0..2
    ...
    """

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return ops.safe_nll_loss(
            input, target, self.weight, ignore_index=self.ignore_index, reduction=self.reduction
        )


class BCELoss(_MayAllowNonfinite, torch.nn.BCELoss):
    """`torch.nn.BCELoss`, fused, and with a clear error for a value outside [0, 1].

    It takes torch's arguments, and the keyword `allow_nonfinite` of `safe_binary_cross_entropy`.

    >>> pg.nn.BCELoss()(torch.tensor([0.5, 0.5]), torch.tensor([0, 1]))
    tensor(0.6931)
    >>> pg.nn.BCELoss()(torch.tensor([0.5, 2.0]), torch.tensor([0, 1]))
    Traceback (most recent call last):
    pyguard_kernels.GuardError: binary_cross_entropy: 1 of 2 input values is not in [0, 1]
    ...
    """

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return ops.safe_binary_cross_entropy(
            input,
            target,
            self.weight,
            reduction=self.reduction,
            allow_nonfinite=self.allow_nonfinite,
        )


class BCEWithLogitsLoss(_MayAllowNonfinite, torch.nn.BCEWithLogitsLoss):
    """`torch.nn.BCEWithLogitsLoss`, fused, and with a clear error for a bad target or a NaN.

    It takes torch's arguments, and the keyword `allow_nonfinite` of
    `safe_binary_cross_entropy_with_logits`.

    >>> criterion = pg.nn.BCEWithLogitsLoss(pos_weight=torch.tensor(2.0), reduction="none")
    >>> criterion(torch.zeros(2), torch.tensor([0, 1]))
    tensor([0.6931, 1.3863])
    """

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return ops.safe_binary_cross_entropy_with_logits(
            input,
            target,
            self.weight,
            reduction=self.reduction,
            pos_weight=self.pos_weight,
            allow_nonfinite=self.allow_nonfinite,
        )


class Embedding(torch.nn.Embedding):
    """`torch.nn.Embedding`, with a clear error for an id that has no row.

    It takes torch's arguments, and calls `safe_embedding`.

    >>> embedding = pg.nn.Embedding(10, 4)
    >>> embedding(torch.tensor([[0, 9]])).shape
    torch.Size([1, 2, 4])
    >>> embedding(torch.tensor([[0, 10]]))
    Traceback (most recent call last):
    pyguard_kernels.GuardError: embedding: 1 of 2 input values is not a row in 0..9
    ...
    """

    def forward(self, input: Tensor) -> Tensor:
        return ops.safe_embedding(
            input,
            self.weight,
            self.padding_idx,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.sparse,
        )
