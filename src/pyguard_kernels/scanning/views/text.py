"""A result for a terminal or a log."""

import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from pyguard_kernels.diagnosis.message import wrap
from pyguard_kernels.diagnosis.numbers import show, show_element
from pyguard_kernels.scanning.findings.finding import Finding, percent
from pyguard_kernels.scanning.kinds import glob_of
from pyguard_kernels.scanning.sources import Source, name_of, printable
from pyguard_kernels.scanning.summary import BadSample, Summary
from pyguard_kernels.scanning.tally import Group
from pyguard_kernels.scanning.walk import NO_READER, NOT_A_MASK, SkippedFiles

Spelling = Callable[[Mapping[str, Any]], str]

_LISTED = 20
_NAMED = 5
_BARS = 40
_ANNOTATIONS = (".txt", ".json", ".xml", ".csv")
# What an error means for the whole scan, unless it means that the labels are unfit.
_VERDICTS = {
    **dict.fromkeys(("not_read", "random_samples"), "not every label was seen"),
    **dict.fromkeys(
        ("mask_without_image", "image_without_mask", "unreadable_image", "different_sizes"),
        "images and masks do not match",
    ),
    "nonfinite_inputs": "inputs hold NaN or Inf",
}


class Bar(NamedTuple):
    value: str
    count: int  # type: ignore[assignment]
    share: float  # of all labels
    length: float  # beside the longest bar
    status: str  # "bad", "ignored" or ""


def as_keywords(settings: Mapping[str, Any]) -> str:
    single = {k: v[0] if isinstance(v, list) and len(v) == 1 else v for k, v in settings.items()}
    text = ", ".join(f"{name}={value!r}" for name, value in single.items())
    return re.sub(r"(?<=[=\[ ])nan(?=[,\]]|$)", 'float("nan")', text)


def as_flags(settings: Mapping[str, Any]) -> str:
    words = []
    for name, value in settings.items():
        flag = "--" + name.replace("_", "-")
        if name == "mapping":
            words += ["--map", ",".join(f"{old}:{new}" for old, new in value.items())]
        elif value is True:
            words.append(flag)
        else:
            for each in value if isinstance(value, list) else [value]:
                words += [flag, str(each)]
    return printable(shlex.join(words))


def headline(result: Summary) -> str:
    scanned = _counted(result.scanned, result.unit)
    problems = []
    if bad := len({entry.source for entry in result.bad}):
        problems.append(f"{bad:,} of {scanned} {'has' if bad == 1 else 'have'} bad labels")
    if result.unreadable:
        problems.append(f"{len(result.unreadable):,} of {scanned} could not be read")
    errors = [finding.cause for finding in result.findings if finding.severity == "error"]
    if not problems and any(cause not in _VERDICTS for cause in errors):
        problems.append(f"the labels of {scanned} are unfit for training")
    others = list(dict.fromkeys(_VERDICTS[cause] for cause in errors if cause in _VERDICTS))
    clean = "no bad labels in" if result.settings.num_classes else "described the labels of"
    if others and not problems:
        summary = f"{', and '.join(others)} ({scanned} scanned)"
    else:
        summary = ", and ".join(problems + others) or f"{clean} {scanned}"
    of_all = f" of {result.total:,}" if result.total else ""
    if result.interrupted:
        return f"interrupted after {result.scanned:,}{of_all}; so far, {summary}"
    if result.total and result.scanned < result.total:
        return f"{summary} (out{of_all})"
    return summary


def describe_values(entry: BadSample, most: int = 4) -> str:
    shown = list(islice(entry.values.items(), most))
    parts = [f"{show(value, entry.facts.dtype)} ({count:,}x)" for value, count in shown]
    rest = entry.facts.count - sum(count for _, count in shown)
    return ", ".join(parts) + (f" and {rest:,} more" if rest else "")


def first_position(entry: BadSample) -> str:
    return show_element("", entry.facts.positions[0]) or "[]"


def worst_first(result: Summary) -> list[BadSample]:
    return sorted(result.bad, key=lambda entry: (-entry.facts.count, entry.picture is None))


def never_occurring(result: Summary, most: int) -> str:
    gaps = result.gaps
    parts = [f"{gap[0]}..{gap[-1]}" if gap[1:] else str(gap[0]) for gap in gaps[:most]]
    listed = ", ".join(parts) + (", ..." if gaps[most:] else "")
    return f"classes that never occur ({sum(map(len, gaps)):,}): {listed}" if gaps else ""


