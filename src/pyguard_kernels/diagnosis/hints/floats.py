"""Probabilities, soft targets and other numbers that left an interval."""

import math

from pyguard_kernels.diagnosis.evidence import RANGE, Facts, Number, Rule
from pyguard_kernels.diagnosis.hints import mixed
from pyguard_kernels.diagnosis.hints.advice import SPARE_THE_ONES
from pyguard_kernels.diagnosis.hints.ids import Ids
from pyguard_kernels.diagnosis.numbers import nearest_in, show

_A_FEW_STEPS = {"float16": 4e-3, "bfloat16": 3.2e-2}  # above 1.0; wider types get 1e-3


def bound_between_floats(rule: Rule, facts: Facts) -> str | None:
    if rule.test != RANGE or "float" not in facts.dtype:
        return None
    for bound in (rule.low, rule.high):
        if abs(bound) < 1e308 and (stored := nearest_in(facts.dtype, bound)) in facts.distinct:
            return (
                f"{facts.dtype} cannot hold the bound {show(bound)}: the nearest value is "
                f"{stored!r}, just outside it. Bounds are compared exactly, so pass that number."
            )
    return None


def rounding(rule: Rule, facts: Facts) -> str | None:
    if not (ends := _unit_interval_ends(rule, facts)):
        return None
    lowest, highest = ends
    excess = max(-lowest, highest - 1)
    # Logits that are all tiny also dip just below 0, but by as much as they rise above it.
    if excess > max(1e-5, _A_FEW_STEPS.get(facts.dtype, 1e-3) * highest):
        return None
    instead = ", or use binary_cross_entropy_with_logits" * _is_bce_input(rule)
    return (
        f"the values miss [0, 1] by only {excess:.2g}, which is rounding or an added epsilon: "
        f"use clamp(0, 1){instead}."
    )


def saved_as_0_255(rule: Rule, facts: Facts) -> str | None:
    return mixed.saved_as_0_255(Ids.of(rule, facts)) if _are_labels(rule, facts) else None


def perhaps_saved_as_0_255(rule: Rule, facts: Facts) -> str | None:
    is_called_void = _are_labels(rule, facts) and byte_scale(rule, facts)
    return mixed.perhaps_saved_as_0_255(Ids.of(rule, facts)) if is_called_void else None


def byte_scale(rule: Rule, facts: Facts) -> str | None:
    ends = _unit_interval_ends(rule, facts)
    if not ends or ends[0] < 0 or not 127 < ends[1] <= 255:
        return None
    if facts.fractional and rule.role != "target":
        return None
    if facts.seen - {0} == {1, 255} and not facts.fractional:
        return _how_to_skip(rule, "255 beside 0 and 1 is the usual void label")
    hint = "the values are on the 0..255 scale of an image: divide by 255, or threshold with > 127."
    return f"{hint} {SPARE_THE_ONES}" if rule.role == "target" else hint


def raw_scores(rule: Rule, facts: Facts) -> str | None:
    if rule.op == "multinomial":
        if not any(-math.inf < value < -1e-3 for value in facts.distinct):
            return None
        return "negative weights look like logits or log-probabilities: apply softmax first."
    if rule.role != "probability" or not (ends := _unit_interval_ends(rule, facts)):
        return None
    if -ends[0] < 0.05 * ends[1] and ends[1] < 1.1:
        return None
    if _is_bce_input(rule):
        return "these look like logits, with no sigmoid: use binary_cross_entropy_with_logits."
    return "these look like logits: apply sigmoid or softmax first."


def marked_target(rule: Rule, facts: Facts) -> str | None:
    if rule.role != "target" or list(facts.distinct) not in ([-1], [-100]):
        return None
    marker = int(min(facts.distinct))
    if marker == -1 and 0 not in facts.seen:
        return None
    return _how_to_skip(rule, f'{marker} usually means "ignore"')


def normalised_target(rule: Rule, facts: Facts) -> str | None:
    ends = _unit_interval_ends(rule, facts)
    if rule.role != "target" or not ends or not (-5 <= ends[0] <= -0.25 and ends[1] <= 5):
        return None
    if ends[0] == -1 and not facts.fractional and facts.seen <= {1}:
        return (
            "the targets are -1 and 1, not 0 and 1: do not normalise masks, or map them back with "
            "(target + 1) / 2."
        )
    if not facts.fractional:
        return None
    return "negative targets look normalised: apply Normalize to the image only, not to the mask."


def class_ids_as_target(rule: Rule, facts: Facts) -> str | None:
    ends = _unit_interval_ends(rule, facts)
    if rule.role != "target" or not ends or facts.fractional or ends[0] < 0 or 2 not in facts.seen:
        return None
    if facts.seen == {1, 2}:
        return "only 1 and 2 occur. If they are the two classes, subtract 1."
    return (
        f"whole numbers up to {int(ends[1])} look like class ids: use cross_entropy with int64 "
        "ids, or one-hot encode them."
    )


def _unit_interval_ends(rule: Rule, facts: Facts) -> tuple[Number, Number] | None:
    """The lowest and highest value, if they are finite and break a rule of [0, 1]."""
    lowest, highest = facts.lowest, facts.highest
    if (rule.low, rule.high) != (0, 1) or lowest is None or highest is None:
        return None
    if not math.isfinite(highest - lowest) or 0 <= lowest <= highest <= 1:
        return None
    return lowest, highest


def _are_labels(rule: Rule, facts: Facts) -> bool:
    is_whole = not facts.fractional and not facts.nan
    return rule.role == "target" and is_whole and _unit_interval_ends(rule, facts) is not None


def _is_bce_input(rule: Rule) -> bool:
    return rule.op == "binary_cross_entropy" and rule.role == "probability"


def _how_to_skip(rule: Rule, observation: str) -> str:
    if rule.ignore_index is not None:
        return f"{observation}: pass it as ignore_index, or write {rule.ignore_index} in its place."
    return (
        f"{observation}, and {rule.op} cannot skip a value: select the other positions first, or "
        "write 0 there and give them a weight of 0."
    )
