"""What the whole set shows. Causes come from the rules that explain a single tensor."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from pyguard_kernels.diagnosis.hints import causes_of
from pyguard_kernels.diagnosis.hints.ids import TORCH_IGNORE, VOID
from pyguard_kernels.diagnosis.numbers import show_some
from pyguard_kernels.scanning.inspection import MOST_COLOURS, Colour, Source
from pyguard_kernels.scanning.kinds import Kind, glob_of
from pyguard_kernels.scanning.settings import Settings
from pyguard_kernels.scanning.tally import Group


@dataclass(frozen=True)
class Finding:
    severity: Literal["error", "warning", "help"]  # an error makes the scan fail
    cause: str  # a stable name, for scripts
    text: str
    settings: dict[str, Any] = field(default_factory=dict)  # arguments of `scan` to try next
    sources: Sequence[Source] = ()
    colours: dict[Colour, int] = field(default_factory=dict)  # pixels of each, commonest first
    glob: str = ""  # which files it is about, in a mixed folder


def likely_causes(kind: Kind, settings: Settings) -> list[Finding]:
    if not kind.culprits:
        return []
    facts = kind.facts(settings)
    causes = causes_of(settings.rule, facts)
    if "binary_0_255" not in causes and "perhaps_binary_0_255" in causes and kind.count > 1:
        causes = dict(reversed(causes.items()))  # many masks, and never a class but 0
    return [
        Finding("help", cause, text, _trial_of(cause, kind, settings))
        for cause, text in causes.items()
    ]


def _trial_of(cause: str, kind: Kind, settings: Settings) -> dict[str, Any]:
    """The settings under which the scan would show the set with that cause mended."""
    markers = {"minus_one": -1, "torch_ignore_value": TORCH_IGNORE}
    if cause == "void_label":
        markers[cause] = int(max(kind.histogram.counts))
    if cause in markers and settings.role == "class":
        trial = replace(settings, ignore_index=(*settings.ignore_index, markers[cause]))
    elif cause.endswith("binary_0_255"):
        trial = _with_foreground(settings)
    elif cause in ("counts_from_one", "one_value_too_many"):
        if settings.reduce_zero_label or settings.mapping or 0 in settings.ignore_index:
            return {}
        ignored = tuple(dict.fromkeys((*settings.ignore_index, VOID)))
        trial = replace(settings, reduce_zero_label=True, ignore_index=ignored)
    else:
        return {}
    return trial.as_keywords()


def _with_foreground(settings: Settings) -> Settings:
    return Settings(max(settings.num_classes or 2, 2), mapping={VOID: 1})


def ruinous_labels(kind: Kind, settings: Settings, is_complete: bool) -> Iterator[Finding]:
    """In range, so that torch trains on them without a word, and learns nothing."""
    counts = kind.histogram.counts
    ignored = [value for value in settings.ignore_index if value in counts]
    counted = [value for value in counts if value not in ignored]
    # The first few samples of a sparse set may well hold no foreground.
    severity: Literal["error", "warning"] = "error" if is_complete else "warning"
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
        yield _foreground_ignored(severity, int(counted[0]), ignored, settings)
    if blank := [source for group in kind.groups for source in group.all_ignored]:
        text = (
            f"every label is ignored in {len(blank):,} of {kind.count:,}. A batch of only these "
            "has a mean loss of NaN."
        )
        yield Finding("warning", "all_ignored", text, sources=sorted(blank, key=source_order))


def _foreground_ignored(
    severity: Literal["error", "warning"], only: int, ignored: list[int], settings: Settings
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
        trial = _with_foreground(settings).as_keywords()
    else:
        text += "The foreground or the background equals ignore_index: do not ignore it."
        trial = {}
    return Finding(severity, "foreground_ignored", text, trial)


def lossy_files(kind: Kind) -> Iterator[Finding]:
    if kind.is_lossy:
        text = (
            f"{kind.count:,} of the files are JPEG, which is lossy: it invents values along every "
            "border. Export masks as PNG from their source."
        )
        yield Finding("warning", "lossy", text)


def colour_images(group: Group) -> Finding:
    examples = sorted(group.colour_examples, key=source_order)
    share = f"{group.colour_count:,} of {group.count:,} images"
    if group.has_many_colours:
        text = (
            f"{share} are in full colour, with over {MOST_COLOURS} colours: photographs, or "
            "colour-coded masks that were smoothed. They hold no class ids."
        )
        return Finding("error", "photographs", text, sources=examples)
    text = (
        f"{share} are colour-coded, with {len(group.colours)} colours. A loss needs class ids: map "
        "each colour to one. Taking one channel, or converting to grey, is no fix."
    )
    colours = dict(group.colours.most_common())
    return Finding("error", "colour_coded", text, sources=examples, colours=colours)


def mixed_folder(kinds: Sequence[Kind], groups: Sequence[Group], settings: Settings) -> Finding:
    """Names the kind that looks most like the labels, and the way to scan it alone."""

    def unlikeliness(kind: Kind) -> tuple[float, ...]:
        top = max((value for value in kind.histogram.counts if value != VOID), default=0)
        return kind.is_lossy, len(kind.culprits) / kind.count, top

    best = min(kinds, key=unlikeliness)
    glob = glob_of(best.groups)
    rivals = [
        group
        for group in groups
        if not any(group is own for own in best.groups)
        and (group.ending + group.suffix).endswith(glob[1:].removesuffix(".*"))
    ]
    text = "these files are of several kinds. "
    if not rivals:
        trial = {"glob": glob, **settings.as_keywords()}
        return Finding("warning", "mixed", f"{text}{glob} looks most like the labels.", trial)
    if all(not f"{group.folder}/".startswith(f"{best.folder}/") for group in rivals):
        text += f"Those in {best.folder} look most like the labels: scan that folder."
    else:
        text += "Neither name nor folder sets the labels apart from the rest."
    return Finding("warning", "mixed", text)


def source_order(source: Source) -> tuple[Any, ...]:
    parts = source if isinstance(source, tuple) else (source,)
    return tuple((0, part) if isinstance(part, int) else (1, str(part)) for part in parts)
