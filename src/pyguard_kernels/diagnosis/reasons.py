"""Why one op gave NaN or Inf, from its operands: what was found, and what to do about it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from pyguard_kernels.diagnosis.evidence import Facts, Number, Position, Where
from pyguard_kernels.diagnosis.numbers import show, show_element

_LARGEST = {"float16": "65504", "bfloat16": "3.4e38", "float32": "3.4e38", "float64": "1.8e308"}
_DIVERGING = "If they have grown from step to step, lower the learning rate or clip the gradients."


@dataclass(frozen=True)
class Operand:
    name: str
    shape: tuple[int, ...] = ()
    dtype: str = ""  # empty for a Python number
    bad: Facts | None = None  # its NaN and Inf
    ends: tuple[Number, Number] | None = None  # its lowest and highest value
    position: Position = ()
    value: Number | None = None  # at the result's first bad element, if the op is element-wise

    def __str__(self) -> str:
        assert self.value is not None
        return f"{show_element(self.name, self.position)} = {show(self.value, 'float32')}"


@dataclass(frozen=True)
class Event:
    """One op, at which values first stopped being finite."""

    op: str
    where: Where
    facts: Facts | None = None  # of its result, or of a gradient that it sent; None for a mask
    operands: tuple[Operand, ...] = ()
    options: Mapping[str, object] = field(default_factory=dict)  # its arguments that are no tensors
    masked: str = ""  # the row or the rows that a mask hides whole, in words
    is_known: bool = True  # no operand was overwritten or let go before it could be read
    is_compiled: bool = False

    @property
    def values(self) -> list[float]:
        return [float(each.value) for each in self.operands if each.value is not None]

    @property
    def dtype(self) -> str:
        return self.facts.dtype if self.facts else ""

    @property
    def position(self) -> Position:
        assert self.facts
        places = zip(self.facts.positions, self.facts.values, strict=True)
        return next((at for at, value in places if math.isnan(value)), self.facts.positions[0])


class Reason(NamedTuple):
    found: str
    hint: str


def reason_for(event: Event) -> Reason:
    if event.facts is None:
        return Reason(
            "it writes -Inf, as a mask does",
            "a mask is harmless unless it covers a whole row, is multiplied by 0, or hides what "
            "the loss asks for.",
        )
    reasons = (why(event) for why in _REASONS)
    return next(filter(None, reasons), None) or _unknown(event)


def reason_for_gradient(event: Event) -> Reason:
    found = _elements(event) or _ranges(event)
    op, values = event.op, event.values
    if op in ("sqrt", "rsqrt", "pow") and (not values or abs(values[0]) < 1e-12):
        hint = (
            f"the derivative of {op} is infinite at 0: add an epsilon inside it, as in "
            "(x + 1e-8).sqrt(), or clamp to a minimum above 0. One added afterwards does not help."
        )
    elif op == "pow" and values[0] < 0:
        hint = "the derivative by the exponent takes the log of the base: keep the base above 0."
    elif op in ("acos", "asin", "arccos", "arcsin", "acosh"):
        hint = f"the derivative of {op} is infinite at 1 and -1: stay 1e-6 inside, with clamp."
    elif op in ("atan2", "hypot", "angle"):
        hint = f"{op} has no derivative where both parts are 0: add an epsilon to one of them."
    elif op in ("div", "reciprocal", "log"):
        hint = f"the derivative of {op} overflows as it nears 0: raise the epsilon."
    elif any(name in op for name in ("svd", "eig")):
        hint = "the derivative divides by the gaps between the values, and two of them are equal."
    elif any(name in op for name in ("norm", "std", "dist")):
        hint = f"the derivative of {op} divides by its result, which may be 0: add an epsilon."
    elif event.dtype == "float16":
        hint = "a float16 gradient overflows past 65504: use a GradScaler, or bfloat16."
    else:
        hint = (
            "this is where a bad gradient was first seen. Look for sqrt, log, pow or a norm at 0 "
            f"in it, and for huge values around it. {_DIVERGING}"
        )
    return Reason(found, hint + _tiny_epsilon(event) * ("epsilon" in hint))


def _elements(event: Event) -> str:
    return ", ".join(str(each) for each in event.operands if each.value is not None)


def _ranges(event: Event) -> str:
    known = [(each.name, each.ends) for each in event.operands if each.ends]
    return ", ".join(f"{name} spans {low:.3g} to {high:.3g}" for name, (low, high) in known[:3])


def _tiny_epsilon(event: Event) -> str:
    return " In float16 an epsilon under 6e-8 is 0." * (event.dtype == "float16")


def _division(event: Event) -> Reason | None:
    divides = event.op in ("div", "true_divide", "floor_divide", "fmod", "remainder", "reciprocal")
    values = event.values
    if not divides or not values or values[-1] != 0:
        return None
    what = "0 / 0 is NaN" if values == [0, 0] else "this is a division by zero"
    if not event.operands[-1].dtype:
        return Reason(_elements(event), f"{what}: the number that it divides by is 0.")
    hint = (
        f"{what}. A count, a sum, a norm or a range is 0 for an empty, silent or constant sample: "
        "leave such samples out, or clamp the divisor to a small minimum."
    )
    return Reason(_elements(event), hint + _tiny_epsilon(event))


def _outside_the_domain(event: Event) -> Reason | None:
    op, values = event.op, event.values
    if not values:
        return None
    x = values[0] + (op == "log1p")
    if op in ("log", "log2", "log10", "log1p", "rsqrt") and x == 0:
        hint = (
            f"{op} of {show(values[0])} is infinite. If that value cannot be right, such as a size "
            "of 0, mend or drop its sample. If it is a probability that saturated, work from the "
            "logits (log_softmax, logsigmoid) or add an epsilon here: 1 - 1e-8 rounds to 1."
        )
    elif op in ("log", "log2", "log10", "log1p", "sqrt", "rsqrt") and x < 0:
        fix = "That is rounding: clamp it" if x > -1e-3 else "Find why it is negative, or clamp it"
        hint = f"{op} is NaN below {-(op == 'log1p')}. {fix} to a small minimum first."
    elif op in ("acos", "asin", "arccos", "arcsin", "atanh", "erfinv") and abs(x) >= 1:
        hint = (
            f"{op} is not finite beyond -1 and 1, nor is its derivative on them: stay 1e-6 inside."
        )
    elif op == "logit" and not 0 < x < 1:
        hint = "logit is finite only between 0 and 1: pass eps."
    elif op == "pow" and len(values) == 2 and x < 0 and not values[1].is_integer():
        hint = "a fractional power of a negative number is NaN: clamp the base above 0, or use abs."
    elif op == "pow" and len(values) == 2 and x == 0 and values[1] < 0:
        hint = "a negative power of 0 is Inf: clamp the base above 0, or set those results to 0."
    else:
        return None
    return Reason(_elements(event), hint + _tiny_epsilon(event) * (x == 0))


def _masked_row(event: Event) -> Reason | None:
    if not event.masked:
        return None
    hint = (
        "softmax over nothing is 0 / 0. Leave each row one entry unmasked, drop samples that are "
        "all padding, or mask with torch.finfo(dtype).min in place of -inf."
    )
    if "softmax" not in event.op:
        hint = (
            "attention over no key is 0 / 0. Drop samples that are all padding, or leave each one "
            "key. If none is empty, check the mask's sense: here True means hidden."
        )
    return Reason(event.masked, hint)


def _too_few(event: Event) -> Reason | None:
    if not event.operands or not event.facts or not event.facts.nan:
        return None
    first = event.operands[0]
    each = math.prod(first.shape) // event.facts.numel
    if first.dtype and each == 0 and 0 in first.shape:
        hint = (
            "a mean over nothing is 0 / 0. A mask or a filter selected no element: skip this term "
            "then, or divide a sum by max(count, 1)."
        )
        return Reason(f"{first.name} is empty, with shape {first.shape}", hint)
    if each == 1 and event.op in ("std", "var", "std_mean", "var_mean") and not first.bad:
        hint = (
            f"{event.op} divides by n - 1, which is 0. A last batch of one does this: pass "
            "correction=0, skip it for one element, or use drop_last=True."
        )
        return Reason(f"it is taken over one element, of {first.name} {first.shape}", hint)
    return None


def _of_a_loss(event: Event) -> Reason | None:
    by_name = {each.name: each for each in event.operands}
    target, given = by_name.get("target"), by_name.get("input")
    if any(each.bad for each in event.operands):
        return None
    if event.op == "ctc_loss":
        hint = (
            "a target needs one frame for each label, and one more between equal neighbours. Drop "
            "samples that are too short, downsample less, or pass zero_infinity=True."
        )
        return Reason("a target has no alignment with its input", hint)
    if not target or not target.ends:
        return None
    ignored = event.options.get("ignore_index")
    if event.op in ("cross_entropy", "nll_loss") and target.ends == (ignored, ignored):
        hint = 'the mean is 0 / 0. Check truncation or cropping, or use reduction="sum".'
        return Reason(f"every target equals ignore_index={ignored}", hint)
    if event.op == "kl_div" and target.ends[0] < 0 and not event.options.get("log_target"):
        hint = "it takes the log of target, which must be probabilities; or pass log_target=True."
        return Reason(f"target goes down to {target.ends[0]:.3g}", hint)
    weight = by_name.get("weight")
    if event.op in ("cross_entropy", "nll_loss") and given and weight and weight.ends:
        hint = "the mean divides by the weights of the classes in target, which may sum to 0."
        return Reason(_ranges(event), hint) if weight.ends[0] <= 0 else None
    return None


def _of_a_norm(event: Event) -> Reason | None:
    variance = next((each for each in event.operands if each.name == "running_var"), None)
    if variance and variance.ends and variance.ends[0] < 0:
        hint = "a variance cannot be negative: look at the checkpoint, or at what averaged it."
        return Reason(f"running_var goes down to {variance.ends[0]:.3g}", hint)
    eps = event.options.get("eps")
    is_zero = isinstance(eps, (int, float)) and eps < (3e-8 if event.dtype == "float16" else 1e-45)
    if is_zero and not any(each.bad for each in event.operands):
        hint = f"a row of zeros gives 0 / 0, since eps is 0 in {event.dtype}: raise it to 1e-4."
        return Reason(f"eps={eps}, and {_ranges(event)}", hint)
    return None


def _of_inf(event: Event) -> Reason | None:
    infinite = [each for each in event.operands if each.bad]
    if not infinite or not event.facts or not event.facts.nan:
        return None
    found = _elements(event) or f"{infinite[0].name} holds Inf"
    if event.op == "mul" and 0 in event.values:
        hint = "0 * Inf is NaN. If the 0 is meant to mask the Inf, select with torch.where instead."
    elif "softmax" in event.op:
        hint = "softmax subtracts each row's maximum, and Inf - Inf is NaN."
    else:
        hint = "Inf - Inf, 0 * Inf and Inf / Inf are NaN, so the fault is where the Inf came from."
    return Reason(found, hint)


def _overflow(event: Event) -> Reason | None:
    assert event.facts
    largest = max((abs(end) for each in event.operands for end in each.ends or ()), default=0)
    is_half = event.dtype == "float16"
    if event.facts.nan and largest < (250 if is_half else 1e15):
        return None
    if not event.is_known or (event.is_compiled and largest < 1e15 and not is_half):
        return None
    hint = f"the result overflows {event.dtype}, which ends at {_LARGEST.get(event.dtype)}. "
    if event.op in ("exp", "exp2", "expm1", "cosh", "sinh"):
        hint += "Subtract the maximum first, as softmax and logsumexp do, or clamp the exponent."
    elif is_half:
        hint += "Compute this step in float32, or use bfloat16."
    elif largest >= 1e9:
        hint += f"The operands are huge. {_DIVERGING} Otherwise scale the data."
    else:
        return None
    return Reason(_elements(event) or _ranges(event), hint)


def _unknown(event: Event) -> Reason:
    if event.is_compiled:
        hint = (
            "this ran compiled, and is watched as one op. To find the line, run the batch again "
            'after torch.compiler.set_stance("force_eager").'
        )
    elif event.is_known:
        hint = (
            "all that it was given is finite: look for 0 / 0, an overflow, or a log or root in it."
        )
    else:
        hint = (
            "an operand was overwritten in place, or was too large to keep, so it may have been "
            "bad already. Run this line without the in-place form, or on a smaller batch."
        )
    return Reason(_elements(event) or _ranges(event), hint)


_REASONS: tuple[Callable[[Event], Reason | None], ...] = (
    _division,
    _outside_the_domain,
    _masked_row,
    _too_few,
    _of_a_loss,
    _of_a_norm,
    _of_inf,
    _overflow,
)
