"""Lookups in a table of rows."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from pyguard_kernels.diagnosis.structure import explain_offsets
from pyguard_kernels.guarding.call import INDEX_DTYPES, Call, frame_running
from pyguard_kernels.guarding.rules.forms import Ids, Limits, StandIns, changed, reads
from pyguard_kernels.guarding.rules.segments import misplaced, rising
from pyguard_kernels.runtime import torch_private


def _rows(count: int) -> tuple[int, int, str]:
    return 0, count - 1, f"weight has {count} rows"


def _table(weight: Tensor, *_: Any) -> Limits:
    return _rows(weight.shape[0]) if weight.dim() == 2 and weight.shape[1] else None


embedding = Ids(1, "input", "row", _table)
embedding_backward = Ids(1, "input", "row", lambda gradient, ids, rows, *_: _rows(rows))


def bags_as_written(weight: Tensor, ids: Tensor, offsets: Tensor, *_: Any) -> dict[str, Any]:
    """`F.embedding_bag` flattens a 2-D input, which has a bag in each row."""
    base = torch_private.base_of(ids)
    if base is None or base.dim() != 2 or offsets.dim() != 1:
        return {}
    return {"sizes_of_2d": list(base.shape)}


def renorm_as_written(weight: Tensor, ids: Tensor, *_: Any) -> dict[str, Any]:
    """`F.embedding_bag` rescales rows before any op has seen its offsets."""
    if (frame := frame_running(F.embedding_bag)) is None:
        return {}
    offsets = frame.f_locals["offsets"]
    return {"bag_offsets": offsets, **bags_as_written(weight, ids, offsets)}


@reads(1, "bag_offsets")
def renorm(
    call: Call,
    weight: Tensor,
    ids: Tensor,
    *_: Any,
    bag_offsets: Tensor | None = None,
    sizes_of_2d: Sequence[int] = (),
) -> StandIns:
    """It holds ids to the range of the lookup that follows, so no row changes before the error.

    That also keeps negative ones from CUDA's kernel, which would write before the table.
    """
    if weight.dim() != 2:
        return None
    if bag_offsets is None:
        low, high, origin = _rows(len(weight))
        return changed((1, ids, call.ids(ids, low, high, "input", "row", origin)))
    call.op = "embedding_bag"
    valid_ids, valid_offsets = _bags(call, len(weight), ids, bag_offsets, sizes_of_2d)
    return changed((1, ids, valid_ids), ("bag_offsets", bag_offsets, valid_offsets))


@reads(1, 2)
def embedding_bag(
    call: Call,
    weight: Tensor,
    ids: Tensor,
    offsets: Tensor,
    *_: Any,
    sizes_of_2d: Sequence[int] = (),
) -> StandIns:
    if weight.dim() != 2:
        return None
    valid_ids, valid_offsets = _bags(call, len(weight), ids, offsets, sizes_of_2d)
    return changed((1, ids, valid_ids), (2, offsets, valid_offsets))


@reads(1, 2)
def embedding_bag_backward(
    call: Call, gradient: Tensor, ids: Tensor, offsets: Tensor, *rest: Any
) -> StandIns:
    valid_ids, valid_offsets = _bags(call, rest[3], ids, offsets)
    return changed((1, ids, valid_ids), (2, offsets, valid_offsets))


@reads(2, 3)
def per_sample_weights_backward(
    call: Call, gradient: Tensor, weight: Tensor, ids: Tensor, offsets: Tensor, *_: Any
) -> StandIns:
    valid_ids, valid_offsets = _bags(call, len(weight), ids, offsets)
    return changed((2, ids, valid_ids), (3, offsets, valid_offsets))


def _bags(
    call: Call, rows: int, ids: Tensor, offsets: Tensor, sizes_of_2d: Sequence[int] = ()
) -> tuple[Tensor, Tensor]:
    if not (ids.dim() == offsets.dim() == 1 and offsets.dtype in INDEX_DTYPES):
        return ids, offsets
    if len(offsets):
        count = len(ids)
        bad = misplaced(offsets, count)
        bad[0] = offsets[0] != 0
        explain = partial(explain_offsets, count, "ids", starts_at_zero=True)
        if not call.accepts_where(bad, offsets, "offsets", explain):
            offsets = rising(offsets.masked_fill(bad, 0), count)
    is_2d = bool(sizes_of_2d) and sizes_of_2d[0] == len(offsets) and prod(sizes_of_2d) == len(ids)
    written = ids.view(*sizes_of_2d) if is_2d else ids
    low, high, origin = _rows(rows)
    valid = call.ids(written, low, high, "input", "row", origin)
    return ids if valid is written else valid.reshape(-1), offsets
