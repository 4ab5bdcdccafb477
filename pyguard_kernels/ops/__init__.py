"""Checked versions of `torch.nn.functional`'s losses and lookups."""

from pyguard_kernels.ops.binary_cross_entropy import (
    safe_binary_cross_entropy,
    safe_binary_cross_entropy_with_logits,
)
from pyguard_kernels.ops.cross_entropy import safe_cross_entropy, safe_nll_loss
from pyguard_kernels.ops.lookups import safe_embedding, safe_one_hot

__all__ = [
    "safe_binary_cross_entropy",
    "safe_binary_cross_entropy_with_logits",
    "safe_cross_entropy",
    "safe_embedding",
    "safe_nll_loss",
    "safe_one_hot",
]
