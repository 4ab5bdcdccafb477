"""Class weights for logits whose classes are sharded.

The backward pass of torch's `loss_parallel` looks up the weight of an ignored label, and asserts.
Stand-ins are ignored labels, so the weights are applied here, to the unweighted terms.
"""

from typing import Any

from torch import Tensor

from pyguard_kernels.ops.empty_means import weights_of
from pyguard_kernels.ops.stand_ins import poisoned
from pyguard_kernels.runtime import kinds, shards


def may_be_loss_parallel(input: Any, reduction: str) -> bool:
    """Whether the classes are sharded, with a reduction that `loss_parallel` takes."""
    if not kinds.is_dtensor(input) or (reduction == "mean" and input.device_mesh.ndim > 1):
        return False
    return any(p.is_shard(int(input.dim() > 1)) for p in input.placements)


def weighted(
    terms: Tensor, labels: Tensor, weight: Tensor, ignore_index: int, reduction: str
) -> Tensor:
    own = weights_of(shards.local(labels), weight, ignore_index)
    weights: Tensor = shards.replicated_beside(shards.placed_like(own, labels), terms)
    loss = terms * weights
    if reduction == "sum":
        loss = loss.sum()
    elif reduction == "mean":
        total = shards.reduced(weights.sum())
        loss = poisoned(loss.sum() / total.masked_fill(total == 0, 1), total == 0, reduction)
    return loss.to(terms.dtype)
