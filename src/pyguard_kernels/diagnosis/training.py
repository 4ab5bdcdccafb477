"""A loss or a gradient that is not finite. Where the NaN arose is not known here."""

from typing import Literal, TypeAlias

from pyguard_kernels.diagnosis.evidence import Facts, Rule, Where
from pyguard_kernels.diagnosis.message import Row, compose, explain
from pyguard_kernels.diagnosis.numbers import show
from pyguard_kernels.diagnosis.report import Report

Finder: TypeAlias = Literal["backward", "optimizer step"]  # where a bad gradient was found

_OUTCOMES = {
    "backward": "the gradients of this pass have been set to zero.",
    "optimizer step": "the step was not taken.",
}
_WATCH = "`pyguard run --watch` or `with pg.watch(model):` names the line where a NaN begins."
BUFFERS_KEEP_NAN: Row = (
    "note",
    "a batch norm that this NaN passed through in training keeps it in its running\n"
    "statistics. Inside pg.deferred() or pg.skip_bad_batches() such buffers are put back.",
)


def explain_loss(facts: Facts, where: Where) -> Report:
    report = Report("finite", "backward", "loss", 1, facts.positions, facts.values, [_WATCH])
    return compose(report, f"the loss is {show(facts.values[0])}", [], where)


def explain_gradient(
    rule: Rule, facts: Facts, model: str, loss: Facts | None, where: Where
) -> Report:
    """`facts` are those of the first bad gradient, and `loss` of the step's first bad loss."""
    rows: list[Row] = [("model", model)] if model else []
    if loss:
        rows.append(("loss", f"already {show(loss.values[0])} when backward() was called"))
    hints = [f"{_OUTCOMES[rule.op]} This is the first bad gradient; others may be too.", _WATCH]
    return explain(rule, facts, where, rows, hints)


def explain_buffer(rule: Rule, facts: Facts, model: str, where: Where) -> Report:
    rows: list[Row] = [("model", model)] if model else []
    hints = ["this buffer was finite before the step, and has been put back.", _WATCH]
    return explain(rule, facts, where, rows, hints)
