"""Labels and indices that are numbered for a different size than the one they meet.

One batch seldom settles the numbering, so a fix that rewrites labels comes with its "if".
"""

from pyguard_kernels.diagnosis.hints.advice import grow_to, if_computed, rarity, reach, scan_call
from pyguard_kernels.diagnosis.hints.ids import TORCH_IGNORE, VOID, Ids
from pyguard_kernels.diagnosis.numbers import show_some

_UNUSED_IN_COCO = {12, 26, 29, 30, 45, 66, 68, 69, 71, 83}
_LAST_COCO_ID = 90


def ctc_alphabet(ids: Ids) -> str | None:
    if ids.rule.op != "ctc_loss" or not ids.strays or ids.strays[-1] < ids.size:
        return None
    top = ids.strays[-1]
    if not ids.is_one_past:
        return (
            f"the labels reach {top}, so they come from a larger alphabet than the head's: "
            f"check the vocabulary, or give it alphabet size + 1 outputs, at least {top + 1}."
        )
    return (
        "the head needs alphabet size + 1 outputs, because the blank takes one: at least "
        f"{top + 1} for label {top}."
    )


def plus_minus_one(ids: Ids) -> str | None:
    if ids.rule.role == "row" or ids.size != 2 or ids.present != {-1, 1}:
        return None
    return "only -1 and 1 occur. If they are the two classes, use (labels > 0).long()."


def single_output(ids: Ids) -> str | None:
    if ids.rule.role != "class" or ids.size != 1 or ids.strays != (1,):
        return None
    return (
        "with one output, 0 is the only class. For two classes give the model 2 outputs, or keep "
        "one and use binary_cross_entropy_with_logits."
    )


def token_without_output(ids: Ids) -> str | None:
    if not ids.may_be_tokens or not ids.is_just_past or ids.lacks_zero:
        return None
    if len(ids.facts.seen) > 250:
        return None  # no text uses all of the lowest tokens
    top, ignore = ids.strays[-1], ids.rule.ignore_index
    skip = f"set it to {TORCH_IGNORE if ignore is None else ignore} in the labels"
    hint = (
        f"{top} is just past {ids.size:,} {'outputs' if ids.are_classes else 'entries'}. If these "
        "are token ids, it is a special or added token (padding, an image placeholder) that has "
        f"no output: {skip if ids.rule.role == 'class' else 'mask it out'}. If it is to be "
        f"predicted, {grow_to(ids, top + 1, 'at least ')}."
    )
    if ids.is_one_past:
        hint += " If they are not tokens, they may count from 1."
    return hint + f" {if_computed(ids)}" * (ids.is_one_past and not ids.are_classes)


def few_bad_labels(ids: Ids) -> str | None:
    if not ids.are_rare or (ids.is_one_past and ids.lacks_zero):
        return None
    hint = f"{rarity(ids)} "
    if ids.are_classes:
        hint += "That is probably one bad annotation"
    else:
        hint += (
            f"If they are labels, that is probably one bad annotation ({scan_call(ids)} finds it)"
        )
    hint += ": mend it, and leave the other labels as they are."
    if ids.is_one_past:
        hint += (
            f" If many samples hold {ids.size}, it is a void label or a true but rare class, for "
            f"which {grow_to(ids, ids.size + 1)}."
        )
    if ids.are_classes:
        return hint
    return f"{hint} {if_computed(ids) if ids.is_one_past else 'If it is computed, see its inputs.'}"


def counts_from_one(ids: Ids) -> str | None:
    if not ids.is_one_past or not ids.lacks_zero:
        return None
    hint = (
        f"{_one_past(ids)}, and 0 never occurs in {ids.counted:,} values. If they count from 1, "
        f"subtract 1; otherwise {grow_to(ids, ids.size + 1)}."
    )
    if ids.rule.role == "class" and ids.is_spatial and not ids.is_whole_set:
        hint += f' If other masks use 0 for "unlabelled", {_drop_zero(ids)}.'
    return hint


