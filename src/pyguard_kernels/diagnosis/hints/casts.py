"""Values that are not whole, or that a narrower dtype cannot hold."""

import math

from pyguard_kernels.diagnosis.evidence import NO_OVERFLOW, WHOLE, Facts, Rule
from pyguard_kernels.diagnosis.numbers import nearest_in


def divided_by_255(rule: Rule, facts: Facts) -> str | None:
    if not _has_fractions(rule, facts) or not _within_unit_interval(facts):
        return None
    levels = {round(value * 255): value for value in (*facts.distinct, *facts.values) if value > 0}
    precision = "float32" if facts.dtype == "float64" else facts.dtype
    for level, value in levels.items():
        exact = nearest_in(precision, level / 255)
        if abs(value - exact) > 2e-7 * exact:  # multiplying by 1/255 may be one step off
            return None
    if all(level % 51 == 0 for level in levels):
        return None  # 0.2, 0.4 and so on are multiples of 1/255 by chance
    if precision == "bfloat16" and min(levels) > 32:
        return None  # up there, most numbers of so few digits are
    return (
        "these are multiples of 1/255, so the labels were scaled like an image, and a cast would "
        "turn them into 0. Do not apply ToTensor or /255 to masks."
    )


def nearly_whole(rule: Rule, facts: Facts) -> str | None:
    fractions = [v for v in (*facts.distinct, *facts.values) if math.isfinite(v) and v != round(v)]
    if not _has_fractions(rule, facts) or not any(abs(value) > 0.5 for value in fractions):
        return None
    miss = max(abs(value - round(value)) for value in fractions)
    if miss <= 1e-3:
        return (
            "these miss whole numbers by a hair, as scaled or resampled labels do. Round them "
            "before the cast, which would turn 0.9999 into 0."
        )
    # Interpolation leaves many values around each class, and the class itself among them.
    levels = {round(value) for value in fractions}
    is_one_each = len(levels) == len(set(fractions)) and not levels & facts.seen
    if not is_one_each or facts.fractional < 4 * len(levels) or miss > min(0.05 * len(levels), 0.3):
        return None
    return (
        "there is one value near each whole number, as when labels are stored on a scale with few "
        "steps. Round them before the cast, which would put those just below into the class before."
    )


def soft_labels(rule: Rule, facts: Facts) -> str | None:
    if rule.op != "cross_entropy" or not _has_fractions(rule, facts):
        return None
    if not _within_unit_interval(facts):
        return None
    return "if these are class probabilities, they need the same shape as the logits."


def interpolated_labels(rule: Rule, facts: Facts) -> str | None:
    if not _has_fractions(rule, facts) or len(facts.shape) < 2 or rule.role in ("row", "index"):
        return None
    if not facts.seen or facts.fractional > 0.75 * facts.numel:
        return None
    return (
        "fractions among whole numbers appear when a mask is interpolated: resize and rotate masks "
        "with nearest. Rounding afterwards invents classes on the borders."
    )


def truncation(rule: Rule, facts: Facts) -> str | None:
    if not _has_fractions(rule, facts) or rule.origin == "bool":
        return None
    return "the cast would cut off the fractions. If that is meant, call round() or floor() first."


def collapse_to_bool(rule: Rule, facts: Facts) -> str | None:
    if rule.origin != "bool" or facts.count == facts.nan:
        return None
    return "every value but 0 would become True. If that is meant, write the comparison: t != 0."


def wrap_around(rule: Rule, facts: Facts) -> str | None:
    if rule.test != WHOLE or rule.origin == "bool":
        return None
    ends = [end for end in (facts.lowest, facts.highest) if end is not None]
    outside = [end for end in ends if not rule.low <= end <= rule.high and abs(end) < 2**64]
    if not outside:
        return None
    value = outside[0]
    if isinstance(value, float):
        return f"{rule.origin} cannot hold {value:g}: use a wider dtype, or clamp first."
    wrapped = (value - rule.low) % (rule.high - rule.low + 1) + rule.low
    return f"{value} would wrap round to {wrapped} in {rule.origin}: use a dtype that holds it."


def overflow(rule: Rule, facts: Facts) -> str | None:
    if rule.test != NO_OVERFLOW:
        return None
    if rule.origin == "float16":
        return "float16 ends at 65504, so these would become Inf: use bfloat16, or scale them down."
    return f"these would become Inf in {rule.origin}: keep the wider dtype, or scale them down."


def _has_fractions(rule: Rule, facts: Facts) -> bool:
    return rule.test == WHOLE and facts.fractional > 0


def _within_unit_interval(facts: Facts) -> bool:
    lowest, highest = facts.lowest, facts.highest
    return lowest is not None and highest is not None and 0 <= lowest <= highest <= 1
