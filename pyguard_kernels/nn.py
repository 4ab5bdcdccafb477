"""Torch's modules with the `safe_*` functions inside. Arguments and `state_dict` are the same."""

from typing import Any

import torch
from torch import Tensor

from pyguard_kernels import ops

__all__ = ["BCELoss", "BCEWithLogitsLoss", "CrossEntropyLoss", "DiceLoss", "Embedding", "NLLLoss"]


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
    """`safe_dice_loss` with its keyword arguments, of which `weight` is a buffer."""

    weight: Tensor | None

    def __init__(self, *, weight: Tensor | None = None, **options: Any) -> None:
        super().__init__()
        if unknown := options.keys() - (ops.safe_dice_loss.__kwdefaults__ or {}).keys():
            raise TypeError(f"DiceLoss has no option {min(unknown)!r}")
        self.register_buffer("weight", weight)
        self.options = options

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return ops.safe_dice_loss(input, target, weight=self.weight, **self.options)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.options.items())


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
