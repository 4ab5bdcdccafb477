"""DTensors as the plain tensors that this rank holds. Any other tensor passes through unchanged.

Only `whole` and `reduced` communicate. The rest is safe in a branch that some ranks do not take.
"""

from typing import Any

from torch import Tensor

from pyguard_kernels.runtime import torch_private
from pyguard_kernels.runtime.kinds import is_dtensor


def local(t: Any) -> Any:
    return t.to_local() if is_dtensor(t) else t


def whole(t: Any) -> Any:
    return t.full_tensor() if is_dtensor(t) else t


def name_of(t: Any, name: str) -> str:
    """What a message calls this rank's part of `t`."""
    if is_dtensor(t) and not all(p.is_replicate() or p.is_partial() for p in t.placements):
        return f"{name} (local shard)"
    return name


def is_replicated(t: Any) -> bool:
    return is_dtensor(t) and all(p.is_replicate() for p in t.placements)


def is_gathered(result: Any, source: Any) -> bool:
    """Whether ranks that hold different parts of `source` hold the same part of `result`."""
    if not is_dtensor(result) or not is_dtensor(source):
        return False
    pairs = zip(result.placements, source.placements, strict=True)
    return any(ours.is_replicate() and theirs.is_shard() for ours, theirs in pairs)


def placed_like(piece: Tensor, t: Any) -> Any:
    """`piece` as this rank's part of a tensor that is shaped and placed as `t` is."""
    if not is_dtensor(t):
        return piece
    return type(t).from_local(piece, t.device_mesh, t.placements, shape=t.shape, stride=t.stride())


def replicated_beside(plain: Tensor, t: Any) -> Any:
    """`plain`, which every rank has, in a form that an op can take together with `t`."""
    if not is_dtensor(t) or is_dtensor(plain):
        return plain
    return type(t).from_local(plain, t.device_mesh)


def reduced(t: Any) -> Any:
    """`t` with any pending reduction done, since until then a rank holds no value of it."""
    if not is_dtensor(t) or not any(p.is_partial() for p in t.placements):
        return t
    from torch.distributed.tensor import Replicate

    for placement in t.placements:
        torch_private.allow_one_more_reduction(placement)
    return t.redistribute(placements=[Replicate() if p.is_partial() else p for p in t.placements])
