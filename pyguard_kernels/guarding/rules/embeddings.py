"""Lookups in a table of rows."""

from functools import partial
from typing import Any

from torch import Tensor

from pyguard_kernels.diagnosis.structure import explain_offsets
from pyguard_kernels.guarding.call import INDEX_DTYPES, Call
from pyguard_kernels.guarding.rules.segments import misplaced, rising


def _rows(call: Call, ids: Tensor, rows: int, wraps: bool = False) -> Tensor:
    origin = f"weight has {rows} rows" + ("; max_norm's pass counts back too" if wraps else "")
    return call.ids(ids, -rows if wraps else 0, rows - 1, "input", "row", origin)


def embedding(call: Call, weight: Tensor, ids: Tensor, *rest: Any, **options: Any) -> Any:
    if weight.dim() == 2 and weight.shape[1]:
        ids = _rows(call, ids, weight.shape[0])
    return call.run(weight, ids, *rest, **options)


def embedding_backward(call: Call, gradient: Tensor, ids: Tensor, rows: int, *rest: Any) -> Any:
    return call.run(gradient, _rows(call, ids, rows), rows, *rest)


def renorm(call: Call, weight: Tensor, ids: Tensor, *rest: Any) -> Any:
    if weight.dim() == 2:
        ids = _rows(call, ids, weight.shape[0], wraps=True)
    return call.run(weight, ids, *rest)


def embedding_bag(
    call: Call, weight: Tensor, ids: Tensor, offsets: Tensor, *rest: Any, **options: Any
) -> Any:
    fits = weight.dim() == 2 and ids.dim() == offsets.dim() == 1 and offsets.dtype in INDEX_DTYPES
    if fits and len(offsets):
        count = len(ids)
        bad = misplaced(offsets, count)
        bad[0] = offsets[0] != 0
        explain = partial(explain_offsets, count, "ids", starts_at_zero=True)
        if not call.accepts_where(bad, offsets, "offsets", explain):
            offsets = rising(offsets.masked_fill(bad, 0), count)
        ids = _rows(call, _as_written(ids, len(offsets)), weight.shape[0]).reshape(-1)
    return call.run(weight, ids, offsets, *rest, **options)


def _as_written(ids: Tensor, bags: int) -> Tensor:
    """`F.embedding_bag` flattens a 2-D input, which has a bag in each row."""
    base = ids._base
    is_flattened = base is not None and base.dim() == 2 and base.numel() == len(ids)
    return ids.view(bags, -1) if is_flattened and len(base) == bags else ids  # type: ignore[arg-type]
