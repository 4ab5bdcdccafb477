"""Follows a NaN or an Inf back to the op that made it. That waits for the device."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import Parameter

from pyguard_kernels.diagnosis.evidence import RANGE, Facts, Position, Rule, Where
from pyguard_kernels.diagnosis.origins import Origin, Reached, Sighting, explain_value
from pyguard_kernels.diagnosis.reasons import Event, Operand
from pyguard_kernels.diagnosis.report import Report
from pyguard_kernels.guarding.readable import is_readable
from pyguard_kernels.runtime import failures, kinds, torch_private
from pyguard_kernels.runtime.dispatch import enforce
from pyguard_kernels.runtime.pending import holds_failure_of
from pyguard_kernels.runtime.reading import describe_values, find_offenders
from pyguard_kernels.runtime.site import locate, module_path
from pyguard_kernels.watching import catalogue
from pyguard_kernels.watching.steps import IS_FINITE, Arguments, Given, Sources, Step

Explain = Callable[[Facts, Where], Report | None]
Wording = Callable[[Origin, Reached], Report]

_IS_NO_NAN = IS_FINITE._replace(test=RANGE, low=-math.inf, high=math.inf)
_MASKS = ("key_padding_mask", "src_key_padding_mask", "attn_mask", "src_mask", "mask")


def failing_rule(explain: Explain) -> Rule:
    return failures.explained(IS_FINITE, partial(_explain_first, explain))


def require_finite(t: Tensor, explain: Explain) -> None:
    """Unlike a step's check, this one fails, unless `explain` gives None."""
    enforce(t, failing_rule(explain))


def _explain_first(explain: Explain, rule: Rule, facts: Facts, where: Where) -> Report | None:
    if holds_failure_of("watch"):  # a NaN spreads while its deferred report waits to be raised
        return None
    with torch.no_grad(), torch_private.no_torch_function():
        return explain(facts, where)


def report_from(
    sources: Sources, is_nan: bool, reached: Reached, wording: Wording = explain_value
) -> Report | None:
    """None if no step among `sources` gave such a value."""
    if (step := _first_with(sources, is_nan)) is None:
        return None
    origin = _origin(step, is_nan)
    report = wording(origin, reached)
    for each in filter(None, (origin, origin.earlier)):
        if isinstance(given := each.entry or each.source, Sighting):
            return failures.annotate(report, IS_FINITE, given.facts)
    return report


def is_reported(step: Step) -> bool:
    """Whether the NaN that it holds has been in a report."""
    source: Step | None = step
    while source and not source.is_reported:
        source = _first_with(source.sources, is_nan=True)
    return source is not None


def _first_with(sources: Sources, is_nan: bool) -> Step | None:
    holders = [step for step in sources if (step.has_nan if is_nan else step.has_inf)]
    return min(holders, key=lambda step: step.facts is None, default=None)  # masks come last


def _origin(step: Step, is_nan: bool) -> Origin:
    entry = None
    while True:
        step.is_reported = True
        source, given, facts = _carrier(step, is_nan)
        if step.entry and step.facts:
            entry = Sighting(step.entry, step.facts, step.op, where_of(step), "data")
            if source is None:
                return Origin(entry, entry=entry)
        if source is None:
            break
        step = source
    if given and facts:
        return Origin(_sighting(step, given, facts), entry=entry)
    earlier = None
    if is_nan:
        source, given, facts = _carrier(step, is_nan=False)
        if source:
            earlier = _origin(source, is_nan=False)
        elif given and facts:
            earlier = Origin(_sighting(step, given, facts))
    return Origin(event_of(step, step.facts), earlier, entry)


def _carrier(step: Step, is_nan: bool) -> tuple[Step | None, Given | None, Facts | None]:
    """The earlier step that gave `step` such a value; or else an operand that holds one."""
    if step.arguments is None:
        return _first_with(step.sources, is_nan), None, None
    untraced: tuple[None, Given | None, Facts | None] = None, None, None
    for given in step.arguments.tensors:
        t, facts = given.unchanged(), None
        if t is not None:
            facts = find_offenders(t, IS_FINITE) if t.dtype in kinds.FLOATS else None
            if not facts or not (facts.nan if is_nan else facts.count > facts.nan):
                continue
        if source := _first_with(given.sources, is_nan):
            return source, None, None
        if facts and untraced[1] is None:
            untraced = None, given, facts
    return untraced


def where_of(step: Step) -> Where:
    where = locate(step.site)
    model, module = (step.place[0](), step.place[1]()) if step.place else (None, None)
    if model is None or module is None:
        return where
    return replace(where, module=module_path(model, module))


def _sighting(step: Step, given: Given, facts: Facts) -> Sighting:
    seen = Sighting(_name(step, given.key) + given.suffix, facts, step.op, where_of(step))
    if step.place and (model := step.place[0]()) is not None:
        model = torch_private.uncompiled(model)
        for name, t in (*model.named_parameters(), *model.named_buffers()):
            if given.tensor is not None and _shares_memory(t, given.tensor):
                kind = "parameter" if isinstance(t, Parameter) else "buffer"
                facts = find_offenders(t, IS_FINITE) or facts
                return seen._replace(name=name, kind=kind, facts=facts)  # type: ignore[arg-type]
    return seen._replace(kind="parameter") if isinstance(given.tensor, Parameter) else seen


