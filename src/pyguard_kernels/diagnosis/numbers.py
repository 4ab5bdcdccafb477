"""Prints values briefly, but never so briefly that a bad one reads as a good one."""

import math
from collections.abc import Iterable, Sequence

from pyguard_kernels.diagnosis.evidence import WHOLE, Number, Position, Rule

# Significant bits, and the exponent (as frexp counts it) below which numbers lose some of them.
_FORMATS = {"float16": (11, -13), "bfloat16": (8, -125), "float32": (24, -125)}


def nearest_in(dtype: str, value: Number) -> float:
    """`value` rounded to the digits of a float dtype. It does not overflow."""
    if dtype not in _FORMATS or not math.isfinite(value):
        return float(value)
    digits, lowest_exponent = _FORMATS[dtype]
    step = math.ldexp(1, max(math.frexp(value)[1], lowest_exponent) - digits)
    return round(value / step) * step


def _reading(value: float, rule: Rule | None) -> tuple[bool, ...]:
    return (rule.low <= value, value <= rule.high, value.is_integer()) if rule else ()


def show(value: Number, dtype: str = "float64", rule: Rule | None = None) -> str:
    """The fewest digits that identify `value` and keep it on its side of the rule's bounds."""
    if not isinstance(value, float):
        return str(value)
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Inf" if value > 0 else "-Inf"
    for digits in range(1, 10) if dtype != "float64" else ():
        short = float(f"{value:.{digits}g}")
        if nearest_in("float32", short) == value and _reading(short, rule) == _reading(value, rule):
            return repr(short)
    return repr(value)


def show_all(values: Iterable[Number], dtype: str = "float64", rule: Rule | None = None) -> str:
    return ", ".join(show(value, dtype, rule) for value in values)


def show_some(values: Sequence[Number], most: int = 8) -> str:
    return show_all(values[:most]) + (", ..." if len(values) > most else "")


def show_bounds(rule: Rule) -> str:
    if rule.test == WHOLE:
        return f"{rule.low}..{rule.high}"
    return f"[{show_all((rule.low, rule.high))}]"


def show_element(name: str, position: Position) -> str:
    return f"{name}[{', '.join(map(str, position))}]" if position else name
