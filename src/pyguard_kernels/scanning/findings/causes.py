"""Why labels are bad, by the rules that explain a single tensor, and the settings that mend it."""

import math
from dataclasses import replace

from pyguard_kernels.diagnosis.evidence import Number
from pyguard_kernels.diagnosis.hints import causes_of
from pyguard_kernels.diagnosis.hints.ids import TORCH_IGNORE, VOID
from pyguard_kernels.diagnosis.numbers import show
from pyguard_kernels.scanning.findings import readings, whites
from pyguard_kernels.scanning.findings.finding import Finding, discarding
from pyguard_kernels.scanning.kinds import Kind
from pyguard_kernels.scanning.settings import Settings

# These know a batch, and guess at how the set is numbered. The readings know the set.
_ABOUT_THE_NUMBERING = {
    "counts_from_one",
    "one_value_too_many",
    "head_too_small",
    "more_classes_than_outputs",
}
_ABOUT_A_MODEL = {"nan_from_upstream", "infinity"}
_MARKERS = {"minus_one": -1, "torch_ignore_value": TORCH_IGNORE}


def likely_causes(kind: Kind, settings: Settings) -> list[Finding]:
    no_data = _declared_no_data(kind, settings)
    findings = [_no_data(value, kind, settings) for value in no_data]
    settings = settings.ignoring(*filter(settings.rejects, no_data))
    if not kind.culprits or not (facts := kind.facts(settings)):
        return findings
    causes = causes_of(settings.rule, facts)
    if "binary_0_255" not in causes and "perhaps_binary_0_255" in causes and kind.count > 1:
        causes = dict(reversed(causes.items()))  # many masks, and never a class but 0
    causes = {cause: text for cause, text in causes.items() if cause not in _ABOUT_A_MODEL}
    if facts.nan and not no_data:
        findings.append(_nan(kind, settings))
    markers = {cause: value for cause in causes if (value := _marker_of(cause, kind, settings))}
    is_open = all(cause in _ABOUT_THE_NUMBERING or cause in markers for cause in causes)
    own = readings.of(kind, settings, tuple(markers.values()))
    # A handful of one value is no evidence of another data set's ids.
    is_open |= (
        "cityscapes_label_ids" in causes
        and len(set(facts.distinct).difference(markers.values())) == 1
        and [finding.cause for finding in own] == [readings.FEW]
    )
    if is_open and own:
        findings += own
        causes = {cause: causes[cause] for cause in markers}
    suspects = whites.suspects_in(kind, settings)
    if suspects and suspects.white == markers.get("void_label"):
        findings = whites.readings(suspects, kind, settings) + findings
        del causes["void_label"]
    return findings + [_mended(cause, text, kind, settings) for cause, text in causes.items()]


def with_foreground(settings: Settings) -> Settings:
    return Settings(max(settings.num_classes or 2, 2), mapping={VOID: 1})


def _marker_of(cause: str, kind: Kind, settings: Settings) -> Number | None:
    if cause == "void_label":
        return max(filter(settings.rejects, kind.histogram.counts))
    return _MARKERS.get(cause)


def _mended(cause: str, text: str, kind: Kind, settings: Settings) -> Finding:
    if (marker := _marker_of(cause, kind, settings)) and settings.role == "class":
        return _ignoring(marker, Finding("help", cause, text), kind, settings)
    if cause.endswith("binary_0_255") and not settings.remaps:
        return Finding("help", cause, text, with_foreground(settings).as_keywords())
    if settings.role == "class" and 4 * kind.bad_count <= kind.count:
        text += (
            f" The bad labels are in only {kind.bad_count:,} of {kind.count:,}: look at the others "
            "before you change them all."
        )
    return Finding("help", cause, text)


def _ignoring(value: Number, finding: Finding, kind: Kind, settings: Settings) -> Finding:
    count = kind.histogram.counts[value]
    return replace(
        finding,
        text=f"{finding.text} {discarding(count, kind.histogram.total)}",
        settings=settings.ignoring(value).as_keywords(),
        discards=count,
    )


def _declared_no_data(kind: Kind, settings: Settings) -> list[Number]:
    if settings.remaps:
        return []  # the tag speaks of stored values
    declared = {value for group in kind.groups for value in group.no_data}
    in_use = declared.intersection(kind.histogram.counts).difference(settings.ignore_index)
    return sorted(in_use, key=show)


def _no_data(value: Number, kind: Kind, settings: Settings) -> Finding:
    text = f'the GDAL_NODATA tag declares {show(value)} to mean "no data"'
    if settings.rejects(value):
        text += ": have the loader write the loss's ignore_index there."
        return _ignoring(value, Finding("help", "declared_no_data", text), kind, settings)
    text += ", and it counts as a class here. If the tag is right, ignore it."
    return _ignoring(value, Finding("warning", "declared_no_data", text), kind, settings)


def _nan(kind: Kind, settings: Settings) -> Finding:
    text = (
        'a cast turns NaN into an arbitrary integer. If it marks "no data", have the loader write '
        "the loss's ignore_index there."
    )
    # The id is that of the hint which this one stands in for.
    return _ignoring(math.nan, Finding("help", "nan_from_upstream", text), kind, settings)
