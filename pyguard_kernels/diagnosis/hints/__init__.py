"""Likely causes, likeliest first.

A cause is one function that returns its hint, or None when the data does not support it. The
tables below list the causes in tiers. Every cause of the first tier that has anything to say is
given, so causes that can both be true share a tier, and one that rules others out goes above them.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from pyguard_kernels.diagnosis.evidence import WHOLE, Facts, Rule
from pyguard_kernels.diagnosis.hints import casts, floats, labels, markers, masks, nonfinite, rows
from pyguard_kernels.diagnosis.hints.ids import Ids

_Tiers: TypeAlias = Sequence[Sequence[Callable[..., str | None]]]

_GARBAGE = (markers.cast_from_nan, markers.uninitialised_memory)

# What is wrong with the ids proper. A marker such as 255 may be there besides.
_LABELS: _Tiers = (
    _GARBAGE,
    (labels.ctc_alphabet, labels.single_output, labels.plus_minus_one),
    (markers.wrapped_ignore_value, markers.shifted_void),
    (masks.palette_read_as_grey, masks.palette_read_as_colour, masks.spread_grey_levels),
    (
        masks.cityscapes_label_ids,
        masks.instance_ids,
        masks.blended_with_void,
        labels.positions_in_the_whole_batch,
        labels.counts_from_one,
        labels.one_value_too_many,
        labels.head_too_small,
    ),
    (labels.more_classes_than_outputs,),
)
_ROWS: _Tiers = (
    _GARBAGE,
    (rows.position_ids,),
    (rows.id_equals_table_size, rows.table_smaller_than_vocabulary),
)
_NEGATIVE_MARKERS = (markers.torch_ignore_value, markers.minus_one)
_MARKERS: _Tiers = (
    (masks.binary_0_255,),
    (markers.void_label, masks.perhaps_binary_0_255, *_NEGATIVE_MARKERS),
)
_FRACTIONS: _Tiers = (
    (casts.divided_by_255, casts.nearly_whole),
    (casts.soft_labels, casts.interpolated_labels),
)
_CASTS: _Tiers = (
    (casts.divided_by_255, casts.nearly_whole),
    (
        casts.soft_labels,
        casts.truncation,
        casts.collapse_to_bool,
        casts.wrap_around,
        casts.overflow,
    ),
)
_INTERVALS: _Tiers = (
    (floats.bound_between_floats,),
    (floats.rounding,),
    (floats.byte_scale,),
    (floats.raw_scores, floats.marked_target, floats.normalised_target, floats.class_ids_as_target),
)
_NONFINITE: _Tiers = (
    (nonfinite.softmax_of_inf,),
    (nonfinite.infinity, nonfinite.nan_from_upstream),
)
_LOGITS: _Tiers = (
    (
        nonfinite.infinity,
        nonfinite.nan_from_upstream,
        nonfinite.masked_class_with_smoothing,
        nonfinite.masked_target_class,
        nonfinite.how_to_allow,
    ),
)

# With these, 255 is a grey level or an accident, and ignoring it would be no fix.
_EXPLAIN_255 = {"spread_grey_levels", "uninitialised_memory"}
_NOT_IN_THE_FILES = {"cast_from_nan", "uninitialised_memory", "positions_in_the_whole_batch"}


def hints_for(rule: Rule, facts: Facts) -> list[str]:
    causes = causes_of(rule, facts)
    hints = list(causes.values())
    from_a_data_set = rule.role in ("class", "label") and not causes.keys() & _NOT_IN_THE_FILES
    if hints and from_a_data_set and _are_whole(rule, facts):
        hints.append(labels.how_to_find_the_files(Ids.of(rule, facts)))
    return hints


def causes_of(rule: Rule, facts: Facts) -> dict[str, str]:
    """The hint of each cause that fits, by the name of its function."""
    if rule.role == "logit":
        return _first_tier(_LOGITS, rule, facts)
    if rule.role == "cast":
        causes = _first_tier(_CASTS, rule, facts)
        return causes | _first_tier(_NONFINITE, rule, facts) if rule.test == WHOLE else causes
    if _are_whole(rule, facts):
        return {} if rule.role == "value" else _causes_of_ids(Ids.of(rule, facts))
    finite = _FRACTIONS if rule.test == WHOLE else _INTERVALS
    return _first_tier(_NONFINITE, rule, facts) | _first_tier(finite, rule, facts)


def _causes_of_ids(ids: Ids) -> dict[str, str]:
    if ids.size <= 0:
        return {}
    is_row = ids.rule.role == "row"
    causes = _first_tier(_ROWS if is_row else _LABELS, ids)
    smoothed_binary = "blended_with_void" in causes and ids.size <= 2
    if smoothed_binary or causes.keys() & _EXPLAIN_255:
        return causes
    return causes | _first_tier([_NEGATIVE_MARKERS] if is_row else _MARKERS, ids)


def _are_whole(rule: Rule, facts: Facts) -> bool:
    others = facts.fractional + facts.nan + facts.positive_inf + facts.negative_inf
    return rule.test == WHOLE and not others


def _first_tier(tiers: _Tiers, *evidence: object) -> dict[str, str]:
    for tier in tiers:
        if hints := {cause.__name__: hint for cause in tier if (hint := cause(*evidence))}:
            return hints
    return {}
