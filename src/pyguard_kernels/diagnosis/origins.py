"""The reports of `watch`: where a NaN or Inf came from, and what it reached."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from pyguard_kernels.diagnosis.evidence import FINITE, Facts, Rule, Where
from pyguard_kernels.diagnosis.message import Row, compose, describe_tensor, found
from pyguard_kernels.diagnosis.numbers import show_element
from pyguard_kernels.diagnosis.reasons import Event, Reason, reason_for, reason_for_gradient
from pyguard_kernels.diagnosis.report import Report
from pyguard_kernels.diagnosis.structure import report_of

_MISSING = (
    "If it marks missing values, replace them before any arithmetic, with torch.where or "
    "nan_to_num. Multiplying by a mask does not remove them: NaN times 0 is NaN."
)


class Sighting(NamedTuple):
    """A tensor that was not finite when `user`, an op or a model, was given it."""

    name: str
    facts: Facts
    user: str
    where: Where
    kind: Literal["data", "parameter", "buffer", "unknown"] = "unknown"


@dataclass(frozen=True)
class Origin:
    source: Event | Sighting  # a sighting, if no op that was seen made it
    earlier: "Origin | None" = None  # of the Inf that the op turned into NaN
    entry: Sighting | None = None  # the model's input that it came in with


class Reached(NamedTuple):
    what: str  # "the loss"
    where: Where


def explain_value(origin: Origin, reached: Reached, preface: str = "") -> Report:
    source = origin.source
    facts: Facts | None
    if isinstance(source, Sighting):
        name, facts = source.name, source.facts
        headline, rows, hints = _arrived(source), _described(name, facts), [_outside(source)]
    else:
        reason = reason_for(source)
        name, facts = "result", source.facts
        first = "the first NaN" if facts and facts.nan else "the Inf"
        headline = f"{first} comes from {_made(source, reason)}"
        rows, hints = _described(name, facts)[:1] if facts else [], [reason.hint]
    entry, earlier = origin.entry, origin.earlier
    if earlier:
        row, hint = _earlier(earlier)
        is_mask = isinstance(earlier.source, Event) and earlier.source.facts is None
        is_incidental = isinstance(source, Event) and bool(source.masked)
        rows += [row] * (not is_incidental or earlier.source.where.frames != source.where.frames)
        hints = hints if is_incidental else [*hints, hint] if is_mask else [hint, *hints]
        entry = entry or earlier.entry
    if entry and entry is not source:
        name, facts = entry.name, entry.facts
        rows.append(("entered", f"{entry.user} at {_first(entry)}{_in_sample(entry.facts)}"))
        hints.append("it was made before the model ran, so it came with the data.")
    rows.append(("reached", reached.what + _at(reached.where, unless=source.where)))
    return _report(headline, name, facts, rows, [*filter(None, [preface]), *hints], source.where)


def explain_discarded(origin: Origin, reached: Reached) -> Report:
    """For a value that the forward pass got rid of, and the backward pass did not."""
    preface = (
        "the forward pass discards this value, as torch.where or a mask does, but the backward "
        "pass multiplies it by 0, and that is NaN. Make the operand safe before the op, as in "
        "torch.where(keep, x, 1), and select afterwards too."
    )
    return explain_value(origin, reached, preface)


def explain_gradient(event: Event, reached: Reached) -> Report:
    assert event.facts
    reason = reason_for_gradient(event)
    hints = [reason.hint]
    if event.is_compiled:
        hints = [reason_for(Event(event.op, event.where, event.facts, is_compiled=True)).hint]
    kind = "NaN" if event.facts.nan else "Inf"
    headline = f"the first {kind} comes from the backward pass of {_made(event, reason)}"
    rows = [
        *_described("gradient", event.facts)[:1],
        ("reached", reached.what + _at(reached.where)),
    ]
    return _report(headline, "gradient", event.facts, rows, hints, event.where)


def explain_untraced(name: str, facts: Facts, where: Where) -> Report:
    hint = (
        "no op that was watched made it. It came with the data, or from code that cannot be seen "
        "into: a compiled function, an extension's kernel, or another thread or rank."
    )
    headline = f"{name} is {_kind(facts)}"
    return _report(headline, name, facts, _described(name, facts), [hint], where)


def explain_update(
    optimizer: str, name: str, facts: Facts, settings: dict[str, float], where: Where
) -> Report:
    eps = settings.get("eps")
    if eps is not None and eps < (3e-8 if facts.dtype == "float16" else 1e-45):
        hint = (
            f"eps={eps:g} is 0 in {facts.dtype}, so a small gradient is divided by 0. Keep the "
            "weights in float32 and use autocast, or use bfloat16, or raise eps to 1e-4."
        )
    else:
        hint = (
            "no gradient was NaN when it was computed, so look at the update: the learning rate, "
            "a division in the optimizer, its loaded state, or what edited the gradients since."
        )
    shown = ", ".join(f"{key}={value:g}" for key, value in settings.items())
    rows = [*_described(name, facts), *[("settings", shown)] * bool(shown)]
    hints = [hint, "the step has been made, so go back to a checkpoint from before it."]
    headline = f"the step of {optimizer} made {name} {_kind(facts)}"
    return _report(headline, name, facts, rows, hints, where)


def _report(
    headline: str, name: str, facts: Facts | None, rows: list[Row], hints: list[str], where: Where
) -> Report:
    report = Report("finite", "watch", name, hints=hints)
    if facts:
        report = report_of("finite", _rule(name), facts, hints)
    return compose(report, headline, rows, where)


def _rule(name: str) -> Rule:
    return Rule(FINITE, 0, 0, None, "watch", name)


def _kind(facts: Facts) -> str:
    return "NaN" if facts.nan else "Inf"


def _described(name: str, facts: Facts) -> list[Row]:
    counts = {"NaN": facts.nan, "Inf": facts.positive_inf, "-Inf": facts.negative_inf}
    counted = ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
    _, description = describe_tensor(_rule(name)._replace(role="logit"), facts)
    return [(name, f"{description}, with {counted}"), found(_rule(name), facts)]


def _made(event: Event, reason: Reason) -> str:
    return f"{event.op}: {reason.found}" if reason.found else event.op


def _first(sighting: Sighting) -> str:
    return show_element(sighting.name, sighting.facts.positions[0])


def _in_sample(facts: Facts) -> str:
    if len(facts.shape) < 2 or not facts.last_position:
        return ""
    sample = facts.positions[0][0]
    return f", in row {sample} of the batch alone" * (facts.last_position[0] == sample)


def _at(where: Where, unless: Where | None = None) -> str:
    if not where.frames or (unless and unless.frames[:1] == where.frames[:1]):
        return ""
    return f", at {where.frames[0].path}:{where.frames[0].line}"


def _arrived(sighting: Sighting) -> str:
    kind, name, user = _kind(sighting.facts), sighting.name, sighting.user
    if sighting.kind == "data":
        return f"the {kind} came with the data, in {name} of {user}{_in_sample(sighting.facts)}"
    if sighting.kind == "unknown":
        return f"the {kind} came from outside: {user} was given it, in its operand {name}"
    return f"the {sighting.kind} {name} already held {kind} when {user} used it"


def _outside(sighting: Sighting) -> str:
    if sighting.kind == "parameter":
        return (
            "it was bad before this pass: look at the checkpoint, the initialisation "
            "(torch.empty), or an update that was written by hand."
        )
    if sighting.kind == "buffer":
        return (
            "it was bad before this pass. A running statistic keeps the NaN of any one training "
            "batch for good, even if that step was skipped, and so does a checkpoint of it."
        )
    missing = f" {_MISSING}" * bool(sighting.facts.nan)
    if sighting.kind == "data":
        return f"the model did not make it: look at the sample, and at how it is scaled.{missing}"
    return (
        "no op that was watched made it, so it came with the data, such as a target, or from "
        f"torch.empty or a kernel that cannot be seen into.{missing}"
    )


def _earlier(origin: Origin) -> tuple[Row, str]:
    source = origin.source
    if isinstance(source, Sighting):
        return ("earlier", _arrived(source)), f"start from the Inf: {_outside(source)}"
    reason = reason_for(source)
    text = f"the Inf comes from {_made(source, reason)}"
    for frame in source.where.frames[:1]:
        text += f"\n{frame.path}:{frame.line}: {frame.source}"
    return ("earlier", text), f"as for the Inf, {reason.hint}"
