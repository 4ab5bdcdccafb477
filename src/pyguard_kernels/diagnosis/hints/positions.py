"""Indices that the program computed: positions in a sequence, a batch or a grid."""

from collections import defaultdict

from pyguard_kernels.diagnosis.evidence import Position
from pyguard_kernels.diagnosis.hints.advice import grow_to, if_computed
from pyguard_kernels.diagnosis.hints.ids import Ids

_MOST_SHARDS = 16


def position_ids(ids: Ids) -> str | None:
    if ids.are_classes or not ids.strays or ids.strays[0] < 0:
        return None
    starts = (_start_of_count(ids, dim) for dim in reversed(range(len(ids.facts.shape))))
    start = next((start for start in starts if start is not None), None)
    top = ids.strays[-1]
    if start is None or (ids.rule.role != "row" and (top - start < 4 or ids.are_rare)):
        return None
    truncate = f"truncate the sequence to {ids.size - start} or " if start < ids.size else ""
    if ids.rule.role != "row":
        return (
            f"the indices count up from {start} to {top}, so they are positions, and there are "
            f"more of them than fit: {truncate}enlarge the cache or table to {top + 1} entries."
        )
    return (
        f"the ids count up from {start}, so these are positions, not tokens: {truncate}enlarge "
        f"the table to {top + 1} rows."
    )


def ran_off_the_end(ids: Ids) -> str | None:
    """One value, or the same for each sequence, as in a step of decoding."""
    if ids.rule.role != "index" or not ids.is_just_past or len(ids.present) > 1:
        return None
    if ids.is_mask and ids.facts.shape[-1] > 1:
        return None
    top = ids.strays[-1]
    hint = (
        f"the index {top} has run off the end of {ids.size:,} entries. If it is a position or a "
        f"step, it has outgrown the table or cache: stop earlier, or "
        f"{grow_to(ids, top + 1, 'at least ')}."
    )
    return hint + f" {if_computed(ids)}" * ids.is_one_past


def positions_in_the_whole_batch(ids: Ids) -> str | None:
    size, strays = ids.size, ids.strays
    if not strays or ids.is_one_past or strays[0] < 0 or ids.facts.shape[:1] != (size,):
        return None
    if ids.are_classes:  # the targets of a contrastive loss: arange(size) + rank * size
        first = strays[0]
        fits = first % size == 0 and ids.facts.count == size == strays[-1] - first + 1
    else:
        fits = strays[-1] < _MOST_SHARDS * size and ids.facts.numel == size and ids.share > 0.25
    if not fits:
        return None
    return (
        f"there are {size} values for a dimension of {size}, and they reach {strays[-1]}. If they "
        "are positions in the whole batch and this is one shard of it (DataParallel, DDP), gather "
        "the batch before computing the loss."
    )


def another_scale(ids: Ids) -> str | None:
    if not ids.strays or ids.share < 0.9 or ids.lowest < 0 or ids.strays[-1] < 4 * ids.size:
        return None
    if ids.share < 1 and ids.rule.role != "index":
        return None  # as a much larger set of classes or tokens would be
    every = "every" if ids.share == 1 else "nearly every"
    scale = "an amount or a code that is no class" if ids.are_classes else "pixels in place of 0..1"
    return (
        f"{every} value is past the size {ids.size}, by up to {ids.strays[-1] // ids.size:,} "
        f"times. Either they are on another scale ({scale}), or they follow another numbering "
        "(raw ids, or those of a larger set), which must be mapped to "
        f"0..{ids.size - 1} or given room."
    )


def outside_the_grid(ids: Ids) -> str | None:
    """Coordinates spill over both edges, which no numbering of classes does."""
    if ids.rule.role != "index" or not ids.strays or ids.strays[0] >= 0:
        return None
    if ids.strays[0] < -4 * ids.size:
        return None
    return (
        f"the indices go down to {ids.strays[0]}. If they are computed from coordinates or "
        "offsets, some of those lie outside the grid: drop them, or check the origin and the scale."
    )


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
