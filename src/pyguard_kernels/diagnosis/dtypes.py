"""The report for a tensor of the wrong dtype."""

from collections.abc import Sequence

from pyguard_kernels.diagnosis.evidence import Facts, Rule, Where
from pyguard_kernels.diagnosis.hints import hints_for
from pyguard_kernels.diagnosis.message import compose, describe_tensor, found
from pyguard_kernels.diagnosis.numbers import nearest_in, show_bounds
from pyguard_kernels.diagnosis.report import Report

_METHODS = {"int64": ".long()", "int32": ".int()", "float32": ".float()", "float64": ".double()"}
_FLOATS_HELD_BY = {
    "float32": ("float16", "bfloat16"),
    "float64": ("float16", "bfloat16", "float32"),
}


def explain_dtype(
    cast: Rule,
    dtype: str,
    wanted: Sequence[str],
    *,
    everything: Facts | None,
    lost: Facts | None,
    bad_ids: tuple[Rule, Facts] | None,
    where: Where,
) -> Report:
    """`everything` surveys the tensor, and `lost` is what the cast to `wanted[0]` would change.

    `bad_ids` is what would still be out of range after the cast.
    """
    rows = [describe_tensor(cast, everything)] if everything else []
    if lost:
        report = Report("dtype", cast.op, cast.name, lost.count, lost.positions, lost.values)
        share = f"{lost.count:,} of the {lost.numel:,} values"
        hints = [f"a cast to {wanted[0]} would change {share}.", *hints_for(cast, lost)]
        rows.append(found(cast, lost))
    else:
        report = Report("dtype", cast.op, cast.name)
        hints = [*_swapped_arguments(cast, dtype), _how_to_cast(dtype, wanted[0], everything)]
        if bad_ids:
            rule, facts = bad_ids
            hints[-1] += (
                f" That alone is not enough: {facts.count:,} of the values would be outside "
                f"{show_bounds(rule)}."
            )
            hints += hints_for(rule, facts)
            rows.append(found(rule, facts))
    report.hints.extend(hints)
    headline = f"{cast.name} has dtype {dtype}, expected {' or '.join(wanted)}"
    return compose(report, headline, rows, where)


def _swapped_arguments(cast: Rule, dtype: str) -> list[str]:
    is_loss = "cross_entropy" in cast.op or cast.op == "nll_loss"
    if not is_loss or cast.name != "input" or "float" in dtype:
        return []
    return [
        "input must be the model's floating-point output. Whole numbers there usually mean that "
        "input and target are swapped, or that argmax or a threshold came first, which leaves no "
        "gradient."
    ]


def _how_to_cast(dtype: str, wanted: str, everything: Facts | None) -> str:
    """For a cast under which no value wraps, is truncated or overflows."""
    call = _METHODS.get(wanted, f".to(torch.{wanted})")
    if dtype in _FLOATS_HELD_BY.get(wanted, ()):
        return f"the cast to {wanted} is lossless: use {call}."
    if everything is None:
        return f"cast it with {call}, or with pg.safe_cast, which checks that the values fit."
    if "float" not in wanted:
        whole = "every value is whole, so " if "float" in dtype else ""
        return f"{whole}the cast to {wanted} is lossless: use {call}."
    if _are_small_whole_numbers(everything, wanted):
        return f"the cast to {wanted} is lossless: use {call}."
    return f"every value is within the range of {wanted}, but {call} may round some."


def _are_small_whole_numbers(facts: Facts, dtype: str) -> bool:
    """Whether `dtype` holds every whole number up to the largest one here."""
    largest = max(abs(facts.lowest or 0), abs(facts.highest or 0))
    if facts.fractional or largest > 2**53:
        return False
    return all(nearest_in(dtype, value) == value for value in (largest, largest - 1))
