"""Settings that fit the labels, for a scan that was not told the number of classes."""

from dataclasses import replace

from pyguard_kernels.diagnosis.hints import causes_of
from pyguard_kernels.diagnosis.hints.ids import VOID, is_marker
from pyguard_kernels.diagnosis.numbers import show_some
from pyguard_kernels.scanning.findings.finding import Finding, discarding
from pyguard_kernels.scanning.findings.readings import are_few
from pyguard_kernels.scanning.findings.whites import suspects_in
from pyguard_kernels.scanning.kinds import Kind
from pyguard_kernels.scanning.settings import Settings

_GREY_LEVELS = ("palette_read_as_grey", "spread_grey_levels")


def suggest_settings(kind: Kind, settings: Settings) -> list[Finding]:
    counts = kind.histogram.counts
    values = sorted(
        int(v) for v in counts if not settings.rejects(v) and v not in settings.ignore_index
    )
    if values == [0, VOID]:
        trial = replace(settings, num_classes=2, mapping={**settings.mapping, VOID: 1})
        text = "only 0 and 255 occur: a binary mask, whose foreground 255 must become 1."
        return [Finding("help", "settings", text, trial.as_keywords())]
    markers = [value for value in values if is_marker(value, values)]
    ids = [value for value in values if value not in markers]
    if not ids or ids == [0] or kind.culprits:
        return []
    if disguised := _in_disguise(kind, settings, values):
        return disguised
    if suspects := suspects_in(kind, settings):  # which have a warning of their own
        markers = [value for value in markers if value != suspects.white]
    top, ignored = ids[-1], (*settings.ignore_index, *markers)
    trial = replace(settings, num_classes=top + 1, ignore_index=ignored)
    text = f"{'over ' * bool(kind.histogram.unlisted)}{len(ids):,} values occur in {ids[0]}..{top}"
    text += f", apart from {suspects.white}" if suspects else ""
    text += f', and {show_some(markers)}, which usually means "ignore".' if markers else "."
    marked, total = sum(counts[marker] for marker in markers), kind.histogram.total
    text += f" {discarding(marked, total)}" * bool(marked)
    findings = [Finding("help", "settings", text, trial.as_keywords(), discards=marked)]
    if are_few(counts[top], [counts[value] for value in ids[:-1]]):
        text = f"only {counts[top]:,} labels are {top}. To find them, leave it out of the classes."
        trial = replace(trial, num_classes=ids[-2] + 1)
        return [*findings, Finding("help", "settings_without_last", text, trial.as_keywords())]
    is_mask = any(group.is_spatial for group in kind.groups)
    if (ids[0] == 1 or (is_mask and top > 1)) and not settings.remaps:
        ignored = tuple(dict.fromkeys((*ignored, VOID)))
        trial = replace(settings, num_classes=top, ignore_index=ignored, reduce_zero_label=True)
        text = 'if 0 means "unlabelled", or the classes count from 1, there is one class fewer.'
        if top < VOID and 0 not in settings.ignore_index:
            lost = marked + counts[0]
            text += f" {discarding(lost, total)}"
            findings.append(
                Finding("help", "settings_without_zero", text, trial.as_keywords(), discards=lost)
            )
    return findings


def _in_disguise(kind: Kind, settings: Settings, values: list[int]) -> list[Finding]:
    """Grey levels that stand for a few classes, where the highest value would suggest hundreds."""
    if len(values) > 8 or values[-1] < 4 * len(values):
        return []
    assumed = replace(settings, num_classes=len(values))
    facts = kind.facts(assumed)
    count = sum(kind.histogram.counts[value] for value in values if assumed.rejects(value))
    causes = causes_of(assumed.rule, replace(facts, count=count)) if facts else {}
    mapping = {value: place for place, value in enumerate(values) if value != place}
    trial = {} if settings.remaps else replace(assumed, mapping=mapping).as_keywords()
    return [Finding("help", name, causes[name], trial) for name in _GREY_LEVELS if name in causes]
