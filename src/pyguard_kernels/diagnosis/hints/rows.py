"""Ids that an embedding table has no row for."""

from pyguard_kernels.diagnosis.hints.advice import if_computed, rarity, reach
from pyguard_kernels.diagnosis.hints.ids import Ids

_RESIZE = "to len(tokenizer) rows (in transformers, resize_token_embeddings)"
_UNSEEN = "a category that was unseen when the table was sized"


def segment_ids(ids: Ids) -> str | None:
    if ids.size > 2 or not ids.is_spatial or not ids.strays or not ids.present <= {0, 1, 2, 3}:
        return None
    return (
        f"the table has {ids.size} row{'s' * (ids.size > 1)}. If these are token_type_ids, the "
        "model knows fewer segments than the tokenizer marks: use the model's own tokenizer, or "
        f"leave them out. Otherwise give the table {ids.strays[-1] + 1} rows."
    )


def few_bad_ids(ids: Ids) -> str | None:
    """Just past the table, an id is rare for a better reason: it was added, or never seen."""
    if not ids.are_rare or ids.is_just_past:
        return None
    hint = (
        f"{rarity(ids)} That is probably a corrupt sample: mend it, and leave the other ids and "
        "the table as they are."
    )
    if ids.strays[-1] < 0:
        return hint
    real = "tokens of another tokenizer" if ids.may_be_tokens else "unseen categories"
    return f"{hint} If many samples hold such ids, they may be {real}."


def id_equals_table_size(ids: Ids) -> str | None:
    if not ids.is_one_past:
        return None
    size = ids.size
    fact = f"the id {size} equals the table size; the last valid id is {size - 1}."
    if _is_one_step(ids):
        return (
            f"{fact} If it is a position, the sequence has outgrown the table; if a token or a "
            f"category, resize the table to {size + 1} rows."
        )
    if ids.pads_a_row and ids.is_spatial:
        return (
            f"{fact} It fills a row's end, as an added pad token does: resize the table {_RESIZE}."
        )
    if ids.lacks_zero:
        return (
            f"{fact} 0 never occurs in {ids.counted:,} ids. If they count from 1, subtract 1; if 0 "
            f"is kept for padding, make it {size + 1} rows."
        )
    readings = ["an added token or padding id", _UNSEEN][:: 1 if ids.may_be_tokens else -1]
    hint = (
        f"{fact} It may be {', or '.join(readings)}. Each needs a row, as does the highest id of a "
        f"table sized by max(ids): make it {size + 1} rows."
    )
    if ids.lowest > 0:
        hint += " If the ids count from 1, subtract 1 instead."
    hint += _or_corrupt(ids)
    return hint if ids.may_be_tokens else f"{hint} {if_computed(ids)}"


def table_smaller_than_vocabulary(ids: Ids) -> str | None:
    if not ids.strays or ids.is_one_past or ids.strays[0] < 0:
        return None
    top = ids.strays[-1]
    if _is_one_step(ids):
        if top > 2 * ids.size:
            return None
        return (
            f"the id {top} is past the table. If it is a position, the sequence has outgrown the "
            f"table; if a token or a category, the table needs at least {top + 1} rows."
        )
    if ids.is_just_past and ids.may_be_tokens:
        return (
            f"the ids reach {top}, just past the table, as tokens added to a tokenizer do: resize "
            f"the table {_RESIZE}. If they are no tokens, each is {_UNSEEN}.{_or_corrupt(ids)}"
        )
    if not ids.run_past_the_end and top > 4 * ids.size:
        return None
    tokens = "If they are tokens, check that the tokenizer belongs to this model."
    raw = (
        "If they are raw ids with gaps, renumber them from 0: a table sized by the number of "
        "distinct ids is too short for them."
    )
    computed = (
        "If they are computed, as coordinates, buckets or draws from a wider head are, mend their "
        "range where they are made."
    )
    readings = [raw, computed, tokens]
    if ids.is_spatial:
        readings = [tokens, raw, computed] if ids.may_be_tokens else [computed, tokens, raw]
    return (
        f"{reach(ids, 'ids', 'the table')}{_or_corrupt(ids)} {' '.join(readings)} Otherwise give "
        f"the table at least {top + 1} rows, or one row for every category that it has not seen."
    )


def _or_corrupt(ids: Ids) -> str:
    may_be = ids.facts.count <= 3 or ids.are_rare
    return " If hardly any sample holds such an id, that sample may be corrupt." * may_be


def _is_one_step(ids: Ids) -> bool:
    """One id for each sequence, all the same: decoding, where a position looks like a token."""
    return ids.facts.shape[-1:] in ((), (1,)) and len(ids.present) == 1
