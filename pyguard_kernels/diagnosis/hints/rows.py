"""Ids that an embedding table has no row for."""

from collections import defaultdict

from pyguard_kernels.diagnosis.evidence import Position
from pyguard_kernels.diagnosis.hints.ids import Ids

_RESIZE = "to len(tokenizer) rows (in transformers, resize_token_embeddings)"


def position_ids(ids: Ids) -> str | None:
    if not ids.strays or ids.strays[0] < 0:
        return None
    starts = (_start_of_count(ids, dim) for dim in reversed(range(len(ids.facts.shape))))
    start = next((start for start in starts if start is not None), None)
    if start is None:
        return None
    truncate = f"truncate the sequence to {ids.size - start} or " if start < ids.size else ""
    return (
        f"the ids count up from {start}, so these are positions, not tokens: {truncate}enlarge "
        f"the table to {ids.strays[-1] + 1} rows."
    )


def id_equals_table_size(ids: Ids) -> str | None:
    if ids.strays != (ids.size,) or ids.size == 0:
        return None
    fact = f"the id {ids.size} equals the table size; the last valid id is {ids.size - 1}."
    if _is_one_step(ids):
        return (
            f"{fact} If it is a position, the sequence has outgrown the table; if a token, resize "
            f"the table to {ids.size + 1} rows."
        )
    if _pads_a_row(ids):
        return (
            f"{fact} It fills a row's end, as an added pad token does: resize the table {_RESIZE}."
        )
    shift = " If the ids count from 1, subtract 1." if ids.lowest == 1 else ""
    return (
        f"{fact} An added token or padding id needs a row too: make it {ids.size + 1} rows.{shift}"
    )


def table_smaller_than_vocabulary(ids: Ids) -> str | None:
    if not ids.strays or ids.strays == (ids.size,) or ids.strays[0] < 0 or _is_one_step(ids):
        return None
    top = ids.strays[-1]
    if top - ids.size <= max(1, ids.size // 100):
        return (
            f"the ids reach {top}, just past the table, as tokens added to a tokenizer do: resize "
            f"the table {_RESIZE}."
        )
    if not ids.run_past_the_end:
        return None
    return (
        f"the ids carry on past the table, up to {top}. Check that the tokenizer belongs to this "
        f"model; or renumber raw ids from 0, or give the table at least {top + 1} rows."
    )


def _is_one_step(ids: Ids) -> bool:
    """One id for each sequence, all the same: decoding, where a position looks like a token."""
    return ids.facts.shape[-1:] in ((), (1,)) and len(ids.present) == 1


def _pads_a_row(ids: Ids) -> bool:
    facts = ids.facts
    if not facts.shape or facts.shape[-1] == 1 or facts.last_position is None:
        return False
    on_the_left = [position[-1] for position in facts.positions[:2]] == [0, 1]
    return on_the_left or facts.last_position[-1] == facts.shape[-1] - 1


def _start_of_count(ids: Ids, dim: int) -> int | None:
    """The first id, if the ids rise by one along `dim`."""
    facts, lowest, top = ids.facts, ids.lowest, ids.strays[-1]
    if not 0 < top - lowest <= facts.shape[dim] or facts.shape[dim] == 1:
        return None
    if not ids.present.issuperset(range(lowest, min(top, 256))):
        return None
    starts: dict[Position, list[int]] = defaultdict(list)
    for position, value in zip(facts.positions, facts.values, strict=True):
        starts[position[:dim] + position[dim + 1 :]].append(int(value) - position[dim])
    if not starts or any(len(set(line)) > 1 for line in starts.values()):
        return None
    start = max(line[0] for line in starts.values())
    if start in (lowest, lowest + 1):  # RoBERTa keeps the id below the first for padding
        return start
    padded_on_the_left = start < lowest and any(len(line) > 2 for line in starts.values())
    return lowest if padded_on_the_left else None
