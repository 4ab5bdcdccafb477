"""The reports for rules that concern a whole row, a total or an order, not one element.

Their `facts` are those of a small derived tensor: the row maxima, the total, the bad offsets.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from pyguard_kernels.diagnosis.evidence import Facts, Position, Rule, Where
from pyguard_kernels.diagnosis.hints import hints_for
from pyguard_kernels.diagnosis.message import compose, describe_tensor, found
from pyguard_kernels.diagnosis.numbers import show_element
from pyguard_kernels.diagnosis.report import Kind, Report


def report_of(kind: Kind, rule: Rule, facts: Facts, hints: list[str]) -> Report:
    return Report(kind, rule.op, rule.name, facts.count, facts.positions, facts.values, hints)


def share(facts: Facts, name: str) -> str:
    return f"{facts.count:,} of {facts.numel:,} {name} values {'is' if facts.count == 1 else 'are'}"


def _reworded(kind: Kind, rule: Rule, facts: Facts, where: Where, what: str, why: str) -> Report:
    """As for any element-wise rule, but with other words than its bounds would give."""
    headline = f"{share(facts, rule.name)} {what}"
    rows = [describe_tensor(rule, facts), ("allowed", why), found(rule, facts)]
    return compose(report_of(kind, rule, facts, hints_for(rule, facts)), headline, rows, where)


def explain_weights(rule: Rule, facts: Facts, where: Where) -> Report:
    what = "NaN" if facts.nan == facts.count else "negative or not finite"
    return _reworded("range", rule, facts, where, what, "finite and >= 0")


def ctc_explainer(blank: int) -> Callable[[Rule, Facts, Where], Report]:
    def explain(rule: Rule, facts: Facts, where: Where) -> Report:
        labels = f"{int(blank == 0)}..{rule.high - (blank == rule.high)}"
        why = f"{labels} ({rule.high + 1} classes, blank={blank}), up to each target_lengths"
        return _reworded("index", rule, facts, where, f"not a label in {labels}", why)

    return explain


def explain_zero_rows(width: int, rule: Rule, facts: Facts, where: Where) -> Report:
    row = f"row {facts.positions[0][0]} of {rule.name}" if facts.shape else rule.name
    more = f", as do {facts.count - 1:,} more" if facts.count > 1 else ""
    hint = "every choice in the row was masked out, or has underflowed to 0."
    if (*facts.shape, width) == (1, 1):
        hint = (
            "everything was masked. If each sample draws another from its batch, a batch of one "
            "leaves none: use a batch of 2 or more (drop_last=True)."
        )
    headline = f"{row} sums to 0{more}; each row needs a positive sum"
    rows = [(rule.name, f"{facts.dtype} {(*facts.shape, width)} on {facts.device}")]
    return compose(report_of("range", rule, facts, [hint]), headline, rows, where)


def explain_offsets(
    size: int,
    unit: str,
    rule: Rule,
    facts: Facts,
    where: Where,
    starts_at_zero: bool = False,
    multiple_of: int = 1,
) -> Report:
    def fault(position: Position, value: float) -> str:
        if starts_at_zero and position == (0,):
            return "must be 0"
        if value < 0 or value > size:
            return "is negative" if value < 0 else f"exceeds the {size:,} {unit}"
        if value % multiple_of and position[-1] < facts.shape[-1] - 1:
            return f"is not a multiple of {multiple_of}"
        return "is less than the one before"

    lines = [
        f"{show_element(rule.name, at)} = {value} {fault(at, value)}"
        for at, value in zip(facts.positions[:3], facts.values, strict=False)
    ]
    allowed = f"0..{size}" + ", starting at 0" * starts_at_zero + "; they must not decrease"
    hints = []
    if starts_at_zero and facts.positions[0] == (0,) and facts.values[0] > 0:
        hints.append(
            "if these were cut from a longer list, as DataParallel cuts its inputs, rebuild them "
            "for each shard, or use a padded 2-D input. If they are the bags' ends, put a 0 first."
        )
    if any("multiple" in line for line in lines):
        hints.append(f"each group must start on 16 bytes: pad it to a multiple of {multiple_of}.")
    if not hints:
        hints.append(f"build them as a running sum of the lengths, from the same {unit} as here.")
    headline = f"{share(facts, rule.name)} not valid for {size:,} {unit}"
    rows = [("allowed", allowed), ("found", "\n".join(lines))]
    return compose(report_of("index", rule, facts, hints), headline, rows, where)


def explain_total(wanted: str, rule: Rule, facts: Facts, where: Where) -> Report:
    name = show_element(rule.name, facts.positions[0])
    headline = f"{name} sum to {facts.values[0]:,}, which does not match {wanted}"
    hint = "compute both from the same data, after any filter, padding or split of the batch."
    return compose(report_of("shape", rule, facts, [hint]), headline, [], where)


def explain_short_source(
    op: str, selected: int, source: Position, row: int, first_unfilled: Position, where: Where
) -> Report:
    """`row` is how many elements one entry of the mask stands for."""
    available = math.prod(source)
    in_rows = row > 1 and source[-1:] == (row,)
    asked = f"{selected:,} elements" + f" ({selected // row:,} rows of {row})" * in_rows
    given = f"{available:,}" + f" ({available // row:,} rows)" * in_rows
    hint = (
        "make the placeholder count match the features. In a multimodal model, check the number "
        "of image tokens for each image, and that truncation has dropped no image."
    )
    if not in_rows:
        hint = "give source one element for each True of the mask, as it is after broadcasting."
    report = Report("shape", op, "source", selected - available, [first_unfilled])
    rows = [("source", str(source)), ("unfilled", f"from {show_element('input', first_unfilled)}")]
    headline = f"the broadcast mask selects {asked}, but source has {given}"
    return compose(replace(report, hints=[hint]), headline, rows, where)


def explain_no_choice(rule: Rule, count: int, where: Where) -> Report:
    """For ids that cannot be read just now, and are bad whatever they are."""
    headline = f"no value of {rule.name} can be valid, because {rule.origin}"
    hint = "look at the filter, mask or setting that left that size at 0."
    return compose(Report("index", rule.op, rule.name, count, hints=[hint]), headline, [], where)


def explain_assertion(message: str, rule: Rule, facts: Facts, where: Where) -> Report:
    headline = "the condition is false" + (f": {message}" if message else "")
    hint = "the code at that line asserts it: look at the values that the condition is made from."
    return compose(report_of("range", rule, facts, [hint]), headline, [], where)
