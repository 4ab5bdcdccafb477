"""Phrases that several causes share, and the next step for a failure that fits none of them."""

from pyguard_kernels.diagnosis.evidence import WHOLE, Facts, Rule
from pyguard_kernels.diagnosis.hints.ids import TORCH_IGNORE, Ids
from pyguard_kernels.diagnosis.numbers import show_element

# One batch may hold only the odd masks of a set, and a threshold would empty all the others.
SPARE_THE_ONES = "If other masks hold 0 and 1, change only those that hold 255."
_FEWEST_SAMPLES = 4  # in a smaller batch, one sample is often the only one to hold a class


def grow_to(ids: Ids, size: int, qualifier: str = "") -> str:
    if ids.rule.op == "one_hot":
        return f"num_classes must be {qualifier}{size}"
    if ids.are_classes:
        return f"the model needs {qualifier}{size} outputs (num_classes, num_labels)"
    if ids.rule.role == "row":
        return f"the table needs {qualifier}{size} rows"
    return f"the indexed dimension needs {qualifier}{size} entries"


def if_computed(ids: Ids) -> str:
    return (
        f"If it is computed, a value on the upper edge gives {ids.size}, as in bucketize, "
        f"searchsorted or (x * {ids.size}).long(), and so does a length used as the last index."
    )


def scan_call(ids: Ids) -> str:
    ignore = ids.rule.ignore_index
    in_use = ignore is not None and (ignore != TORCH_IGNORE or ids.facts.ignored)
    return f"pg.scan(dataset, {ids.size}{f', ignore_index={ignore}' if in_use else ''})"


def how_to_find_the_files(ids: Ids) -> str:
    return f"to find the files: {scan_call(ids)}"


def rarity(ids: Ids) -> str:
    place = "" if ids.only_sample is None else f", all in row {ids.only_sample} of the batch"
    return f"the bad values are rare: {ids.facts.count:,} of {ids.counted:,}{place}."


def reach(ids: Ids, what: str, end: str) -> str:
    """One value alone does not show that a numbering carries on."""
    if len(ids.strays) == 1:
        return f"{ids.strays[0]} is the only value past {end}."
    return f"the {what} carry on past {end}, up to {ids.strays[-1]}."


def in_one_sample(ids: Ids) -> str | None:
    samples = ids.facts.shape[0] if ids.facts.shape else 0
    if ids.only_sample is None or samples < _FEWEST_SAMPLES or not ids.is_mask:
        return None
    return (
        f"every bad value is in row {ids.only_sample} of the batch of {samples}, so one mask alone "
        "may be at fault. Look at the others before you change them all."
    )


def next_step(rule: Rule, facts: Facts) -> str:
    """It names no cause, so it cannot be wrong."""
    first = show_element(rule.name, facts.positions[0]) if facts.positions else rule.name
    if rule.test != WHOLE or rule.role in ("value", "cast"):
        return f"no known cause fits. Follow {first} back to the step that computed or loaded it."
    sized = {"row": "the table", "index": "the indexed tensor"}.get(rule.role, "the model's output")
    if rule.low > rule.high:
        return f"{sized} is empty: look at the filter, mask or setting that gave it its size."
    return (
        f"no known cause fits. Follow {first} back to where it was computed or loaded, and check "
        f"that {sized} was sized for the same numbering."
    )
