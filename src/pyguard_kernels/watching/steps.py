"""Checks the result of one op, and remembers where the tensors that may be bad came from.

A bad result is no failure yet, since the program may discard it. It only leaves a mark on its
memory, which views share. On CUDA a result is marked until its verdict says that it is clean.
"""

import math
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor
from torch.nn import Module, Parameter

from pyguard_kernels.diagnosis.evidence import FINITE, RANGE, Facts, Rule, Where
from pyguard_kernels.guarding.readable import is_readable
from pyguard_kernels.runtime import kinds, torch_private
from pyguard_kernels.runtime.failures import explained
from pyguard_kernels.runtime.pending import settle
from pyguard_kernels.runtime.reading import scan
from pyguard_kernels.runtime.site import Site, record_site
from pyguard_kernels.runtime.verdicts import is_captured, is_in_flight, verdict_of

IS_FINITE = Rule(FINITE, 0, 0, None, "watch", "result")
_IS_FINITE_OR_MASKED = Rule(RANGE, -math.inf, sys.float_info.max, None, "watch", "result")

# Describing a tensor is far slower than passing it, so a -Inf that keeps coming is let through.
_MASK_AFTER = 3
MOST_BYTES = 512 << 20  # of operands that are kept for a message that may never be needed
_LONGEST_CHAIN = 32  # of ops that pass one NaN on. Later ones point straight to its start.
_MOST_MARKS = 8

Sources: TypeAlias = tuple["Step", ...]
Place: TypeAlias = tuple[weakref.ref[Module], weakref.ref[Module]]  # a model, and a module of it

marks: weakref.WeakKeyDictionary[Any, Sources] = weakref.WeakKeyDictionary()  # by storage
_minus_infs: Counter[Any] = Counter()


class Given(NamedTuple):
    """One tensor among an op's arguments."""

    key: int | str
    suffix: str  # its place within that argument
    tensor: Tensor | None  # None if it was not kept
    version: int
    sources: Sources

    def unchanged(self) -> Tensor | None:
        t = self.tensor
        return t if t is not None and _version(t) == self.version else None


class Arguments:
    """What an op was called with, for as long as a message may need it."""

    kept_bytes = 0

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], result: Tensor) -> None:
        self._bytes, self.count = 0, len(args)
        self.tensors: list[Given] = []
        self.others: dict[int | str, object] = {}
        written = result.untyped_storage()
        given: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
        for key, value in given:
            if value is None or isinstance(value, (int, float, str)):
                self.others[key] = value
            for suffix, t in tensors_in(value) if key != "out" else ():
                size = 0 if isinstance(t, Parameter) else t.untyped_storage().nbytes()
                is_kept = t.untyped_storage() is not written
                is_kept &= Arguments.kept_bytes + self._bytes + size <= MOST_BYTES
                self._bytes += size * is_kept
                # With its graph it would form a cycle through the nodes, which nothing collects.
                kept = None if not is_kept else t if t.grad_fn is None else t.detach()
                self.tensors.append(Given(key, suffix, kept, _version(t), sources_of(t)))
        Arguments.kept_bytes += self._bytes

    def __del__(self) -> None:
        type(self).kept_bytes -= self._bytes


