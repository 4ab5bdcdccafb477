"""A mask that was saved as 0/255, among masks of 0 and 1. Its foreground looks like void.

The facts of a batch say where its first and last bad values are, but not what else each mask holds.
So these hints say what to look for, and a scan settles it.
"""

from pyguard_kernels.diagnosis.hints.ids import WHITES, Ids

_FLATTENED = 1024  # a dimension this long may hold the pixels of whole masks


def saved_as_0_255(ids: Ids) -> str | None:
    """Void would be spread over the batch, and this is confined to a part of it."""
    white, holders = _white(ids), ids.holders
    if not white or not ids.is_mask or 2 * len(holders) > ids.facts.shape[0]:
        return None
    is_one = len(holders) == 1
    rows = f"row {holders[0]}" if is_one else f"rows {holders[0]} to {holders[-1]}"
    return (
        f"every {white} is in {rows} of the batch of {ids.facts.shape[0]}, and the other masks "
        f"use 0 and 1. If {'that mask' if is_one else f'a mask with {white}'} holds no 1, it "
        f"was probably saved as 0/{white}: map its {white} to 1. Only if {white} marks void there "
        f"should the loss ignore it, which discards {ids.facts.count:,} labels."
    )


def perhaps_saved_as_0_255(ids: Ids) -> str | None:
    """Two such masks, far apart in a batch, leave the same facts as void in every mask does."""
    facts = ids.facts
    may_be_several = (
        facts.shape[0] > 1 if ids.is_mask else max(facts.shape, default=0) >= _FLATTENED
    )
    if not may_be_several or not (white := _white(ids)):
        return None
    return (
        f"before you ignore it, look for a mask that holds {white} and no 1. If there is one, it "
        f"may have been saved as 0/{white}, and its whole foreground would be discarded."
    )


def _white(ids: Ids) -> int | None:
    """The one bad value, if it could be the foreground of a binary mask."""
    if ids.size != 2 or ids.is_whole_set or ids.are_specks:
        return None
    return next((white for white in WHITES if ids.present - {0} == {1, white}), None)
