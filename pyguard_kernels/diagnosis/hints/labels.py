"""Labels and indices that are numbered for a different size than the one they meet."""

from pyguard_kernels.diagnosis.hints.ids import TORCH_IGNORE, VOID, Ids

_MOST_SHARDS = 16


def ctc_alphabet(ids: Ids) -> str | None:
    if ids.rule.op != "ctc_loss" or not ids.strays or ids.strays[-1] < ids.size:
        return None
    return (
        "the head needs alphabet size + 1 outputs, because the blank takes one: at least "
        f"{ids.strays[-1] + 1} for label {ids.strays[-1]}."
    )


def plus_minus_one(ids: Ids) -> str | None:
    if not ids.are_classes or ids.size != 2 or ids.present != {-1, 1}:
        return None
    return "only -1 and 1 occur. If they are the two classes, use (labels > 0).long()."


def single_output(ids: Ids) -> str | None:
    if ids.rule.role != "class" or ids.size != 1 or ids.strays != (1,):
        return None
    return (
        "with one output, 0 is the only class. For two classes give the model 2 outputs, or keep "
        "one and use binary_cross_entropy_with_logits."
    )


def counts_from_one(ids: Ids) -> str | None:
    if ids.strays != (ids.size,) or ids.lowest < 1 or ids.rule.ignore_index == 0:
        return None
    hint = (
        f"{_one_past(ids)}, and 0 never occurs. If the values count from 1, subtract 1; otherwise "
        f"{_grow_to(ids, ids.size + 1)}."
    )
    if ids.rule.role == "class" and ids.is_spatial and ids.rule.op != "scan":
        hint += f' If other masks use 0 for "unlabelled", {_drop_zero(ids)}.'
    return hint


def one_value_too_many(ids: Ids) -> str | None:
    if ids.strays != (ids.size,) or counts_from_one(ids):
        return None
    grow = _grow_to(ids, ids.size + 1)
    if ids.rule.ignore_index == 0:
        return f"{_one_past(ids)}. The ignored class 0 still takes up an output: {grow}."
    if not ids.are_classes:
        return (
            f"{_one_past(ids)}: look for an off-by-one, or {grow}. If these are class labels and 0 "
            'means "unlabelled", subtract 1 and mask those positions out.'
        )
    example = " (as in ADE20K)" if ids.is_spatial else ""
    return (
        f"{_one_past(ids)}: 0..{ids.size} is {ids.size + 1} label values for {ids.size} classes. "
        f'If 0 means "unlabelled"{example}, {_drop_zero(ids)}; otherwise {grow}.'
    )


def head_too_small(ids: Ids) -> str | None:
    if not _overrun(ids) or not ids.has_no_gaps or ids.lowest > 1:
        return None
    top = ids.strays[-1]
    return (
        f"the values run {ids.lowest}..{top} without gaps: {_grow_to(ids, top + 1, 'at least ')}."
    )


def more_classes_than_outputs(ids: Ids) -> str | None:
    if not ids.are_classes or not _overrun(ids):
        return None
    top = ids.strays[-1]
    return (
        f"the labels carry on past the last class, up to {top}. If each number is a class, "
        f"{_grow_to(ids, top + 1, 'at least ')}; if the ids have gaps, renumber them from 0."
    )


def positions_in_the_whole_batch(ids: Ids) -> str | None:
    size, strays = ids.size, ids.strays
    if not strays or strays == (size,) or strays[0] < 0 or ids.facts.shape[:1] != (size,):
        return None
    if ids.are_classes:  # the targets of a contrastive loss: arange(size) + rank * size
        first = strays[0]
        fits = first % size == 0 and ids.facts.count == size == strays[-1] - first + 1
    else:
        fits = strays[-1] < _MOST_SHARDS * size and ids.facts.numel == size
    if not fits:
        return None
    return (
        f"there are {size} values for a dimension of {size}, and they reach {strays[-1]}. If they "
        "are positions in the whole batch and this is one shard of it (DataParallel, DDP), gather "
        "the batch before computing the loss."
    )


def how_to_find_the_files(ids: Ids) -> str:
    ignore = ids.rule.ignore_index
    in_use = ignore is not None and (ignore != TORCH_IGNORE or ids.facts.ignored)
    setting = f", ignore_index={ignore}" if in_use else ""
    return f"to find the files: pg.scan(dataset, {ids.size}{setting})"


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


def _grow_to(ids: Ids, size: int, qualifier: str = "") -> str:
    if ids.rule.op == "one_hot":
        return f"num_classes must be {qualifier}{size}"
    if ids.are_classes:
        return f"the model needs {qualifier}{size} outputs (num_classes, num_labels)"
    return f"the indexed dimension needs {qualifier}{size} entries"
