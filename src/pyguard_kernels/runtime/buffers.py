"""Copies of the buffers that a forward pass may update, to put back if its batch fails.

Batch norm moves its statistics without a trace in their version, so every buffer is copied.
"""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from pyguard_kernels.runtime import kinds, shards, torch_private

# Beyond this size, what is not a float of 16 bits or more is a mask or a quantized weight.
_LARGEST_COUNTER = 2**16

_serials = itertools.count()


class Buffer(NamedTuple):
    tensor: Tensor
    table: Any = None  # its module's, by name. Not the module, which a copy must not keep alive.
    name: str = ""
    is_persistent: bool = True


def buffers_in(root: Module) -> list[Buffer]:
    found, seen, unvisited = [], {None, root}, [root]
    for module in unvisited:  # a third of the time of `root.modules()`
        if table := torch_private.buffers_of(module):
            transient = torch_private.transient_buffers_of(module)
            for name, t in table.items():
                if t is not None:
                    found.append(Buffer(t, table, name, name not in transient))
        for child in torch_private.children_of(module).values():
            if child not in seen:
                seen.add(child)
                unvisited.append(child)
    return found


def _is_finite(t: Tensor) -> bool:
    return bool(t.isfinite().all())


class _Copy:
    """Some buffers at one moment, in one launch or so for each dtype."""

    @torch.no_grad()
    def __init__(self, buffers: Iterable[Buffer]) -> None:
        self.serial = next(_serials)
        groups: dict[Any, list[tuple[Buffer, Tensor]]] = defaultdict(list)
        for buffer in buffers:
            t = buffer.tensor if type(buffer.tensor) is Tensor else shards.local(buffer.tensor)
            is_dense = type(t) is Tensor and t.layout is torch.strided and not t.is_nested
            is_counter = t.dtype in kinds.INTEGERS and is_dense and t.numel() <= _LARGEST_COUNTER
            if is_dense and (t.dtype in kinds.FLOATS or is_counter) and not t.is_meta:
                groups[t.device, t.dtype].append((buffer, t))
        self._groups = []
        for group in groups.values():
            rows = [t if t.dim() == 1 else t.reshape(-1) for _, t in group]
            flat = torch.cat(rows, out=rows[0].new_empty(0))  # autocast leaves an `out=` form alone
            self._groups.append((group, [t.shape for _, t in group], flat))

    def _saved(self) -> Iterable[tuple[Buffer, Tensor, Tensor]]:
        for group, shapes, flat in self._groups:
            pieces = flat.split([shape.numel() for shape in shapes])
            for (buffer, t), shape, piece in zip(group, shapes, pieces, strict=True):
                if t.shape == shape:  # an observer sizes its buffers in its first call
                    yield buffer, t, piece.view(shape)

    def holds_any(self, ids: set[int]) -> bool:
        return any(id(buffer.tensor) in ids for group, _, _ in self._groups for buffer, _ in group)

    def floats(self) -> Iterable[Tensor]:
        """The buffers as their modules have them now."""
        for group, _, flat in self._groups:
            if flat.is_floating_point():
                yield from (_latest(buffer) for buffer, _ in group)

    def had_finite(self, latest: Tensor) -> bool:
        return any(_latest(b) is latest and _is_finite(saved) for b, _, saved in self._saved())

    def has_turned_nonfinite(self) -> bool:
        now = ((_successor(buffer), t, saved) for buffer, t, saved in self._saved())
        return any(
            not _is_finite(t if new is None else new) and _is_finite(saved) for new, t, saved in now
        )

    @torch.inference_mode()
    def restore(self) -> None:
        for buffer, t, saved in self._saved():
            if not torch.equal(t, saved):
                t.data.copy_(saved)  # a graph that has yet to run backward may have saved `t`
            new = _successor(buffer)
            # One that is not saved may be a cache, which its module's other attributes describe.
            if new is not None and (buffer.is_persistent or not _is_finite(new)):
                buffer.table[buffer.name] = buffer.tensor


def _successor(buffer: Buffer) -> Tensor | None:
    """The like tensor that the module has since assigned in the buffer's place."""
    old, table = buffer.tensor, buffer.table
    new = table[buffer.name] if table is not None and buffer.name in table else None
    if new is None or new is old or type(new) is not Tensor:
        return None
    return new if (new.shape, new.dtype, new.device) == (old.shape, old.dtype, old.device) else None


def _latest(buffer: Buffer) -> Tensor:
    new = _successor(buffer)
    return buffer.tensor if new is None else new


class Span:
    """The modules that some stretch of training has called, with their buffers as it found them."""

    def __init__(self) -> None:
        self.copies: weakref.WeakKeyDictionary[Any, _Copy] = weakref.WeakKeyDictionary()
        self.is_over = False

    def modules(self) -> list[Module]:
        return [called for called in self.copies if isinstance(called, Module)]

    def restore(self) -> None:
        """Where copies overlap, the earliest has the last word."""
        for copy in sorted(self.copies.values(), key=lambda copy: -copy.serial):
            copy.restore()

    def has_turned_nonfinite(self) -> bool:
        return any(copy.has_turned_nonfinite() for copy in self.copies.values())


class Snapshots:
    """One thread's: of its latest micro-batch, and of all since its last optimizer step."""

    def __init__(self) -> None:
        self.batch, self.step = Span(), Span()

    def take(self, called: object, buffers: Callable[[], Iterable[Buffer]]) -> None:
        """`called` is a module or a compiled graph that is about to run."""
        if self.batch.is_over:
            self.batch = Span()
        if called not in self.batch.copies:
            self.batch.copies[called] = copy = _Copy(buffers())
            self.step.copies.setdefault(called, copy)

    def forget(self, module: Module) -> None:
        """Its buffers are being given new values on purpose."""
        ids = {id(buffer.tensor) for buffer in buffers_in(module)}
        for copies in self.batch.copies, self.step.copies:
            for called in [called for called, copy in copies.items() if copy.holds_any(ids)]:
                del copies[called]