def _shares_memory(state: Tensor, t: Tensor) -> bool:
    is_alike = is_readable(state) and state.numel() == t.numel()  # DDP and FSDP pack many in one
    return is_alike and state.data_ptr() == t.data_ptr()


def _name(step: Step, key: int | str) -> str:
    if isinstance(key, str):
        return key
    assert step.arguments
    return catalogue.argument_names(step.op, step.function, step.arguments.count)[key]


def event_of(step: Step, facts: Facts | None) -> Event:
    """`facts` are those of its result, or of a gradient that it sent."""
    event = Event(step.op, where_of(step), facts, is_compiled=step.is_compiled)
    if step.arguments is None or facts is None:
        return event
    is_elementwise = step.op in catalogue.ELEMENTWISE
    if is_elementwise and facts is step.facts:
        event = replace(event, facts=_with_a_nan_first(step.op, step.arguments, facts))
    at = event.position if is_elementwise else None
    operands, tensors = {}, {}
    for given in step.arguments.tensors:
        name, t = _name(step, given.key) + given.suffix, given.unchanged()
        if t is not None:
            operands[given.key, given.suffix] = _operand(name, t, at, facts.shape)
            tensors[name] = t
    is_known = len(operands) == len(step.arguments.tensors)
    for key, value in step.arguments.others.items():
        if is_elementwise and key in (0, 1) and isinstance(value, (int, float)):
            operands[key, ""] = Operand(_name(step, key), value=value)
    if is_elementwise and not is_known:
        operands = {}  # which value stood where would be a guess
    options = {_name(step, key): value for key, value in step.arguments.others.items()}
    in_order = sorted(operands, key=lambda key: key[0] if isinstance(key[0], int) else math.inf)
    return replace(
        event,
        operands=tuple(operands[key] for key in in_order),
        options=options,
        masked=_masked(event, tensors, options.get("dim")) if facts.nan else "",
        is_known=is_known,
    )


def _with_a_nan_first(op: str, arguments: Arguments, facts: Facts) -> Facts:
    """The facts list only the first few bad values. If those are all Inf, the op runs again."""
    given: dict[int | str, object] = {each.key: each.unchanged() for each in arguments.tensors}
    operands = [{**arguments.others, **given}.get(place) for place in range(arguments.count)]
    if not facts.nan or any(map(math.isnan, facts.values)) or any(o is None for o in operands):
        return facts
    function = getattr(torch, op, None)
    nans = function and find_offenders(function(*operands), _IS_NO_NAN)
    return replace(facts, positions=nans.positions, values=nans.values) if nans else facts


def _operand(name: str, t: Tensor, at: Position | None, shape: tuple[int, ...]) -> Operand:
    operand = Operand(name, tuple(t.shape), kinds.dtype_name(t.dtype))
    if t.dtype not in kinds.FLOATS + kinds.INTEGERS or not (whole := describe_values(t)):
        return operand
    if whole.lowest is not None and whole.highest is not None and t.dtype != torch.bool:
        operand = replace(operand, ends=(whole.lowest, whole.highest))
    if t.dtype in kinds.FLOATS:
        operand = replace(operand, bad=find_offenders(t, IS_FINITE))
    sizes = list(zip(t.shape[::-1], shape[::-1], strict=False))
    if at is None or t.dim() > len(shape) or any(own not in (1, full) for own, full in sizes):
        return operand
    places = zip(at[len(at) - t.dim() :], t.shape, strict=True)
    position = tuple(place if size > 1 else 0 for place, size in places)
    return replace(operand, position=position, value=t[position].item())


def _masked(event: Event, tensors: dict[str, Tensor], dim: object) -> str:
    """In words, a row that leaves a softmax nothing to choose from."""
    if "softmax" in event.op and "input" in tensors and isinstance(dim, int):
        row = list(event.position)
        line: list[int | slice] = list(row)
        line[dim] = slice(None)
        if not (tensors["input"][tuple(line)] == -math.inf).all():
            return ""
        is_last = dim in (-1, len(row) - 1)
        shown = map(str, row[:-1] if is_last else (":" if p == slice(None) else p for p in line))
        return f"row [{', '.join(shown)}] is all -inf" if len(row) > 1 else "input is all -inf"
    if "attention" not in event.op.lower() and "Transformer" not in event.op:
        return ""
    for name in _MASKS:
        if (mask := tensors.get(name)) is not None and mask.dim():
            is_hidden = (mask if mask.dtype == torch.bool else mask == -math.inf).all(-1)
            if is_hidden.any():
                row = is_hidden.nonzero()[0].tolist()
                return f"{name} hides every key" + f" of row {', '.join(map(str, row))}" * bool(row)
    return ""
