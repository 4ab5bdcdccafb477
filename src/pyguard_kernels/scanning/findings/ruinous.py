"""Labels that are in range, so that torch trains on them without a word, and learns nothing."""

from collections.abc import Iterator

from pyguard_kernels.diagnosis.evidence import Number
from pyguard_kernels.diagnosis.hints.ids import VOID
from pyguard_kernels.diagnosis.numbers import show_some
from pyguard_kernels.scanning.findings.causes import with_foreground
from pyguard_kernels.scanning.findings.finding import Finding, Severity, percent
from pyguard_kernels.scanning.kinds import Kind
from pyguard_kernels.scanning.settings import Settings
from pyguard_kernels.scanning.sources import source_order


def ruinous_labels(kind: Kind, settings: Settings, is_complete: bool) -> Iterator[Finding]:
    counts = kind.histogram.counts
    ignored = [value for value in settings.ignore_index if value in counts]
    counted = [value for value in counts if value not in ignored]
    # The first few samples of a sparse set may well hold no foreground.
    severity: Severity = "error" if is_complete else "warning"
    if ignored and not counted:
        yield Finding(severity, "everything_ignored", "every label is ignored: check the settings.")
        return
    if counted == [0] and not ignored and settings.num_classes != 1:
        text = (
            "every mask is all zero. Masks that were divided by 255 (as ToTensor does) and then "
            "cast look like this, as do masks that were exported empty."
        )
        yield Finding(severity, "all_zero", text)
    elif ignored and len(counted) == 1 and not kind.culprits and settings.num_classes != 1:
        yield _foreground_ignored(severity, counted[0], ignored, settings)
    if blank := [source for group in kind.groups for source in group.all_ignored]:
        text = (
            f"every label is ignored in {len(blank):,} of {kind.count:,}. A batch of only these "
            "has a mean loss of NaN."
        )
        yield Finding("warning", "all_ignored", text, sources=sorted(blank, key=source_order))


def _foreground_ignored(
    severity: Severity, only: Number, ignored: list[Number], settings: Settings
) -> Finding:
    text = (
        f"only class {only} and the ignored {show_some(ignored)} occur, so the model has nothing "
        "to tell apart. "
    )
    if settings.reduce_zero_label:
        text += "Reducing the zero label of a binary set ignores its background: do not reduce it."
        trial = Settings(max(settings.num_classes or 2, 2)).as_keywords()
    elif ignored == [VOID]:
        text += (
            "The foreground probably equals ignore_index: map 255 to 1. A binary set whose zero "
            "label was reduced looks the same."
        )
        trial = with_foreground(settings).as_keywords()
    else:
        text += "The foreground or the background equals ignore_index: do not ignore it."
        trial = {}
    return Finding(severity, "foreground_ignored", text, trial)


def price_of_reducing(kind: Kind, settings: Settings) -> Iterator[Finding]:
    """Any set of 0..N passes as N classes once it is reduced, whatever 0 means in it."""
    if settings.reduce_zero_label and (zeros := kind.histogram.stored_zeros):
        text = (
            f"reducing the zero label discards the {zeros:,} labels that are stored as 0 "
            f"({percent(zeros / kind.histogram.total)}). That is right only if 0 means "
            '"unlabelled": the counts cannot show it.'
        )
        yield Finding("warning", "zero_discarded", text)
