"""Lays out a failure: what, where, the facts, then the help."""

import math
import re
import textwrap
from collections.abc import Sequence
from dataclasses import replace

from pyguard_kernels.diagnosis.evidence import (
    FINITE,
    NO_OVERFLOW,
    TOTAL_OVERFLOW,
    WEIGHTLESS,
    WHOLE,
    Facts,
    Rule,
    Where,
)
from pyguard_kernels.diagnosis.hints import hints_for
from pyguard_kernels.diagnosis.numbers import show, show_all, show_bounds, show_element
from pyguard_kernels.diagnosis.report import Kind, Report, Sample

Row = tuple[str, str]  # a label and its text, which may have several lines

_WIDTH = 100
_CODE = re.compile(r"\w\([^()]*\)|\([^()]*\)\.\w|`[^`]*`")  # f(a, b), (a > b).c or `a b`
_OFFENDERS_SHOWN = 3
_SAMPLES_SHOWN = 4
_FILES_SHOWN = 3
_LABEL = re.compile(r"^  [^\s-][^:\n]{0,11}: +", re.MULTILINE)
_NOUNS = {"class": "a class", "label": "a class", "row": "a row", "index": "an index"}


def compose(report: Report, headline: str, rows: Sequence[Row], where: Where) -> Report:
    """`report` with its message and rank filled in."""
    lines = [f"{report.op}: {headline}", *_location(where)]
    if where.module:
        rows = [("module", where.module), *rows]
    indent = min(max((len(label) for label, _ in rows), default=0), 12) + 2
    for label, text in rows:
        lines.append(f"  {label + ': ':<{indent}}" + text.replace("\n", "\n  " + " " * indent))
    for hint in report.hints:
        lines += wrap(f"help: {hint}", 2)
    return replace(report, rank=where.rank, message="\n".join(lines))


def with_samples(report: Report, samples: list[Sample]) -> Report:
    """Adds them to the report, and their row to its message."""
    if not samples:
        return report
    lines = [sample.name + _show_files(sample.files) for sample in samples[:_SAMPLES_SHOWN]]
    if rest := len(samples) - len(lines):
        lines.append(f"and {rest:,} more")
    if not samples[0].is_certain:
        lines.insert(
            0, "not certain; the candidates are" if samples[1:] else "not certain; perhaps"
        )
    rows, help_mark, hints = report.message.partition("\n  help: ")
    first = _LABEL.search(rows)
    label = "  sample: ".ljust(len(first[0]) if first else 0)
    row = label + ("\n" + " " * len(label)).join(lines)
    return replace(report, samples=samples, message=f"{rows}\n{row}{help_mark}{hints}")


def _show_files(files: list[str]) -> str:
    shown = [path if path.isprintable() else repr(path) for path in files[:_FILES_SHOWN]]
    return f" ({', '.join(shown + ['...'] * (len(files) > len(shown)))})" if files else ""


