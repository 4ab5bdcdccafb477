"""A class loss's mean over no weight, for the routes that run torch's op.

As in the fused kernel it is NaN, with a warning and a zero gradient. Torch gives that gradient when
every label is ignored, and NaN when the labels' class weights sum to 0.
"""

from torch import Tensor

from pyguard_kernels.diagnosis.evidence import WEIGHTLESS, WHOLE, Rule
from pyguard_kernels.ops.fusing import real_dtype
from pyguard_kernels.runtime import shards
from pyguard_kernels.runtime.dispatch import enforce


def weights_of(labels: Tensor, weight: Tensor, ignore_index: int) -> Tensor:
    """The class weight of each valid int64 label, and 0 for one that is ignored."""
    is_ignored = labels == ignore_index
    weights: Tensor = shards.whole(weight).detach().to(real_dtype(weight.dtype))
    looked_up = weights.index_select(0, labels.masked_fill(is_ignored, 0).flatten())
    return looked_up.view(labels.shape).masked_fill(is_ignored, 0)


def ignored_if_weightless(labels: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    """Valid int64 labels, all ignored if their weights sum to 0. The device decides."""
    if weight is None:
        return labels
    own = shards.local(labels)  # torch takes the mean of each shard
    is_weightless = weights_of(own, weight, ignore_index).sum() == 0
    counted: Tensor = shards.placed_like(own.masked_fill(is_weightless, ignore_index), labels)
    return counted


def warn_if_empty(
    op: str, labels: Tensor, counted: Tensor, ignore_index: int, is_bad: Tensor | None
) -> None:
    """`counted` is what `ignored_if_weightless` made of `labels`.

    `is_bad` marks stand-ins. A batch with one has failed, and needs no warning too.
    """
    own = shards.local(labels)
    finding = (own == ignore_index).all() * own.numel()
    if counted is not labels:
        finding = finding.masked_fill((shards.local(counted) != own).any(), WEIGHTLESS)
    if is_bad is not None:
        finding = finding.masked_fill(shards.local(is_bad).any(), 0)
    name = shards.name_of(labels, "target")
    enforce(finding, Rule(WHOLE, 0, 0, None, op, name, "mean", str(int(ignore_index))))