class Step:
    """One call of an op, or of a module that cannot be seen into."""

    function: Callable[..., Any] | None = None
    arguments: Arguments | None = None
    sources: Sources = ()  # the marks on its operands
    facts: Facts | None = None
    shortcut: "Step | None" = None  # an earlier step, whose NaN or Inf this one only passes on
    entry = ""  # for no op, but the name of an input as the model gets it
    first_node = 0  # the autograd nodes from this number on are its own
    depth = 0
    is_pending = False
    is_mask = False  # it may hold -Inf, which was not looked for
    is_compiled = False
    is_half = False  # so its gradients overflow easily
    is_singular = False  # its arguments are kept until the backward pass
    is_after_model = False
    is_excused = False  # the program has selected from its result
    is_reported = False

    def __init__(self, op: str, site: Site, place: Place | None) -> None:
        self.op, self.site, self.place = op, site, place

    @property
    def has_nan(self) -> bool:
        return self.facts is not None and self.facts.nan > 0

    @property
    def has_inf(self) -> bool:
        return self.is_mask or (self.facts is not None and self.facts.count > self.facts.nan)

    @property
    def may_be_bad(self) -> bool:
        return self.is_pending or self.is_mask or self.facts is not None

    def check(self, result: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.is_mask = bool(_minus_infs) and _minus_infs[self._line()] >= _MASK_AFTER
        rule = _IS_FINITE_OR_MASKED if self.is_mask else IS_FINITE
        outcome = scan(result, rule)
        if outcome is None and not (self.is_singular or self.is_mask or marks):
            return
        if outcome is not None or self.is_singular:
            self.arguments = Arguments(args, kwargs, result)
            self.site = record_site(3, with_modules=False)
        if outcome is not None or self.is_mask:
            self.sources = sources_in((args, kwargs))
            self.is_after_model = bool(self.place) or any(s.is_after_model for s in self.sources)
        if is_in_flight(outcome) or is_captured(outcome):
            self.is_pending = True
            settle(outcome, (explained(rule, _Awaited(self).note),))
        elif facts := verdict_of(outcome):
            self.note(facts)
        else:
            self.sources = ()
        mark(result, (self,) if self.may_be_bad else ())

    def note(self, facts: Facts) -> None:
        """Verdicts come in the order of the ops, so those of its sources are known."""
        self.facts, self.is_pending = facts, False
        if facts.negative_inf == facts.count:
            _minus_infs[self._line()] += 1
        self.sources = tuple(source for source in self.sources if source.may_be_bad)
        self.depth = 1 + max((source.depth for source in self.sources), default=0)
        same = (s for s in self.sources if (s.has_nan if facts.nan else s.has_inf))
        if self.depth > _LONGEST_CHAIN and not self.entry and (source := next(same, None)):
            self.shortcut = source.shortcut or source
            self.sources, self.arguments = (self.shortcut,), None

    def note_clean(self) -> None:
        self.is_pending, self.sources = False, ()
        if not self.is_singular:
            self.arguments = None

    def _line(self) -> Any:
        return self.op, self.entry, *self.site[:1]


class _Awaited:
    """Nothing is called for a clean verdict. Its check is dropped, and this with it."""

    def __init__(self, step: Step) -> None:
        self._step = step

    def note(self, rule: Rule, facts: Facts, where: Where) -> None:
        self._step.note(facts)

    def __del__(self) -> None:
        if self._step.facts is None:
            self._step.note_clean()


def forget_everything() -> None:
    marks.clear()
    _minus_infs.clear()


def is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in kinds.FLOATS and is_readable(value)


def tensors_in(value: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """Each with a name such as "output[0]"."""
    if isinstance(value, Tensor):
        if is_readable(value):
            yield name, value
    elif isinstance(value, (tuple, list)):
        for index, item in enumerate(value):
            yield from tensors_in(item, f"{name}[{index}]")
    elif value is None or isinstance(value, (int, float, str)):
        pass
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from tensors_in(item, f"{name}[{key!r}]")
    elif is_dataclass(value) and not isinstance(value, type):
        for field in fields(value):
            yield from tensors_in(getattr(value, field.name, None), f"{name}.{field.name}")


def floats_in(value: Any, name: str = "") -> list[tuple[str, Tensor]]:
    return [(own, t) for own, t in tensors_in(value, name) if t.dtype in kinds.FLOATS]


def sources_of(t: Tensor) -> Sources:
    found = marks.get(t.untyped_storage(), ()) if marks else ()
    return tuple(step for step in found if step.may_be_bad)


def sources_in(value: Any) -> Sources:
    if not marks:
        return ()
    return tuple(dict.fromkeys(step for _, t in tensors_in(value) for step in sources_of(t)))


def mark(t: Tensor, sources: Sources) -> None:
    if not sources and not marks:
        return
    storage = t.untyped_storage()
    if t.nbytes < storage.nbytes():  # the rest of that memory is as it was
        sources = tuple(dict.fromkeys((*sources_of(t), *sources)))
    if len(sources) > _MOST_MARKS:
        sources = tuple(sorted(sources, key=lambda step: not step.has_nan)[:_MOST_MARKS])
    if sources:
        marks[storage] = sources
    else:
        marks.pop(storage, None)


def _version(t: Tensor) -> int:
    return -1 if t.is_inference() else int(torch_private.version_of(t))
