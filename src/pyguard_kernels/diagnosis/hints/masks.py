"""Masks whose pixels are not class ids, because of how they were stored, read or resized."""

import math
from functools import cache

from pyguard_kernels.diagnosis.hints.advice import SPARE_THE_ONES, grow_to
from pyguard_kernels.diagnosis.hints.ids import VOID, Ids
from pyguard_kernels.diagnosis.numbers import show_some

_COMMON_IN_CITYSCAPES = {7, 8, 11, 21, 23, 26}  # road, sidewalk, building, vegetation, sky, car
_LAST_CITYSCAPES_ID = 33
_READ_THE_PALETTE = "Read the file with np.array(Image.open(p)), with no convert() or cv2.imread."


def binary_0_255(ids: Ids) -> str | None:
    """With two outputs or fewer there is little doubt."""
    if ids.size > 2 or ids.present != {0, VOID} or ids.facts.ignored:
        return None
    hint = (
        "only 0 and 255 occur, so 255 is probably the foreground of a binary mask: use "
        "(mask > 127).long(). Ignoring 255 would leave the model nothing to learn."
    )
    return hint if ids.is_whole_set else f"{hint} {SPARE_THE_ONES}"


def perhaps_binary_0_255(ids: Ids) -> str | None:
    """One crop of a many-class mask can hold only background and void, too."""
    if ids.strays or ids.markers != (VOID,) or not ids.present <= {0, VOID}:
        return None
    return (
        "no class but 0 occurs beside 255. If that holds for every mask, 255 is the foreground of "
        "a binary mask and must not be ignored: use (mask > 127).long()."
    )


def cityscapes_label_ids(ids: Ids) -> str | None:
    if ids.size not in (19, 20) or len(ids.strays) < 2 or ids.strays[0] < 0:
        return None
    top = ids.strays[-1]
    if not 21 <= top <= _LAST_CITYSCAPES_ID:
        return None
    if ids.has_no_gaps and ids.lowest <= 1 and top < _LAST_CITYSCAPES_ID:
        return None  # a set with every rare id of Cityscapes would hold the last one too
    if len(ids.present & _COMMON_IN_CITYSCAPES) < (1 if ids.is_spatial else 3):
        return None
    in_range = sorted(value for value in ids.present if 0 <= value < ids.size)
    wrong = f"The in-range values ({show_some(in_range)})" if in_range else "In-range values"
    return (
        "these look like Cityscapes labelIds (0..33), not trainIds (0..18). If so, load "
        f"*_labelTrainIds.png, or remap them. {wrong} are wrong too, so clamping or ignoring is "
        f"no fix. If it is another set, {grow_to(ids, top + 1, 'at least ')}."
    )


def an_image(ids: Ids) -> str | None:
    levels, facts = len(ids.facts.seen), ids.facts
    if not ids.strays or not ids.is_spatial or levels < 128 or ids.size > 128:
        return None
    # No numbering has many negative ids. Without them it takes more to rule out a small head.
    is_signed = facts.more_distinct and ids.strays[0] < -16 and ids.share > 0.25
    if not is_signed and not (ids.is_mask and levels >= 200 and ids.share > 0.9):
        return None
    return (
        f"the values fill {ids.lowest}..{ids.strays[-1]} as the intensities of an image do, and "
        "labels do not: check that the image and the mask are not swapped, and which folder or "
        "key is read."
    )


def instance_ids(ids: Ids) -> str | None:
    numbered = [value for value in ids.strays if value >= 1000]
    if not ids.is_spatial or len(numbered) < 2 or ids.size > VOID or numbered[-1] > VOID * 1000:
        return None
    if numbered[0] % 1000 > 1 or any(value % 1000 >= 200 for value in ids.strays):
        return None
    return (
        f"values such as {numbered[0]} look like instance ids, 1000 * class + instance, as in "
        "Cityscapes' *_instanceIds.png: load the semantic masks instead."
    )


def palette_read_as_grey(ids: Ids) -> str | None:
    entries = _palette_entries_by_grey(min(ids.size, VOID))
    levels = sorted(ids.present.difference(ids.markers, [0]))
    if not ids.strays or ids.strays == (ids.size,) or not entries.keys() >= set(levels):
        return None
    if (len(entries) / 256) ** len(levels) > 0.15:  # as likely to match by chance
        return None
    return (
        f"{show_some(levels)}: the grey levels of VOC/labelme palette entries "
        f"{show_some([entries[level] for level in levels])}. {_READ_THE_PALETTE}"
    )


def palette_read_as_colour(ids: Ids) -> str | None:
    levels = {0, 128} if ids.size <= 8 else {0, 64, 128, 192}
    if not ids.is_spatial or ids.facts.ignored or not ids.strays or ids.size >= 64:
        return None
    if not ids.present <= levels | {224}:
        return None
    return (
        f"{show_some(ids.strays)}: what one colour channel of the VOC/labelme palette holds. "
        f"{_READ_THE_PALETTE}"
    )


def spread_grey_levels(ids: Ids) -> str | None:
    levels = sorted(ids.present)
    if not 3 <= len(levels) == ids.size < 128:
        return None
    step = VOID / (ids.size - 1)
    if any(abs(level - step * place) >= 1 for place, level in enumerate(levels)):
        return None
    return (
        f"the {ids.size} values are evenly spaced grey levels, probably one for each class: use "
        f"(mask / {step:g}).round().long()."
    )


def blended_with_void(ids: Ids) -> str | None:
    ignores_void = ids.rule.ignore_index == VOID and ids.facts.ignored > 0
    if not ignores_void and not (VOID in ids.present and ids.is_spatial):
        return None
    blends = [value for value in ids.strays if value != VOID]
    if len(blends) < 2 - (ids.size <= 2) or blends[0] < 0 or blends[-1] > VOID:
        return None
    # Blends lie symmetrically on the way from a class to 255, where surplus classes stay low.
    # With many classes the low blends are in range, and only the high ones can tell.
    top = blends[-1]
    mirrored = blends[0] + top >= 250 and (ids.size < VOID / 3 or top >= VOID * 2 / 3)
    if top < ids.size + 16 or not (mirrored or top >= 190):
        return None
    hint = (
        "values between a class and 255 appear on region borders when a mask is smoothed: resize "
        "and rotate masks with nearest, and do not save them as JPEG. Blends of two classes stay "
        "in range, and are wrong too."
    )
    if ids.size <= 2 and not ignores_void:
        hint += " For a binary 0/255 mask, use (mask > 127).long()."
    return hint


def _palette_colour(entry: int) -> list[int]:
    """VOC deals the bits of an entry out to red, green and blue, from the top bit down."""
    return [
        sum((entry >> (3 * turn + channel) & 1) << (7 - turn) for turn in range(3))
        for channel in range(3)
    ]


@cache
def _palette_entries_by_grey(classes: int) -> dict[int, int]:
    entries: dict[int, int] = {}
    for entry in (*range(1, classes), VOID):
        red, green, blue = _palette_colour(entry)
        grey = 0.299 * red + 0.587 * green + 0.114 * blue
        for level in (round(grey), math.floor(grey)):  # Pillow rounds, libpng truncates
            entries.setdefault(level, entry)
    return entries
