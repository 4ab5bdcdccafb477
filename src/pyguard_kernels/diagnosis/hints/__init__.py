"""Likely causes, likeliest first.

A cause is one function that returns its hint, or None when the data does not support it. The
tables below list the causes in tiers. Every cause of the first tier that has anything to say is
given, so causes that can both be true share a tier, and one that rules others out goes above them.
Each cause stands under its id. Scripts read the ids in the scan's JSON, so an id never changes.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from pyguard_kernels.diagnosis.evidence import WHOLE, Facts, Rule
from pyguard_kernels.diagnosis.hints import (
    advice,
    casts,
    floats,
    labels,
    markers,
    masks,
    mixed,
    nonfinite,
    positions,
    rows,
)
from pyguard_kernels.diagnosis.hints.ids import Ids

_Tiers: TypeAlias = Sequence[Mapping[str, Callable[..., str | None]]]

_GARBAGE = {
    "cast_from_nan": markers.cast_from_nan,
    "uninitialised_memory": markers.uninitialised_memory,
}

# What is wrong with the ids proper. A marker such as 255 may be there besides.
_LABELS: _Tiers = (
    _GARBAGE,
    {
        "ctc_alphabet": labels.ctc_alphabet,
        "single_output": labels.single_output,
        "plus_minus_one": labels.plus_minus_one,
    },
    {"positions_in_the_whole_batch": positions.positions_in_the_whole_batch},
    {"position_ids": positions.position_ids, "ran_off_the_end": positions.ran_off_the_end},
    {"token_without_output": labels.token_without_output},
    {"coco_category_ids": labels.coco_category_ids},
    {"few_bad_labels": labels.few_bad_labels},
    {
        "wrapped_ignore_value": markers.wrapped_ignore_value,
        "wrapped_to_negative": markers.wrapped_to_negative,
        "shifted_void": markers.shifted_void,
    },
    {
        "palette_read_as_grey": masks.palette_read_as_grey,
        "palette_read_as_colour": masks.palette_read_as_colour,
        "spread_grey_levels": masks.spread_grey_levels,
        "an_image": masks.an_image,
    },
    {
        "cityscapes_label_ids": masks.cityscapes_label_ids,
        "instance_ids": masks.instance_ids,
        "blended_with_void": masks.blended_with_void,
        "counts_from_one": labels.counts_from_one,
        "head_too_small": labels.head_too_small,
    },
    {"absent_class": labels.absent_class},
    {"one_value_too_many": labels.one_value_too_many},
    {"another_scale": positions.another_scale},
    {
        "more_classes_than_outputs": labels.more_classes_than_outputs,
        "outside_the_grid": positions.outside_the_grid,
    },
)
_ROWS: _Tiers = (
    _GARBAGE,
    {"position_ids": positions.position_ids, "wrapped_to_negative": markers.wrapped_to_negative},
    {"segment_ids": rows.segment_ids},
    {"few_bad_ids": rows.few_bad_ids},
    {
        "id_equals_table_size": rows.id_equals_table_size,
        "another_scale": positions.another_scale,
        "table_smaller_than_vocabulary": rows.table_smaller_than_vocabulary,
    },
)
_NEGATIVE_MARKERS = {
    "torch_ignore_value": markers.torch_ignore_value,
    "minus_one": markers.minus_one,
}
_MARKERS: _Tiers = (
    {"binary_0_255": masks.binary_0_255, "saved_as_0_255": mixed.saved_as_0_255},
    {
        "void_label": markers.void_label,
        "perhaps_binary_0_255": masks.perhaps_binary_0_255,
        "perhaps_saved_as_0_255": mixed.perhaps_saved_as_0_255,
        **_NEGATIVE_MARKERS,
    },
)
_FRACTIONS: _Tiers = (
    {"divided_by_255": casts.divided_by_255, "nearly_whole": casts.nearly_whole},
    {"soft_labels": casts.soft_labels, "interpolated_labels": casts.interpolated_labels},
)
_CASTS: _Tiers = (
    {"divided_by_255": casts.divided_by_255, "nearly_whole": casts.nearly_whole},
    {
        "soft_labels": casts.soft_labels,
        "truncation": casts.truncation,
        "collapse_to_bool": casts.collapse_to_bool,
        "wrap_around": casts.wrap_around,
        "overflow": casts.overflow,
    },
)
_INTERVALS: _Tiers = (
    {"bound_between_floats": floats.bound_between_floats},
    {"rounding": floats.rounding},
    {"saved_as_0_255": floats.saved_as_0_255},
    {"byte_scale": floats.byte_scale, "perhaps_saved_as_0_255": floats.perhaps_saved_as_0_255},
    {
        "raw_scores": floats.raw_scores,
        "marked_target": floats.marked_target,
        "normalised_target": floats.normalised_target,
        "class_ids_as_target": floats.class_ids_as_target,
    },
)
_NONFINITE: _Tiers = (
    {"softmax_of_inf": nonfinite.softmax_of_inf},
    {"infinity": nonfinite.infinity, "nan_from_upstream": nonfinite.nan_from_upstream},
)
_LOGITS: _Tiers = (
    {
        "infinity": nonfinite.infinity,
        "nan_from_upstream": nonfinite.nan_from_upstream,
        "masked_class_with_smoothing": nonfinite.masked_class_with_smoothing,
        "masked_target_class": nonfinite.masked_target_class,
        "how_to_allow": nonfinite.how_to_allow,
    },
)

# With these, 255 is a grey level or an accident, and ignoring it would be no fix.
_EXPLAIN_255 = {"spread_grey_levels", "uninitialised_memory", "an_image"}
_NOT_IN_THE_FILES = {
    "cast_from_nan",
    "uninitialised_memory",
    "positions_in_the_whole_batch",
    "token_without_output",
    "single_output",
    "ctc_alphabet",
}
_NAME_THE_SAMPLE = {"few_bad_labels", "saved_as_0_255"}
# These guess from one batch what a scan knows, since it has the count of every value.
_GUESSES = {
    "few_bad_labels",
    "absent_class",
    "another_scale",
    "coco_category_ids",
    "token_without_output",
}


def hints_for(rule: Rule, facts: Facts) -> list[str]:
    """There is always one: without a cause, it is the next step."""
    causes = causes_of(rule, facts)
    hints = list(causes.values()) or [advice.next_step(rule, facts)]
    are_labels = rule.role in ("class", "label") and rule.high >= 0
    if not (are_labels or rule.role == "target") or causes.keys() & _NOT_IN_THE_FILES:
        return hints
    ids = Ids.of(rule, facts)
    is_plain_void = ids.are_specks and ids.markers and not ids.strays
    if not (is_plain_void or causes.keys() & _NAME_THE_SAMPLE) and (
        alone := advice.in_one_sample(ids)
    ):
        hints.insert(len(causes), alone)
    if not are_labels or not _are_whole(rule, facts):
        return hints
    # A tokenizer makes its ids on the way, so no file holds them.
    is_stored = ids.is_mask or not ids.may_be_tokens
    return hints + [advice.how_to_find_the_files(ids)] * is_stored


def causes_of(rule: Rule, facts: Facts) -> dict[str, str]:
    """The hint of each cause that fits, by its id."""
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
    tiers = _ROWS if is_row else _LABELS
    if ids.is_whole_set:
        tiers = [{name: tier[name] for name in tier if name not in _GUESSES} for tier in tiers]
    causes = _first_tier(tiers, ids)
    smoothed_binary = "blended_with_void" in causes and ids.size <= 2
    if smoothed_binary or causes.keys() & _EXPLAIN_255:
        return causes
    return causes | _first_tier([_NEGATIVE_MARKERS] if is_row else _MARKERS, ids)


def _are_whole(rule: Rule, facts: Facts) -> bool:
    others = facts.fractional + facts.nan + facts.positive_inf + facts.negative_inf
    return rule.test == WHOLE and not others


def _first_tier(tiers: _Tiers, *evidence: object) -> dict[str, str]:
    for tier in tiers:
        if hints := {name: hint for name, cause in tier.items() if (hint := cause(*evidence))}:
            return hints
    return {}
