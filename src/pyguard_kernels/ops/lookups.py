"""`safe_embedding` and `safe_one_hot`."""

import torch
from torch import Tensor

from pyguard_kernels.diagnosis.evidence import WHOLE, Rule
from pyguard_kernels.ops import stand_ins
from pyguard_kernels.runtime import arguments, backend, kinds, shards
from pyguard_kernels.runtime.casts import refuse_dtype, torch_dtype
from pyguard_kernels.runtime.dispatch import enforce_with_verdict


def _require_ids(ids: Tensor, rule: Rule) -> None:
    if ids.is_floating_point():
        refuse_dtype(ids, [torch.int64], rule.op, rule.name, rule)


def safe_embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """Checks the ids, and then computes `F.embedding`.

    The arguments and the result are torch's, and the ids may have any integer dtype. An id that is
    not a row of `weight` raises `GuardError`.

    >>> table = torch.tensor([[0.0, 1.0], [2.0, 3.0], [4.0, 5.0]])
    >>> pg.safe_embedding(torch.tensor([2]), table)
    tensor([[4., 5.]])
    >>> pg.safe_embedding(torch.tensor([0, 3]), table)
    Traceback (most recent call last):
    pyguard_kernels.GuardError: embedding: 1 of 2 input values is not a row in 0..2
    ...
    """
    kinds.require_tensor(input, "embedding", "input")
    if not isinstance(weight, Tensor):
        raise TypeError(f"embedding: weight must be a tensor, not {type(weight).__name__}")
    if weight.dim() != 2:
        raise ValueError(f"embedding: weight must be 2-D, and has shape {tuple(weight.shape)}")
    rows = kinds.size_of(weight, 0)
    origin = kinds.describe_size("the table has {} rows", rows)
    rule = Rule(WHOLE, 0, rows - 1, None, "embedding", "input", "row", origin)
    _require_ids(input, rule)
    # max_norm rewrites rows in place, and an empty table has no row to stand in.
    must_wait = max_norm is not None or rows == 0
    ids, is_clean = enforce_with_verdict(input, rule, must_wait)
    if ids.dtype not in (torch.int64, torch.int32):
        ids = ids.long()
    if not is_clean:
        ids = stand_ins.clamped(ids, 0, rows - 1)
        if must_wait and not kinds.is_tracing() and not backend.native.is_capturing():
            max_norm = None  # the failure is known, and held for other ranks
    return torch.nn.functional.embedding(
        ids, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
    )


def safe_one_hot(
    tensor: Tensor,
    num_classes: int = -1,
    *,
    ignore_index: int | None = None,
    dim: int = -1,
    dtype: torch.dtype = torch.int64,
) -> Tensor:
    """Checks the labels, and then computes `F.one_hot`.

    The labels may have any integer dtype. One that equals `ignore_index` gives all zeros, and any
    other that is not a class raises `GuardError`. The result is contiguous, has the given `dtype`,
    and has the classes in dimension `dim`. So `dim=1` turns masks into (N, C, H, W).

    >>> pg.safe_one_hot(torch.tensor([2, 255]), 3, ignore_index=255)
    tensor([[0, 0, 1],
            [0, 0, 0]])
    >>> pg.safe_one_hot(torch.zeros(2, 8, 8, dtype=torch.uint8), 3, dim=1).shape
    torch.Size([2, 3, 8, 8])
    """
    op = "one_hot"
    kinds.require_tensor(tensor, op, "input")
    num_classes, dim = (
        arguments.integer(num_classes, op, "num_classes"),
        arguments.integer(dim, op, "dim"),
    )
    dtype = torch_dtype(dtype, op, "dtype")
    if ignore_index is not None:
        ignore_index = arguments.integer(ignore_index, op, "ignore_index")
    if not -tensor.dim() - 1 <= dim <= tensor.dim():
        raise ValueError(f"{op}: dim must be in {-tensor.dim() - 1}..{tensor.dim()}, and is {dim}")
    if num_classes == -1:
        num_classes = _classes_in(tensor, ignore_index)
    elif num_classes < 1:
        raise ValueError(f"{op}: num_classes must be positive or -1, and is {num_classes}")
    rule = Rule(WHOLE, 0, num_classes - 1, ignore_index, op, "input", "class")
    _require_ids(tensor, rule)
    labels, is_clean = enforce_with_verdict(tensor, rule)
    if kinds.is_dtensor(labels):
        return _one_hot_by_comparison(labels.long(), num_classes, ignore_index, dim).to(dtype)

    labels = labels.long().unsqueeze(dim)
    shape = list(labels.shape)
    shape[dim] = num_classes
    result: Tensor = labels.new_zeros(shape, dtype=dtype)
    if is_clean and ignore_index is None:
        return result.scatter_(dim, labels, 1)
    places = stand_ins.clamped(labels, 0, num_classes - 1)
    is_class = places == labels
    if ignore_index is not None:
        is_class &= labels != ignore_index
    return result.scatter_(dim, places, is_class.to(dtype))


def _one_hot_by_comparison(
    labels: Tensor, classes: int, ignore_index: int | None, dim: int
) -> Tensor:
    """Slower than a scatter, but it leaves a DTensor sharded as it was."""
    labels = labels.unsqueeze(dim)
    shape = [1] * labels.dim()
    shape[dim] = classes
    ids = shards.replicated_beside(torch.arange(classes, device=labels.device).view(shape), labels)
    is_class: Tensor = labels == ids
    return (is_class if ignore_index is None else is_class & (ids != ignore_index)).contiguous()


def _classes_in(tensor: Tensor, ignore_index: int | None) -> int:
    if tensor.numel() == 0:
        raise ValueError("one_hot: num_classes cannot be inferred from an empty tensor")
    labels = tensor.long()
    if ignore_index is not None:
        labels = labels.masked_fill(labels == ignore_index, 0)
    return max(int(shards.reduced(labels.max())), 0) + 1
