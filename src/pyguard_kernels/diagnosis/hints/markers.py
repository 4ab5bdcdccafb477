"""Ids that were never meant as ids: void labels, padding, and memory that nothing wrote to."""

from pyguard_kernels.diagnosis.hints.ids import TORCH_IGNORE, VOID, Ids

_WHAT_NAN_BECOMES = {-(2**63), -(2**31)}


def cast_from_nan(ids: Ids) -> str | None:
    if len(ids.strays) != 1 or ids.strays[0] not in _WHAT_NAN_BECOMES:
        return None
    return (
        f"{ids.strays[0]} is what NaN or Inf turns into when cast to an integer. Check the floats "
        "before the cast, or cast with pg.safe_cast."
    )


def uninitialised_memory(ids: Ids) -> str | None:
    # Pointers and the bits of floats lie above these; timestamps and row counts lie below.
    floor = {"int64": 2**44, "int32": 2**29}.get(ids.facts.dtype)
    huge = [v for v in ids.strays if floor and abs(v) >= max(floor, 1000 * ids.size)]
    if set(huge) <= _WHAT_NAN_BECOMES:
        return None
    hint = (
        "values this large look like uninitialised memory: a torch.empty that was never filled, "
        "or a buffer read before its copy or collective had finished."
    )
    if ids.rule.role == "row":
        hint += f" If they are hashes, take them modulo {ids.size}."
    return hint


def void_label(ids: Ids) -> str | None:
    voids = [value for value in ids.markers if value > 0]
    if not voids:
        return None
    condition = "" if ids.are_classes else "if these are class labels, "
    return f"{condition}{voids[0]} is the usual void label. {_how_to_skip(ids, voids[0])}"


def torch_ignore_value(ids: Ids) -> str | None:
    if TORCH_IGNORE not in ids.markers:
        return None
    if ids.rule.role == "row":
        return (
            "-100 is the loss's ignore value and belongs in labels only. Clone the ids before "
            "masking them (labels = input_ids.clone()), or put the pad id back."
        )
    return f"-100 is torch's usual ignore value. {_how_to_skip(ids, TORCH_IGNORE)}"


def minus_one(ids: Ids) -> str | None:
    if -1 not in ids.markers:
        return None
    if ids.rule.role == "row":
        return (
            "-1 usually marks padding or an unknown category, and a table has no row -1. Give it "
            "an id of its own, such as the pad id."
        )
    hint = f'-1 usually means "ignore" or padding. {_how_to_skip(ids, -1)}'
    if ids.are_classes and ids.size > 2 and ids.facts.highest == ids.size - 2:
        hint += (
            f" But class {ids.size - 1} does not occur: if 1 was subtracted from labels that "
            "already count from 0, undo that instead."
        )
    if ids.rule.role == "index" and ids.size:
        hint += f" If the last entry was meant, write {ids.size - 1}: negatives do not wrap here."
    return hint


def wrapped_ignore_value(ids: Ids) -> str | None:
    if ids.rule.ignore_index != TORCH_IGNORE or ids.strays != (156,) or ids.size > 150:
        return None
    return "156 is -100 stored in a uint8. Cast the labels to int64 before writing -100 into them."


def wrapped_to_negative(ids: Ids) -> str | None:
    if not ids.strays or ids.strays[-1] >= 0 or ids.rule.low < 0:
        return None
    for bits in 8, 16:
        half = 2 ** (bits - 1)
        fits = ids.strays[0] >= -half and ids.strays[-1] + 2 * half < ids.size <= 2 * half
        if fits and (ids.facts.highest or 0) < half:
            return (
                f"ids from {half} up turn negative in an int{bits}, and {ids.strays[0]} would be "
                f"{ids.strays[0] + 2 * half}. If they were stored or cast so, use a wider dtype."
            )
    return None


def shifted_void(ids: Ids) -> str | None:
    if ids.rule.ignore_index != VOID or ids.strays != (VOID - 1,) or ids.size > 250:
        return None
    return (
        "254 is the void label 255 minus 1. Leave 255 as it is when subtracting 1 from the labels, "
        "and check that the zero label is not reduced twice."
    )


def _how_to_skip(ids: Ids, marker: int) -> str:
    rule, name = ids.rule, ids.rule.name
    if rule.role == "class":
        if rule.ignore_index is None or (marker > 0 and not ids.facts.ignored):
            return f"Pass ignore_index={marker}."
        if ids.facts.ignored:
            return f"Only one value can be ignored: write {rule.ignore_index} in its place."
        return f"Write {rule.ignore_index} in its place, or pass ignore_index={marker}."
    if rule.op == "ctc_loss":
        return "It lies within target_lengths here: count only the real labels of each row."
    stand_in = (
        f"{name}.clamp(min=0)" if marker < 0 else f"{name}.masked_fill({name} == {marker}, 0)"
    )
    if not name.isidentifier():
        stand_in = "0 in its place"
    return f"{rule.op} cannot skip a value: use {stand_in}, then mask those positions out."