def wrap(text: str, indent: int) -> list[str]:
    """Lines with a hanging indent. Code stays on one line, so that it can be copied."""
    lines = textwrap.wrap(
        _CODE.sub(lambda code: code[0].replace(" ", "\0"), text),
        _WIDTH,
        initial_indent=" " * indent,
        subsequent_indent=" " * (indent + len("help: ")),
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [line.replace("\0", " ") for line in lines]


def explain(
    rule: Rule,
    facts: Facts,
    where: Where,
    notes: Sequence[Row] = (),
    hints: Sequence[str] | None = None,
) -> Report:
    """The report for elements that broke a rule. `hints` replace those that `facts` would give."""
    if facts.verdict == TOTAL_OVERFLOW:
        return _explain_total_overflow(rule, facts, where, notes)
    if rule.role == "target":  # its bounds may leave room for rounding
        rule = rule._replace(low=0, high=1)
    if facts.count == 0:
        headline = f"{rule.name} is finite, but so large that the loss of a position overflows"
        rows = [describe_tensor(rule, facts), *notes]
        hint = "compute the loss in float32 (autocast does), and look at why the logits have grown."
        return compose(Report("finite", rule.op, "loss", 1, hints=[hint]), headline, rows, where)
    report = Report(
        _kind(rule),
        rule.op,
        rule.name,
        facts.count,
        facts.positions,
        facts.values,
        hints_for(rule, facts) if hints is None else list(hints),
    )
    rows = [describe_tensor(rule, facts), *_allowed(rule), found(rule, facts), *notes]
    return compose(report, _headline(rule, facts), rows, where)


def explain_empty_mean(rule: Rule, facts: Facts, where: Where) -> Report:
    """The warning for a mean whose denominator is zero.

    `facts` are the labels', or those of a check with the role "mean".
    """
    if rule.role == "mean":
        count, ignore_index = facts.values[0], rule.origin
    else:
        count = facts.numel if facts.ignored == facts.numel else WEIGHTLESS
        ignore_index = str(rule.ignore_index)
    if count == WEIGHTLESS:
        cause, advice = f"the weights of the classes in {rule.name} sum to 0", "Check those weights"
    else:
        cause = f"all {count:,} {rule.name} values equal ignore_index={ignore_index}"
        advice = "Check truncation or cropping"
    hint = (
        f"the logits are not at fault, and the gradient is zero. {advice}, "
        'or use reduction="sum" and divide by max(count, 1).'
    )
    report = Report("index", rule.op, rule.name, hints=[hint])
    return compose(report, f"{cause}, so the mean is 0/0 = NaN", [], where)


def explain_edited_logits(rule: Rule, facts: Facts, where: Where) -> Report:
    hint = (
        "autograd does not see a change made through NumPy or .data, and the fused loss reads the "
        "logits again in its backward pass. Edit a copy, such as logits.detach().clone(), or edit "
        "them after backward()."
    )
    headline = f"{rule.name} or its target was changed between the loss and its backward pass"
    report = Report("edited", rule.op, rule.name, 1, hints=[hint])
    return compose(report, headline, [describe_tensor(rule, facts)], where)


def _explain_total_overflow(rule: Rule, facts: Facts, where: Where, notes: Sequence[Row]) -> Report:
    hint = 'compute the loss in float32 (autocast does), or use reduction="mean".'
    headline = f"every term of the loss is finite, but their total overflows {facts.dtype}"
    return compose(Report("finite", rule.op, "loss", 1, hints=[hint]), headline, notes, where)


def describe_tensor(rule: Rule, facts: Facts) -> Row:
    text = f"{facts.dtype} {facts.shape} on {facts.device}"
    if facts.lowest is not None and facts.highest is not None and rule.role != "logit":
        ends = [show(end, facts.dtype, rule) for end in (facts.lowest, facts.highest)]
        text += ", values " + (" to " if "float" in facts.dtype else "..").join(ends)
    if facts.ignored:
        text += f", {facts.ignored:,} ignored"
    return rule.name, text


def found(rule: Rule, facts: Facts) -> Row:
    shown = list(zip(facts.positions, facts.values, strict=True))[:_OFFENDERS_SHOWN]
    lines = [f"{show_element(rule.name, at)} = {show(v, facts.dtype, rule)}" for at, v in shown]
    if facts.count > len(shown) > 0:
        kinds = [*facts.distinct, *([math.nan] if facts.nan and rule.test != NO_OVERFLOW else [])]
        listed = show_all(kinds, facts.dtype, rule) + (", ..." if facts.more_distinct else "")
        lines[-1] += f"   and {facts.count - len(shown):,} more"
        if len(kinds) == 1:
            lines[-1] += f", all {listed}"
        elif kinds and (rule.test == FINITE or (rule.test == WHOLE and not facts.fractional)):
            lines += textwrap.wrap(f"the bad values are {listed}", _WIDTH - 12)
    return "found", "\n".join(lines)


def _kind(rule: Rule) -> Kind:
    if rule.role == "cast":
        return "dtype"
    return "index" if rule.test == WHOLE else "finite" if rule.test == FINITE else "range"


def _headline(rule: Rule, facts: Facts) -> str:
    verb = "is" if facts.count == 1 else "are"
    share = f"{facts.count:,} of {facts.numel:,} {rule.name} values"
    if rule.role == "logit":
        places = "position" if facts.count == 1 else "positions"
        return f"the loss is NaN or Inf at {facts.count:,} {places}, because of {rule.name}"
    if rule.role == "cast":
        return f"{share} would not survive a cast to {rule.origin}"
    if rule.test == FINITE:
        counts = {"NaN": facts.nan, "Inf": facts.positive_inf, "-Inf": facts.negative_inf}
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
        return f"{share} {verb} not finite ({kinds})"
    if rule.test != WHOLE:
        return f"{share} {verb} not in {show_bounds(rule)}"
    noun = _NOUNS.get(rule.role, "a whole number")
    if rule.low > rule.high:
        return f"{share} {verb} not {noun}: there are none to choose from"
    return f"{share} {verb} not {noun} in {show_bounds(rule)}"


def _allowed(rule: Rule) -> list[Row]:
    if rule.test == FINITE:
        return []
    text = show_bounds(rule) if rule.low <= rule.high else "nothing"
    if rule.role == "cast":
        return [("allowed", f"whole numbers in {text}" if rule.test == WHOLE else text)]
    if rule.origin:
        text += f" ({rule.origin})"
    if rule.ignore_index is not None:
        text += f", or ignore_index={rule.ignore_index}"
    return [("allowed", text)]


def _location(where: Where) -> list[str]:
    rank = "" if where.rank is None else f" (rank {where.rank} of {where.world_size})"
    lines = []
    for frame in where.frames:
        lines.append(f"  --> {frame.path}:{frame.line} in {frame.function}{rank}")
        lines += [f"      {frame.source}"] if frame.source else []
        rank = ""
    return [f"  -->{rank}"] if rank else lines
