"""Torch's modules with the `safe_*` functions inside. Arguments and `state_dict` are the same."""

from typing import Any

import torch
from torch import Tensor

from pyguard_kernels import ops

__all__ = ["BCELoss", "BCEWithLogitsLoss", "CrossEntropyLoss", "Embedding", "NLLLoss"]


class _MayAllowNonfinite:
    def __init__(self, *args: Any, allow_nonfinite: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.allow_nonfinite = allow_nonfinite


class CrossEntropyLoss(_MayAllowNonfinite, torch.nn.CrossEntropyLoss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return ops.safe_cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            allow_nonfinite=self.allow_nonfinite,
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
