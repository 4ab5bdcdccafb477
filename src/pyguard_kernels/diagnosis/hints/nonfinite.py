"""NaN and Inf. The op that meets them is rarely the one that made them."""

from pyguard_kernels.diagnosis.evidence import Facts, Rule

_FLOAT16 = "float16 ends at 65504, so try bfloat16"
_WATCH = "Find the op that produced it: `with pg.watch(model):` names its line."


def softmax_of_inf(rule: Rule, facts: Facts) -> str | None:
    if rule.op != "multinomial" or not facts.nan or facts.nan != facts.count or not facts.shape:
        return None
    first = facts.positions[0]
    if facts.nan % facts.shape[-1] or first[-1] != 0:
        return None
    row = f"all of row {first[0]}" if len(first) == 2 else "the whole row"
    sources = [
        "a division by zero, such as a temperature of 0",
        f"an overflow, if the model runs in fp16 ({_FLOAT16})",
    ][:: -1 if facts.dtype == "float16" else 1]
    return (
        f"{row} is NaN, so the NaN arose earlier: softmax gives that when the logits hold Inf or "
        f"NaN, or are all masked to -Inf. Inf comes from {', or from '.join(sources)}. {_WATCH}"
    )


def nan_from_upstream(rule: Rule, facts: Facts) -> str | None:
    if not facts.nan:
        return None
    return (
        "the NaN was made earlier, by something like 0/0, Inf - Inf, or the log or root of a "
        f"negative number, or it came with the data. {_WATCH}"
    )


def infinity(rule: Rule, facts: Facts) -> str | None:
    if rule.role == "logit":
        count = facts.positive_inf
    else:
        bad = (facts.lowest, facts.highest, *facts.distinct)
        count = sum(abs(v) == float("inf") and not _allows(rule, v) for v in bad if v is not None)
    if not count:
        return None
    if facts.dtype == "float16":
        return f"Inf is probably an overflow: {_FLOAT16}, or float32 for this step."
    if not facts.positive_inf:
        return "-Inf usually comes from log(0), or from a mask filled with -inf."
    return "Inf usually comes from a division by zero, or an overflow in exp or an earlier fp16 op."


def masked_class_with_smoothing(rule: Rule, facts: Facts) -> str | None:
    if not facts.negative_inf or rule.origin != "label_smoothing":
        return None
    return (
        "label smoothing gives every class a share of the target, so one -Inf logit makes the loss "
        "infinite. Set label_smoothing=0, or leave the masked classes out of the logits."
    )


def masked_target_class(rule: Rule, facts: Facts) -> str | None:
    if not facts.negative_inf or rule.origin == "label_smoothing":
        return None
    overflow = f" If nothing is masked it overflowed: {_FLOAT16}." * (facts.dtype == "float16")
    if rule.op.startswith("binary_"):
        return (
            f"a logit of -Inf comes from a mask or from log(0): keep the logits finite.{overflow}"
        )
    return (
        "the target class is at -Inf, so its probability is 0. Check the mask or the log(0) that "
        f"put it there, or ignore those positions.{overflow}"
    )


def how_to_allow(rule: Rule, facts: Facts) -> str:
    return "to get the NaN or Inf loss back as torch does, pass allow_nonfinite=True."


def _allows(rule: Rule, value: float) -> bool:
    return rule.low <= value <= rule.high
