"""The reports for what `torch.distributions` refuses."""

from pyguard_kernels.diagnosis.evidence import Facts, Rule, Where
from pyguard_kernels.diagnosis.hints import hints_for
from pyguard_kernels.diagnosis.message import compose, describe_tensor, found
from pyguard_kernels.diagnosis.numbers import show, show_element
from pyguard_kernels.diagnosis.report import Report
from pyguard_kernels.diagnosis.structure import report_of, share

SAMPLE = "value"  # torch's name for what `log_prob` is given


def explain_nan(rule: Rule, facts: Facts, where: Where) -> Report:
    hints = hints_for(rule, facts)
    if facts.nan == facts.numel > 1:
        hints.append(
            "every value is NaN. If a model computed them, an earlier step has probably spoiled "
            "its weights, and the cause is in that step."
        )
    what = "NaN" if facts.nan == facts.count else "NaN or Inf"
    rows = [describe_tensor(rule, facts), found(rule, facts)]
    headline = f"{share(facts, rule.name)} {what}"
    return compose(report_of("finite", rule, facts, hints), headline, rows, where)


def explain_empty_rows(width: int, dtype: str, rule: Rule, facts: Facts, where: Where) -> Report:
    """`facts` have one element for each row."""
    at = ", ".join(map(str, facts.positions[0]))
    row = f"row {at if len(facts.shape) == 1 else f'[{at}]'} of " * bool(at) + rule.name
    fault = "is all -Inf" if rule.name == "logits" else "sums to 0"
    more = f", like {facts.count - 1:,} more" * (facts.count > 1)
    hint = (
        "every choice in the row is masked out, so none can be drawn. Leave each row one valid "
        "choice, such as an action that does nothing, or leave out the rows that have none."
    )
    rows = [(rule.name, f"{dtype} {(*facts.shape, width)} on {facts.device}")]
    return compose(report_of("range", rule, facts, [hint]), f"{row} {fault}{more}", rows, where)


def explain_bounds(rule: Rule, facts: Facts, allowed: str, where: Where) -> Report:
    """For numbers that must be positive, or have some other bound that may be open."""
    value, lowest = facts.values[0], facts.lowest
    if rule.name == SAMPLE:
        hint = (
            "the distribution gives no probability there. Check the scale of the data, or choose "
            "a distribution that covers it."
        )
        if lowest is not None and value in (rule.low, rule.high):
            hint = f"{show(value)} is on the edge of the support: clamp the data just inside it."
    elif rule.low == 0 and lowest is not None and lowest < 0:
        hint = (
            "nothing keeps it from turning negative. If it is a layer's output or a learned "
            "parameter, pass it through softplus or exp; for class scores, use logits=."
        )
    elif rule.low == 0 and lowest == 0:
        hint = (
            "it is exactly 0. exp and softplus underflow to that for a very negative input, relu "
            "gives it, and so does the std of equal values: add a small floor, such as 1e-6."
        )
    else:
        hint = f"keep it within that bound where {rule.name} is computed."
    rows = [describe_tensor(rule, facts), ("allowed", allowed), found(rule, facts)]
    headline = f"{share(facts, rule.name)} not {allowed}"
    return compose(report_of("range", rule, facts, [hint]), headline, rows, where)


def explain_events(rule: Rule, facts: Facts, constraint: str, where: Where) -> Report:
    """For a rule on whole vectors or matrices. `facts` have one element for each of them."""
    hint = f"build it so that it holds: torch.distributions.transform_to({constraint}) does that."
    if "Definite" in constraint:
        hint = (
            "it must be symmetric, with no eigenvalue at or below 0. One that is estimated from "
            "few samples, or rounded, often has one: add a little to its diagonal, or give a "
            "triangular factor with a positive diagonal as scale_tril."
        )
    elif "Simplex" in constraint:
        hint = (
            "each row must be at least 0 and sum to 1 within 1e-6, which float16 and bfloat16 "
            "seldom do: normalise it in float32."
        )
    first = show_element(rule.name, facts.positions[0])
    more = f", nor do {facts.count - 1:,} more" * (facts.count > 1)
    headline = f"{first} does not meet the constraint {constraint}{more}"
    return compose(report_of("range", rule, facts, [hint]), headline, [], where)
