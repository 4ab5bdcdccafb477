"""The warnings for what torch accepts, though it is almost surely not what was meant."""

import math

from pyguard_kernels.diagnosis.evidence import RANGE, WHOLE, Facts, Rule, Where
from pyguard_kernels.diagnosis.hints import hints_for
from pyguard_kernels.diagnosis.message import compose, describe_tensor, found
from pyguard_kernels.diagnosis.numbers import show_element
from pyguard_kernels.diagnosis.report import Report
from pyguard_kernels.diagnosis.structure import report_of, share


def softmax_twice(op: str, classes: int, where: Where) -> Report:
    floor = math.log(1 + (classes - 1) / math.e)
    hint = (
        f"{op} applies softmax itself, so pass the logits. As it is, the loss cannot fall below "
        f"log(1 + (C-1)/e) = {floor:.3f} for C={classes}."
    )
    headline = "all input values lie in [0, 1] and each row sums to 1, so softmax is applied twice"
    return compose(Report("range", op, "input", hints=[hint]), headline, [], where)


def foreground_ignored(op: str, classes: int, ignored: Facts, where: Where) -> Report:
    rule = Rule(WHOLE, 0, 0, None, op, "target")
    hints = [
        "if the mask is stored as 0/255, the foreground is being ignored and the model learns "
        "nothing: map 255 to 1, with (target > 127).long().",
        "reducing the zero label of a binary data set looks the same: it turns 0 into 255 and 1 "
        "into 0. If that is done here, turn it off.",
    ]
    missing = "class 1 never occurs" if classes == 2 else "no other class ever occurs"
    headline = f"target holds only 0 and the ignored 255; {missing}"
    return compose(
        report_of("index", rule, ignored, hints), headline, [found(rule, ignored)], where
    )


def masks_all_zero(op: str, classes: int, batches: int, where: Where) -> Report:
    hint = (
        "a mask that is divided by 255 and then cast becomes all 0: do not apply ToTensor or /255 "
        "to masks. Before the cast the sign is clear: floats that are multiples of 1/255."
    )
    headline = f"target is 0 everywhere in the first {batches} batches, with {classes} classes"
    return compose(Report("index", op, "target", hints=[hint]), headline, [], where)


def ids_read_as_probabilities(
    op: str, shape: tuple[int, ...], outside: Facts | None, where: Where
) -> Report:
    rule = Rule(RANGE, 0, 1, None, op, "target")
    hints = []
    if shape[len(shape) > 1] == 1:
        fault = "there is only one class"
        hints.append("with one logit column the loss is always 0.")
    else:
        fault = "its values do not sum to 1"
        hints += ["in 1-D the batch is taken for the classes."] * (len(shape) == 1)
    if hints or (outside and not outside.fractional):
        hints.append(
            "for class ids use (N, C) logits with int64 ids; for one score a sample use "
            "binary_cross_entropy_with_logits."
        )
    if outside:
        fault = f"{share(outside, 'target')} not in [0, 1]"
    headline = f"target is float and shaped like input, so is read as probabilities, but {fault}"
    if outside is None:
        return compose(Report("shape", op, "target", hints=hints), headline, [], where)
    rows = [describe_tensor(rule, outside), ("allowed", "[0, 1], in rows that sum to 1")]
    report = report_of("range", rule, outside, hints)
    return compose(report, headline, [*rows, found(rule, outside)], where)


def unbounded_loss(op: str, outside: Facts, where: Where) -> Report:
    rule = Rule(RANGE, 0, 1, None, op, "target", "target")
    headline = f"{share(outside, 'target')} not in [0, 1]"
    headline += ", so the loss has no lower bound" * (outside.nan < outside.count)
    report = report_of("range", rule, outside, hints_for(rule, outside))
    return compose(report, headline, [describe_tensor(rule, outside), found(rule, outside)], where)


def ids_read_as_mask(op: str, name: str, facts: Facts, where: Where) -> Report:
    rule = Rule(WHOLE, 0, 1, None, op, name)
    headline = f"{name} has dtype uint8 and so is read as a mask, but it holds {facts.values[0]}"
    report = report_of("dtype", rule, facts, ["use .long() for ids, or .bool() for a mask."])
    return compose(report, headline, [found(rule, facts)], where)


def too_few_to_draw(op: str, draws: int, counts: Facts, where: Where) -> Report:
    rule = Rule(RANGE, draws, math.inf, None, op, "input")
    headline = (
        f"{show_element('input', counts.positions[0])} has {counts.values[0]} weight(s) above 0 "
        f"for {draws} draws without replacement, so entries of weight 0 are drawn"
    )
    report = report_of("range", rule, counts, ["draw fewer, or pass replacement=True."])
    return compose(report, headline, [], where)
