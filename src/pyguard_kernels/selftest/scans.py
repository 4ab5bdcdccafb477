"""The checks: each width of element, flat and strided, alone and in lists, clean and failing."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from pyguard_kernels.checks import check_finite, check_index, check_probability
from pyguard_kernels.runtime.kinds import FLOATS, INTEGERS, dtype_name
from pyguard_kernels.selftest.expect import Case, enough_to_fill, expect_failure, spoiled_places

_BYTES = 50_000  # a few of the CUDA kernels' tiles
View = Callable[[Tensor], Tensor]


class _Check(NamedTuple):
    name: str
    call: Callable[[Tensor], object]
    valid: tuple[float, ...]
    bad: tuple[float, ...]


_BOOL = _Check("check_index", lambda t: check_index(t, 1), (0,), (1,))
_PLAIN = _Check("check_index", lambda t: check_index(t, 19), (0, 7, 18), (19, 127))
_IGNORING = _Check(
    "check_index, ignore_index",
    lambda t: check_index(t, 19, ignore_index=100),
    (0, 7, 18, 100),
    (19, 99, 101),
)
_NEGATIVE = _Check(
    "check_index, allow_negative",
    lambda t: check_index(t, 19, allow_negative=True),
    (-19, -1, 0, 18),
    (-20, 19),
)
_WHOLE = _IGNORING._replace(bad=(2.5, 19, -1, math.nan))
_FINITE = _Check("check_finite", check_finite, (-6e4, 0, 0.5, 6e4), (math.nan, math.inf, -math.inf))
_PROBABILITY = _Check(
    "check_probability", check_probability, (-0.0, 0, 0.5, 1), (1.125, -0.125, math.nan)
)


def _unaligned(buffer: Tensor) -> Tensor:
    return buffer[1:-2]


def _permuted(buffer: Tensor) -> Tensor:
    return buffer[: len(buffer) // 77 * 77].view(-1, 7, 11).permute(2, 0, 1)


def _cropped(buffer: Tensor) -> Tensor:
    return _permuted(buffer)[1::2, :, 2:]


def _drawn(values: tuple[float, ...], count: int) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)[torch.randint(len(values), (count,))]


def _scan(
    check: _Check, dtype: torch.dtype, view: View, device: torch.device, large: bool = False
) -> None:
    count = enough_to_fill(device) if large else _BYTES // dtype.itemsize
    # What lies around the view is bad, so that a stray read shows.
    bad = _drawn(check.bad, count)
    clean = bad.clone()
    view(clean).copy_(view(_drawn(check.valid, count)))
    check.call(view(clean.to(dtype).to(device)))
    for is_bad in spoiled_places(view(clean).shape):
        spoiled = clean.clone()
        view(spoiled).copy_(view(bad).where(is_bad, view(clean)))
        t = view(spoiled.to(dtype).to(device))
        expect_failure(partial(check.call, t), "tensor", view(spoiled), is_bad)


def _cases(pairs: list[tuple[_Check, torch.dtype]], view: View) -> Iterator[Case]:
    for check, dtype in pairs:
        yield Case(f"{check.name}, {dtype_name(dtype)}", partial(_scan, check, dtype, view))


_OF_INTEGERS = [
    (_BOOL, torch.bool),
    *((check, dtype) for dtype in INTEGERS if dtype != torch.bool for check in (_PLAIN, _IGNORING)),
    *((_NEGATIVE, dtype) for dtype in INTEGERS if dtype.is_signed),
]
_OF_FLOATS = [(check, dtype) for dtype in FLOATS for check in (_FINITE, _PROBABILITY)]
_OF_WHOLE_FLOATS = [(_WHOLE, dtype) for dtype in FLOATS]


def integers() -> Iterator[Case]:
    return _cases(_OF_INTEGERS, _unaligned)


def floats() -> Iterator[Case]:
    return _cases(_OF_FLOATS, _unaligned)


def whole_floats() -> Iterator[Case]:
    return _cases(_OF_WHOLE_FLOATS, _unaligned)


def strided() -> Iterator[Case]:
    return _cases(_OF_INTEGERS + _OF_FLOATS + _OF_WHOLE_FLOATS, _cropped)


def large() -> Iterator[Case]:
    yield Case("uint8", partial(_scan, _IGNORING, torch.uint8, _unaligned, large=True))
    yield Case("float32, permuted", partial(_scan, _FINITE, torch.float32, _permuted, large=True))


def _list(spoiled: int, view: View, device: torch.device) -> None:
    """More tensors than one launch takes. Of two bad ones, the first must be named."""
    sizes = [20_000 if index % 50 == 0 else 80 + 3 * index for index in range(120)]
    tensors = [torch.randn(size).to(FLOATS[i % 4]).to(device) for i, size in enumerate(sizes)]
    tensors[spoiled] = view(tensors[spoiled])
    check_finite(tensors)
    tensors[spoiled + 2][0] = math.nan
    for is_bad in spoiled_places(tensors[spoiled].shape)[:2]:
        tensors[spoiled].zero_().masked_fill_(is_bad.to(device), math.inf)
        values = tensors[spoiled].cpu()
        expect_failure(partial(check_finite, tensors), f"tensor[{spoiled}]", values, is_bad)


def lists() -> Iterator[Case]:
    for spoiled, view in (0, _unaligned), (50, _permuted), (95, _unaligned), (101, _cropped):
        yield Case(f"entry {spoiled} is bad", partial(_list, spoiled, view))
