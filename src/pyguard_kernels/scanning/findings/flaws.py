"""What is wrong with pairs and samples besides their labels."""

from collections.abc import Iterator, Mapping, Sequence

from pyguard_kernels.scanning.findings.finding import Finding, Severity
from pyguard_kernels.scanning.sources import Flaw, source_order

_WORDS: dict[str, tuple[Severity, str]] = {
    "mask_without_image": ("error", "masks that have no image: {}."),
    "image_without_mask": ("error", "images that have no mask: {}."),
    "unreadable_image": ("error", "images whose size could not be read: {}."),
    "different_sizes": (
        "error",
        "pairs whose image and mask differ in size: {}. Crops of them do not show the same place.",
    ),
    "scaled_masks": (
        "warning",
        "every mask is smaller than its image by a whole factor. That is right only for a model "
        "whose output is as small.",
    ),
    "nonfinite_inputs": ("error", "samples whose inputs hold NaN or Inf: {}."),
    "random_samples": (
        "error",
        "a sample gives other labels each time it is loaded, as with a random crop. The scan saw "
        "one draw of each, and not the labels that this draw left out. Scan the files, or the data "
        "set without its random transforms. For a spot check, pass limit=.",
    ),
}


def of(flaws: Mapping[str, Sequence[Flaw]], scanned: int) -> Iterator[Finding]:
    by_cause = {cause: list(flaws.get(cause, ())) for cause in _WORDS}
    if len(by_cause["scaled_masks"]) < scanned or scanned == 1:  # then it is no design
        by_cause["different_sizes"] += by_cause.pop("scaled_masks")
    for cause, found in by_cause.items():
        if found:
            severity, text = _WORDS[cause]
            found.sort(key=lambda flaw: source_order(flaw.source))
            yield Finding(
                severity,
                cause,
                text.format(f"{len(found):,}"),
                sources=[flaw.source for flaw in found],
                details=[flaw.detail for flaw in found if flaw.detail],
            )
