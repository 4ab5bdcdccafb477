"""What the loss will make of a stored value: the mapping, the classes and the ignored values."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from pyguard_kernels.diagnosis.evidence import WHOLE, Facts, Number, Role, Rule
from pyguard_kernels.diagnosis.hints.ids import TORCH_IGNORE, VOID
from pyguard_kernels.runtime import arguments
from pyguard_kernels.runtime.reading import find_offenders
from pyguard_kernels.scanning.values import Array, array_of, as_key, is_among

_LARGEST_CLASS = 2**31 - 1  # when the number of classes is not given


@dataclass(frozen=True)
class Settings:
    num_classes: int | None = None
    ignore_index: tuple[Number, ...] = ()  # whole numbers, and perhaps NaN
    reduce_zero_label: bool = False
    mapping: Mapping[int, int] = field(default_factory=dict)
    name: str = "labels"
    role: Role = "class"

    @property
    def remaps(self) -> bool:
        return self.reduce_zero_label or bool(self.mapping)

    def ignoring(self, *values: Number) -> "Settings":
        return replace(self, ignore_index=tuple(dict.fromkeys((*self.ignore_index, *values))))

    def remap(self, stored: Array) -> Array:
        if not self.remaps:
            return stored
        fits = stored.dtype.kind != "f" and stored.max(initial=0) < 2**63
        labels = stored.astype(np.int64 if fits else np.float64)
        if self.reduce_zero_label:
            lowered = np.where(is_among(labels, (VOID, *self.ignore_index)), labels, labels - 1)
            labels = np.where(labels == 0, VOID, lowered)
        if self.mapping:
            olds, news = np.array(sorted(self.mapping.items()), labels.dtype).T
            places = np.searchsorted(olds, labels).clip(max=len(olds) - 1)
            labels = np.where(olds[places] == labels, news[places], labels)
        return labels

    def judge(self, labels: Array) -> Facts | None:
        """The kernels' verdict on mapped labels. Those that are let through count as class 0."""
        if self.let_through:  # a kernel takes only one such value
            labels = np.where(is_among(labels, self.let_through), labels.dtype.type(0), labels)
        return find_offenders(labels, self._bounds)

    def rejects(self, value: Number) -> bool:
        return value not in self.let_through and bool(
            find_offenders(array_of([value]), self._bounds)
        )

    @cached_property
    def let_through(self) -> tuple[Number, ...]:
        return (*self.ignore_index, *(() if self.num_classes else (-1, TORCH_IGNORE)))

    @cached_property
    def _bounds(self) -> Rule:
        return self.rule._replace(ignore_index=None)

    @property
    def rule(self) -> Rule:
        high = _LARGEST_CLASS if self.num_classes is None else self.num_classes - 1
        # A rule has room for one ignored value, and 255 is the one that hints reason about.
        ignored = sorted(self.ignore_index, key=lambda value: value != VOID)
        first = next((value for value in ignored if isinstance(value, int)), None)
        others = [str(value) for value in ignored if value != first]
        origin = f"also ignoring {', '.join(others)}" if others else ""
        return Rule(WHOLE, 0, high, first, "scan", self.name, self.role, origin)

    def as_keywords(self) -> dict[str, Any]:
        """The arguments of `scan` that differ from its defaults."""
        keywords = {
            "num_classes": self.num_classes,
            "ignore_index": list(self.ignore_index),
            "reduce_zero_label": self.reduce_zero_label,
            "mapping": dict(self.mapping),
        }
        return {name: value for name, value in keywords.items() if value}


def positive(value: Any, name: str) -> int:
    number: int = arguments.integer(value, "scan", name)
    if number < 1:
        raise ValueError(f"scan: {name} must be at least 1, and is {number}")
    return number


def _ignorable(value: Any) -> Number:
    """Float masks mark "no data" with NaN, or with a whole number such as -3.4e38."""
    if isinstance(value, (float, np.floating)):
        key = as_key(float(value))
        if key is math.nan or isinstance(key, int):
            return key
    number: int = arguments.integer(value, "scan", "ignore_index")
    return number


def validated(
    num_classes: Any, ignore_index: Any, reduce_zero_label: bool, mapping: Any, target: Any = None
) -> Settings:
    if ignore_index is None:
        ignore_index = ()
    elif not isinstance(ignore_index, Iterable) or getattr(ignore_index, "ndim", 1) == 0:
        ignore_index = (ignore_index,)
    ignored = list(map(_ignorable, ignore_index))
    if reduce_zero_label and not ignored:
        ignored = [VOID]
    if not isinstance(mapping, Mapping | None):
        raise TypeError(f"scan: mapping must be a dict, not {type(mapping).__name__}")
    name = target if isinstance(target, str) else "labels"
    return Settings(
        None if num_classes is None else positive(num_classes, "num_classes"),
        tuple(dict.fromkeys(ignored)),
        bool(reduce_zero_label),
        {
            arguments.integer(old, "scan", "a key of mapping"): arguments.integer(
                new, "scan", "a value of mapping"
            )
            for old, new in (mapping or {}).items()
        },
        name,
        "row" if name.endswith("input_ids") else "class",
    )