def bars(result: Summary, most: int) -> list[Bar]:
    """In order of value. When there are too many: the commonest, with up to half for bad ones."""
    if result.bad and any(finding.cause == "mixed" for finding in result.findings):
        return []  # a sum over ids that mean different things
    counts, settings = result.histogram, result.settings
    by_count = sorted(counts, key=lambda value: -counts[value])
    bad = list(islice(filter(settings.rejects, by_count), most // 2))
    kept = set(islice(dict.fromkeys((*bad, *by_count)), most))
    total = sum(counts.values()) + result.unlisted
    return [
        Bar(
            show(value) if isinstance(value, int) else f"{value:.8g}",
            count,
            count / total,
            count / counts[by_count[0]],
            "bad" if settings.rejects(value) else "ignored" * (value in settings.ignore_index),
        )
        for value, count in counts.items()
        if value in kept
    ]


def some_names(sources: Sequence[Source], count: int | None = None) -> str:
    rest = (count or len(sources)) - len(sources[:_NAMED])
    return ", ".join(map(name_of, sources[:_NAMED])) + (f" and {rest:,} more" if rest else "")


def skipped_lines(skipped: SkippedFiles) -> list[str]:
    lines = [
        f"skipped {count:,} ({reason}): {some_names(sorted(skipped.names[reason]), count)}"
        for reason, count in sorted(skipped.counts.items())
    ]
    names = (name for reason in (NOT_A_MASK, NO_READER) for name in skipped.names.get(reason, ()))
    if skipped.counts[NO_READER] or any(name.lower().endswith(_ANNOTATIONS) for name in names):
        lines.append("labels in other formats, such as YOLO's or COCO's, need pg.scan(dataset)")
    return lines


def detail_lines(finding: Finding) -> list[str]:
    shown = list(zip(finding.sources, finding.details, strict=False))[:_LISTED]
    rest = [f"and {len(finding.details) - _LISTED:,} more"] if finding.details[_LISTED:] else []
    return [f"{name_of(source)}: {brief(detail)}" for source, detail in shown] + rest


def group_name(group: Group, groups: Sequence[Group]) -> str:
    """Its glob, and its folder too where the folders differ in what they hold."""
    has_sides = group.folder and any(other.side != group.side for other in groups)
    return printable(
        f"{os.path.basename(group.folder or '')}/" * bool(has_sides) + glob_of([group])
    )


def render(result: Summary, spell: Spelling = as_keywords) -> str:
    settings = result.settings.as_keywords()
    sections = [
        [f"scan: {headline(result)}", *([f"  settings: {spell(settings)}"] if settings else [])],
        _group_lines(result),
        _listing("bad labels, worst first", [*map(_bad_line, worst_first(result))]),
        _listing(
            "could not be read",
            [f"{name_of(source)}: {brief(cause)}" for source, cause in result.unreadable],
        ),
        _histogram_lines(result),
        skipped_lines(result.skipped),
        # Last, where a terminal leaves them in view.
        [line for finding in result.findings for line in _finding_lines(finding, spell)],
    ]
    return "\n\n".join("\n".join(section) for section in sections if section)


def brief(cause: str) -> str:
    """One line. A DataLoader worker's error carries its whole traceback, with the cause last."""
    lines = cause.strip().split("\n")
    return printable(lines[-1] if "Traceback" in cause else lines[0])


def _counted(count: int, unit: str) -> str:
    return f"{count:,} {unit}{'s' * (count != 1)}"


def _listing(title: str, lines: Sequence[str]) -> list[str]:
    rest = [f"and {len(lines) - _LISTED:,} more"] if lines[_LISTED:] else []
    return [f"{title}:", *(f"  {line}" for line in (*lines[:_LISTED], *rest))] if lines else []


def _bad_line(entry: BadSample) -> str:
    return f"{entry.name}: {describe_values(entry)}, first at {first_position(entry)}"


def _group_lines(result: Summary) -> list[str]:
    if len(result.groups) < 2:
        return []
    globs = [group_name(group, result.groups) for group in result.groups]
    lines = [
        f"{glob:<{max(map(len, globs))}}  {group.mode:<9} {_counted(group.count, 'file'):>13}  "
        + group.verdict
        for glob, group in zip(globs, result.groups, strict=True)
    ]
    return _listing("kinds of file", lines)


def _histogram_lines(result: Summary) -> list[str]:
    shown = bars(result, _BARS)
    if not shown:
        return []
    known = f"{'over ' * bool(result.unlisted)}{len(result.histogram):,}"
    part = f", {len(shown)} of {known}" * (len(shown) < len(result.histogram))
    lines = [f"values{part}:"]
    value_width = max(len(bar.value) for bar in shown)
    count_width = max(len(f"{bar.count:,}") for bar in shown)
    for bar in shown:
        lines.append(
            f"  {bar.value:>{value_width}}  {bar.count:>{count_width},}  {percent(bar.share):>7}  "
            f"{'#' * round(30 * bar.length):<30}  {bar.status}".rstrip()
        )
    lines += wrap(never_occurring(result, 30), 2)
    return lines


def _finding_lines(finding: Finding, spell: Spelling) -> Iterator[str]:
    about = f"{finding.glob}: " if finding.glob else ""
    yield from wrap(printable(f"{finding.severity}: {about}{finding.text}"), 0)
    if finding.details:
        yield from (f"      {line}" for line in detail_lines(finding))
    elif finding.sources:
        yield f"      in: {some_names(finding.sources)}"
    for colour, count in islice(finding.colours.items(), _BARS):
        yield f"      {colour!s:<16} {count:>14,}"
    if len(finding.colours) > _BARS:
        yield f"      and {len(finding.colours) - _BARS} more"
    if finding.settings:
        yield f"      try: {spell(finding.settings)}"
