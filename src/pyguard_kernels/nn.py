"""Torch's modules with the `safe_*` functions inside. Arguments and `state_dict` are the same."""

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
    """`safe_dice_loss`, with its keyword arguments as attributes. `weight` is a buffer."""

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
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return ops.safe_nll_loss(
            input, target, self.weight, ignore_index=self.ignore_index, reduction=self.reduction
        )


class BCELoss(_MayAllowNonfinite, torch.nn.BCELoss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return ops.safe_binary_cross_entropy(
            input,
            target,
            self.weight,
            reduction=self.reduction,
            allow_nonfinite=self.allow_nonfinite,
        )


class BCEWithLogitsLoss(_MayAllowNonfinite, torch.nn.BCEWithLogitsLoss):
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
