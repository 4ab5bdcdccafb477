"""The extension built from csrc/python/."""

from collections.abc import Callable, Sequence
from types import NotImplementedType
from typing import Any, TypeAlias

from torch import Tensor

_RawFacts: TypeAlias = dict[str, Any]  # the fields of diagnosis.evidence.Facts
_Ticket: TypeAlias = int  # names a CUDA launch; negative if it was captured in a graph
_Result: TypeAlias = _RawFacts | _Ticket | None  # None when clean

cuda_version: str | None
cuda_architectures: str

class Unserved(RuntimeError): ...
class TooManyDims(ValueError): ...

def usable_isas() -> list[str]: ...
def current_isa() -> str: ...
def select_isa(name: str) -> None: ...
def threads() -> int: ...
def fail_at_exit() -> None: ...

# An exact Tensor or Parameter, with no tracer, mode or torch.func transform active.
def is_plain(t: object, /) -> bool: ...
def holds_labels(t: object, n: object, ignore_index: object, /) -> bool: ...
def scan(t: object, rule: tuple[Any, ...], /) -> _Result | NotImplementedType: ...
def scan_finite_list(tensors: tuple[object, ...], results: list[_RawFacts | _Ticket]) -> bool: ...

# A scan of int64 CUDA labels that also fills `labels` (contiguous int64; ignore_index for each bad
# one) and `poison` (one float32; NaN if one was bad, else -0.0). It declines any other target.
def stand_in_labels(
    target: Tensor, rule: tuple[Any, ...], labels: Tensor, poison: Tensor, /
) -> _Ticket | NotImplementedType: ...

# Tickets. `take` waits; the others do not.
def has_arrived(ticket: _Ticket) -> bool: ...
def take(ticket: _Ticket) -> _RawFacts | None: ...
def is_capturing() -> bool: ...
def wait_for_replays() -> None: ...

# (ticket, first failure, how many replays failed, whether the graph is gone)
def take_replayed() -> Sequence[tuple[_Ticket, _RawFacts | None, int, bool]]: ...

# The losses fill tensors that the caller allocates. On CUDA they ask `borrow` for so many
# float64 values to work in.
class Unreadable(ValueError): ...

saved_header_size: int  # `saved` holds this many values, and two for each position

_Borrow: TypeAlias = Callable[[int], Tensor]

def prepare_output(tensor: Tensor, /) -> None:
    """Asks for huge pages under a fresh CPU tensor that torch is about to fill."""

def cross_entropy_forward(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    rule: tuple[Any, ...],
    label_smoothing: float,
    reduction: int,
    allow_nonfinite: bool,
    saved: Tensor,
    loss: Tensor,
    borrow: _Borrow,
    /,
) -> _Result: ...
def cross_entropy_backward(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    rule: tuple[Any, ...],
    label_smoothing: float,
    reduction: int,
    saved: Tensor,
    upstream: Tensor,
    gradient: Tensor,
    /,
) -> _Result: ...  # a failure means that the logits are no longer the forward pass's

# `scoring` is an ops.fused_segmentation.Scoring, and `saved` holds the header alone.
def segmentation_forward(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    scoring: tuple[Any, ...],
    saved: Tensor,
    loss: Tensor,
    sums: Tensor | None,
    counts: Tensor | None,
    early_gradient: Tensor | None,
    borrow: _Borrow,
    /,
) -> _Result: ...
def segmentation_backward(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    scoring: tuple[Any, ...],
    saved: Tensor,
    upstream: Tensor,
    of_sums: Tensor | None,
    gradient: Tensor,
    borrow: _Borrow,
    /,
) -> _Result: ...

# `operands` is (input, target, weight, extra), all of one shape, and `term` an ops.pointwise.Term.
# With class ids, `ids` is the target as it was given, and `extra` numbers the classes.
def pointwise_forward(
    operands: tuple[Tensor | None, ...],
    term: tuple[Any, ...],
    ids: Tensor | None,
    reduction: int,
    allow_nonfinite: bool,
    counted: Tensor | None,
    loss: Tensor,
    borrow: _Borrow,
    /,
) -> _Result: ...
def pointwise_backward(
    operands: tuple[Tensor | None, ...],
    term: tuple[Any, ...],
    ids: Tensor | None,
    reduction: int,
    counted: Tensor | None,
    upstream: Tensor,
    gradient: Tensor,
    /,
) -> None: ...
