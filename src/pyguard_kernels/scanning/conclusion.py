"""Draws the findings from a tally."""

from dataclasses import replace

from pyguard_kernels.scanning.findings import flaws, ruinous, storage, whites
from pyguard_kernels.scanning.findings.causes import likely_causes
from pyguard_kernels.scanning.findings.finding import Finding
from pyguard_kernels.scanning.findings.suggestions import suggest_settings
from pyguard_kernels.scanning.histogram import total_of
from pyguard_kernels.scanning.kinds import glob_of, kinds_of, set_images_apart
from pyguard_kernels.scanning.result import ScanResult
from pyguard_kernels.scanning.sources import source_order
from pyguard_kernels.scanning.summary import BadSample
from pyguard_kernels.scanning.tally import Tally
from pyguard_kernels.scanning.walk import SkippedFiles


def conclude(
    tally: Tally,
    unit: str,
    total: int | None,
    skipped: SkippedFiles,
    limit: int | None,
    interrupted: bool,
) -> ScanResult:
    settings, rule = tally.settings, tally.settings.rule
    groups = [tally.groups[key] for key in sorted(tally.groups)]
    set_images_apart(groups)
    kinds = kinds_of(groups)
    has_others = any(group.is_colour_coded or group.holds_images for group in groups)
    is_mixed = bool(kinds) and len(kinds) + has_others > 1
    is_complete = not interrupted and (tally.count != limit or tally.count == total)
    findings = [storage.mixed_folder(kinds, groups, settings)] if is_mixed else []
    bad = []
    for kind in kinds:
        causes = likely_causes(kind, settings)
        hints = [cause.text for cause in causes]
        bad += [
            BadSample(c.source, c.values, c.facts, c.picture, rule, hints, c.part)
            for c in kind.culprits
        ]
        own = [
            *ruinous.ruinous_labels(kind, settings, is_complete),
            *ruinous.price_of_reducing(kind, settings),
            *whites.warnings(kind, settings),
            *storage.formats(kind),
            *causes,
        ]
        if settings.num_classes is None:
            own += suggest_settings(kind, settings)
        glob = glob_of(kind.groups)
        if len(kinds) == 1:  # only a folder may set it apart from the images
            glob = findings[0].settings.get("glob", glob) if is_mixed else ""
        findings += [_about(finding, glob) for finding in own] if is_mixed else own
    for group in groups:
        if group.colour_count:
            finding = storage.colour_images(group)
            findings.append(_about(finding, glob_of([group])) if is_mixed else finding)
        if group.holds_images:
            findings.append(storage.grey_images(group))
    findings += [*flaws.of(tally.flaws, tally.count), *storage.files_not_read(skipped)]
    histogram = total_of(kind.histogram for kind in kinds)
    return ScanResult(
        settings,
        unit,
        tally.count,
        total,
        interrupted,
        sorted(bad, key=lambda entry: source_order(entry.source)),
        sorted(tally.unreadable, key=lambda entry: source_order(entry.source)),
        skipped,
        findings,
        histogram.in_order(),
        histogram.unlisted,
        groups,
    )


def _about(finding: Finding, glob: str) -> Finding:
    return replace(
        finding, glob=glob, settings=finding.settings and {"glob": glob, **finding.settings}
    )
