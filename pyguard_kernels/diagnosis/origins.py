"""The reports of `watch`: where a NaN first appeared, and what was bad before it."""

from typing import NamedTuple

from pyguard_kernels.diagnosis.evidence import FINITE, Facts, Rule, Where
from pyguard_kernels.diagnosis.message import Row, compose, describe_tensor, found
from pyguard_kernels.diagnosis.report import Report
from pyguard_kernels.diagnosis.structure import report_of

_Named = list[tuple[str, Facts]]
_LISTED = 3


class Sighting(NamedTuple):
    module: str
    name: str
    facts: Facts


class Held(NamedTuple):
    """A module's tensors that are not finite."""

    inputs: _Named
    parameters: _Named
    buffers: _Named
    updates_buffers: bool  # its forward pass writes them, and does not read them
    has_children: bool
    is_compiled: bool = False  # so the calls of its submodules were not seen


def explain_output(
    name: str, facts: Facts, held: Held, earlier_inf: Sighting | None, where: Where
) -> Report:
    hints = _already_bad(held)
    if _has_nan(held.inputs):
        hints.insert(
            0,
            "the NaN came in with the input, and no watched module made it: look at the data, and "
            "at the code that runs just before this call.",
        )
    elif not hints and not earlier_inf:
        culprit = "this module's own code, not a submodule," if held.has_children else "it"
        culprit = "something in it" if held.is_compiled else culprit
        hints.append(
            f"all that it was given is finite, so {culprit} made the NaN: look for 0/0, an "
            "overflow, or the log or root of a negative number."
        )
    headline = f"the first NaN is in the output of {where.module}"
    return _report(headline, name, facts, _state(held), hints + _unseen(held), earlier_inf, where)


def explain_gradient(
    name: str, facts: Facts, held: Held, earlier_inf: Sighting | None, where: Where
) -> Report:
    hints = _already_bad(held) or [
        "the gradient that reached this module has no NaN, so its own backward pass made it. "
        "Common causes: sqrt, log, pow or a norm at 0, acos at 1, and a torch.where whose unused "
        "branch is NaN or Inf."
    ]
    headline = f"the first NaN is in a gradient from {where.module}"
    return _report(headline, name, facts, _state(held), hints + _unseen(held), earlier_inf, where)


def explain_arriving_gradient(
    name: str, facts: Facts, earlier_inf: Sighting | None, where: Where
) -> Report:
    hint = "the output had no NaN, so look at the loss, and at other code that uses the output."
    headline = f"the gradient is already NaN when it reaches {where.module}"
    return _report(headline, name, facts, [], [hint], earlier_inf, where)


def _report(
    headline: str,
    name: str,
    facts: Facts,
    state: list[Row],
    hints: list[str],
    earlier_inf: Sighting | None,
    where: Where,
) -> Report:
    rule = Rule(FINITE, 0, 0, None, "watch", name)
    label, description = describe_tensor(rule, facts)
    rows = [(label, f"{description}, {_counts(facts)}"), found(rule, facts), *state]
    if earlier_inf:
        module, held_in, of_inf = earlier_inf
        rows.append(("earlier", f"{_counts(of_inf)} in {held_in} of {module}"))
        hints = [*hints, _about_inf(earlier_inf)]
    return compose(report_of("finite", rule, facts, hints), headline, rows, where)


def _counts(facts: Facts) -> str:
    counts = {"NaN": facts.nan, "Inf": facts.positive_inf, "-Inf": facts.negative_inf}
    return ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)


def _state(held: Held) -> list[Row]:
    def listed(tensors: _Named, verdict: str = "already bad") -> str:
        if not tensors:
            return "fine"
        shown = ", ".join(f"{name} ({_counts(facts)})" for name, facts in tensors[:_LISTED])
        more = f" and {len(tensors) - _LISTED:,} more" * (len(tensors) > _LISTED)
        return f"{verdict}: {shown}{more}"

    buffers = "bad now, perhaps from this call" if held.updates_buffers else "already bad"
    return [
        ("inputs", listed(held.inputs, "already bad" if _has_nan(held.inputs) else "hold Inf")),
        ("parameters", listed(held.parameters)),
        ("buffers", listed(held.buffers, buffers)),
    ]


def _has_nan(tensors: _Named) -> bool:
    return any(facts.nan for _, facts in tensors)


def _already_bad(held: Held) -> list[str]:
    hints = []
    if held.parameters:
        hints.append(
            f"{held.parameters[0][0]} was bad before this call: look at the previous optimizer "
            "step (its gradients and learning rate), the initialisation or the checkpoint."
        )
    if held.buffers and not held.updates_buffers:
        hints.append(
            f"{held.buffers[0][0]} was bad before this call. A running statistic keeps the NaN of "
            "any one training batch for good, even if that step was skipped."
        )
    return hints


def _unseen(held: Held) -> list[str]:
    hint = (
        "this ran compiled, and is watched as one module. To narrow it down, run the batch again "
        'after torch.compiler.set_stance("force_eager").'
    )
    return [hint] * held.is_compiled


def _about_inf(earlier: Sighting) -> str:
    place = f"{earlier.name} of {earlier.module}"
    if not earlier.facts.positive_inf:
        return (
            f"-Inf appeared earlier, in {place}. As a mask that is harmless, unless it covers a "
            "whole row or is multiplied by 0; otherwise look for log(0) there."
        )
    advice = ": float16 ends at 65504, so try bfloat16" * (earlier.facts.dtype == "float16")
    return (
        f"Inf appeared earlier, in {place}, and Inf - Inf or 0 * Inf is NaN. Start there{advice}."
    )
