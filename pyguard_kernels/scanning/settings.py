"""What the loss will make of a stored value: the mapping, the classes and the ignored values."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pyguard_kernels.diagnosis.evidence import WHOLE, Number, Role, Rule
from pyguard_kernels.diagnosis.hints.ids import TORCH_IGNORE, VOID
from pyguard_kernels.runtime import arguments

_LARGEST_CLASS = 2**31 - 1  # when the number of classes is not given


@dataclass(frozen=True)
class Settings:
    num_classes: int | None = None
    ignore_index: tuple[int, ...] = ()
    reduce_zero_label: bool = False
    mapping: Mapping[int, int] = field(default_factory=dict)
    name: str = "labels"
    role: Role = "class"

    def remap(self, stored: Number) -> Number:
        value = stored
        if self.reduce_zero_label and value != VOID:
            value = VOID if value == 0 else value if value in self.ignore_index else value - 1
        return self.mapping.get(value, value) if isinstance(value, int) else value

    def rejects(self, value: Number) -> bool:
        """For a value after the mapping. Whole numbers come as ints, whatever the dtype."""
        if not isinstance(value, int):
            return True
        if self.num_classes is None:
            return not (
                0 <= value <= _LARGEST_CLASS or value in (-1, TORCH_IGNORE, *self.ignore_index)
            )
        return not (0 <= value < self.num_classes or value in self.ignore_index)

    @property
    def rule(self) -> Rule:
        high = _LARGEST_CLASS if self.num_classes is None else self.num_classes - 1
        # A rule has room for one ignored value, and 255 is the one that hints reason about.
        ignored = sorted(self.ignore_index, key=lambda value: value != VOID)
        origin = f"also ignoring {', '.join(map(str, ignored[1:]))}" if ignored[1:] else ""
        return Rule(WHOLE, 0, high, next(iter(ignored), None), "scan", self.name, self.role, origin)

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


def validated(
    num_classes: Any, ignore_index: Any, reduce_zero_label: bool, mapping: Any, target: Any = None
) -> Settings:
    if ignore_index is None:
        ignore_index = ()
    elif not isinstance(ignore_index, Iterable) or getattr(ignore_index, "ndim", 1) == 0:
        ignore_index = (ignore_index,)
    ignored = [arguments.integer(value, "scan", "ignore_index") for value in ignore_index]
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