def absent_class(ids: Ids) -> str | None:
    """As many values as there are classes, with a gap among them."""
    values = sorted(ids.present.difference(ids.markers))
    is_enough = ids.counted >= 8 * ids.size and not ids.facts.more_distinct
    if not ids.strays or len(values) != ids.size or not is_enough or ids.rule.ignore_index == 0:
        return None
    # Of many classes, some one is missing from most batches.
    if ids.is_one_past and (ids.size > 8 or values[0] != 0):
        return None
    moves = [f"{old} to {new}" for new, old in enumerate(values) if old != new]
    absent = [value for value in range(ids.size) if value not in values]
    hint = (
        f"{ids.size} values occur ({show_some(values)}), one for each class, and "
        f"{show_some(absent)} {'is' if len(absent) == 1 else 'are'} absent. If that holds for the "
        f"whole set, map {', '.join(moves[:4])}{', and so on' * (len(moves) > 4)}."
    )
    if ids.is_one_past:
        return f"{hint} Otherwise {ids.size} is a void label, or {grow_to(ids, ids.size + 1)}."
    return f"{hint} Otherwise there are more classes than {ids.size}."


def one_value_too_many(ids: Ids) -> str | None:
    if not ids.is_one_past or ids.lacks_zero:
        return None
    size, grow = ids.size, grow_to(ids, ids.size + 1)
    if ids.rule.ignore_index == 0:
        return f"{_one_past(ids)}. The ignored class 0 still takes up an output: {grow}."
    has_zero = 0 in ids.present
    skip = f"pass ignore_index={size}" if ids.rule.role == "class" else "mask it out"
    if ids.rule.role == "class" and ids.facts.ignored:
        skip = f"write {ids.rule.ignore_index} in its place"
    marks = "is the void label (as in CamVid)" if ids.is_mask else "marks padding or no class"
    unlabelled = f'If 0 means "unlabelled"{" (as in ADE20K)" * ids.is_mask}, {_drop_zero(ids)}.'
    readings = [
        unlabelled if has_zero or ids.is_mask else "",
        f"If {size} {marks}, {skip}.",
        f"If each of 0..{size} is a class, a background included, {grow}.",
    ]
    if not has_zero:
        readings.insert(0, "If the labels count from 1, subtract 1.")
    elif not ids.is_mask:
        readings.reverse()
    if ids.pads_a_row and ids.is_spatial:
        readings.sort(key=lambda reading: marks not in reading)
    if not ids.are_classes:
        readings = [if_computed(ids), *readings]
    elif ids.facts.count <= 3 and ids.counted >= 32:
        readings.append("If hardly any sample holds it, it is a bad annotation.")
    return " ".join([f"{_one_past(ids)}, which has several readings.", *filter(None, readings)])


def coco_category_ids(ids: Ids) -> str | None:
    if ids.size not in (80, 81) or not ids.strays or ids.is_one_past or ids.lowest < 0:
        return None
    if ids.strays[-1] > _LAST_COCO_ID or ids.present & _UNUSED_IN_COCO:
        return None
    return (
        f"the ids reach {ids.strays[-1]} and have gaps, as COCO's 80 categories do in 1..90. If "
        "they are raw category ids, renumber them without gaps; to keep them as they are, "
        f"{grow_to(ids, _LAST_COCO_ID + 1)}."
    )


def head_too_small(ids: Ids) -> str | None:
    if not _overrun(ids) or not ids.has_no_gaps or ids.lowest > 1:
        return None
    top = ids.strays[-1]
    return f"the values run {ids.lowest}..{top} without gaps: {grow_to(ids, top + 1, 'at least ')}."


def more_classes_than_outputs(ids: Ids) -> str | None:
    is_near = bool(ids.strays) and 0 <= ids.lowest <= ids.strays[-1] <= 2 * ids.size + 2
    if not (_overrun(ids) or is_near):
        return None
    top = ids.strays[-1]
    grow = grow_to(ids, top + 1, "at least ")
    if not ids.are_classes:
        return (
            f"{reach(ids, 'indices', 'the end')} If they were made for a larger "
            f"tensor (before a filter, a crop or a split), make them anew, or {grow}. If they are "
            "ids with gaps, renumber them from 0."
        )
    return (
        f"{reach(ids, 'labels', 'the last class')} If each number is a class, "
        f"{grow}; if the ids have gaps, renumber them from 0."
    )


def _overrun(ids: Ids) -> bool:
    if not ids.run_past_the_end or ids.lowest < 0:
        return False
    ramp_to_void = ids.strays[-1] == VOID - 1 and ids.rule.ignore_index == VOID
    return not (ramp_to_void and ids.facts.ignored)


def _drop_zero(ids: Ids) -> str:
    void = VOID if ids.rule.ignore_index is None else ids.rule.ignore_index
    drop = f"map it to {void}" if ids.rule.role == "class" else "mask it out"
    return f"{drop} and subtract 1 from the rest"


def _one_past(ids: Ids) -> str:
    return f"{ids.size} is one past the last {'class' if ids.are_classes else 'index'}"
