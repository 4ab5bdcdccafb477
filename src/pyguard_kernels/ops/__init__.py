"""Checked versions of `torch.nn.functional`'s losses and lookups, and of segmentation's."""

from pyguard_kernels.ops.binary_cross_entropy import (
    safe_binary_cross_entropy,
    safe_binary_cross_entropy_with_logits,
)
from pyguard_kernels.ops.cross_entropy import safe_cross_entropy, safe_nll_loss
from pyguard_kernels.ops.dice import OverlapSums, overlap_sums, safe_dice_loss
from pyguard_kernels.ops.focal import safe_sigmoid_focal_loss
from pyguard_kernels.ops.lookups import safe_embedding, safe_one_hot
from pyguard_kernels.ops.metrics import confusion_matrix, iou

__all__ = [
    "OverlapSums",
    "confusion_matrix",
    "iou",
    "overlap_sums",
    "safe_binary_cross_entropy",
    "safe_binary_cross_entropy_with_logits",
    "safe_cross_entropy",
    "safe_dice_loss",
    "safe_embedding",
    "safe_nll_loss",
    "safe_one_hot",
    "safe_sigmoid_focal_loss",
]
