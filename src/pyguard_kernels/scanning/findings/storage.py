"""How the files are stored, and which of them are labels at all."""

import glob as globbing
import os
from collections.abc import Iterator, Sequence

from pyguard_kernels.diagnosis.hints.ids import VOID
from pyguard_kernels.scanning.findings.finding import Finding
from pyguard_kernels.scanning.inspection import MOST_COLOURS
from pyguard_kernels.scanning.kinds import Kind, glob_of
from pyguard_kernels.scanning.names import is_label_name
from pyguard_kernels.scanning.readers.images import GREY_GIF
from pyguard_kernels.scanning.settings import Settings
from pyguard_kernels.scanning.sources import source_order
from pyguard_kernels.scanning.tally import Group
from pyguard_kernels.scanning.walk import NO_READER, SkippedFiles


def formats(kind: Kind) -> Iterator[Finding]:
    if kind.is_lossy:
        text = (
            f"{kind.count:,} of the files are JPEG, which is lossy: it invents values along every "
            "border. Export masks as PNG from their source."
        )
        yield Finding("warning", "lossy", text)
    if gifs := sum(group.count for group in kind.groups if group.mode == GREY_GIF):
        text = (
            f"{gifs:,} of the files are GIFs with a grey palette, and were read as grey levels, as "
            'convert("L") gives them. Without it Pillow gives places in the palette, which can '
            "differ from file to file."
        )
        yield Finding("warning", "grey_gif", text)
    if left_out := sorted({name for group in kind.groups for name in group.left_out}):
        text = f"these arrays were not taken for labels: {', '.join(left_out[:8])}"
        yield Finding("help", "arrays_left_out", text + (", ..." if left_out[8:] else "."))


def files_not_read(skipped: SkippedFiles) -> Iterator[Finding]:
    if count := skipped.counts[NO_READER]:
        text = (
            f"{count:,} of the files may hold labels, in a format that the scan cannot read. Scan "
            "the data set that loads them, with pg.scan(dataset), or leave them out with a glob."
        )
        yield Finding("error", "not_read", text, sources=sorted(skipped.names[NO_READER]))


def grey_images(group: Group) -> Finding:
    text = f"the {group.count:,} files in {group.folder} are images. They hold no class ids."
    return Finding("error", "photographs", text, sources=sorted(group.examples, key=source_order))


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
        is_elsewhere = all(group.side != "labels" for group in kind.groups)
        return kind.is_lossy, is_elsewhere, kind.bad_count / max(kind.count, 1), top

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
        if is_label_name(name := os.path.basename(best.folder)):
            trial = {"glob": f"{globbing.escape(name)}/*", **settings.as_keywords()}
            return Finding("warning", "mixed", text, trial)
    elif all(group.side == "labels" for group in best.groups):
        example = os.path.dirname(str(best.groups[0].examples[0]))
        text += f"The labels are in folders such as {example}: scan those."
    else:
        text += "Neither name nor folder sets the labels apart from the rest."
    return Finding("warning", "mixed", text)
