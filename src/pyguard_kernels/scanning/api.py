"""`pg.scan`, and the loop that it shares with the command."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import closing, contextmanager
from typing import Any

from pyguard_kernels.scanning.conclusion import conclude
from pyguard_kernels.scanning.drawing import sample_count, splits_of
from pyguard_kernels.scanning.files import MaskFiles
from pyguard_kernels.scanning.inspection import Outcome
from pyguard_kernels.scanning.readers import MAX_PIXELS
from pyguard_kernels.scanning.result import ScanResult
from pyguard_kernels.scanning.samples import Samples
from pyguard_kernels.scanning.settings import Settings, positive, validated
from pyguard_kernels.scanning.tally import Tally
from pyguard_kernels.scanning.targets import Target
from pyguard_kernels.scanning.views.text import skipped_lines
from pyguard_kernels.scanning.walk import SkippedFiles


def scan(
    source: Any,
    num_classes: int | None = None,
    *,
    ignore_index: float | Iterable[float] | None = None,
    reduce_zero_label: bool = False,
    mapping: Mapping[int, int] | None = None,
    target: Target = None,
    limit: int | None = None,
    glob: str | None = None,
    images: Any = None,
    workers: int | None = None,
    max_pixels: int = MAX_PIXELS,
) -> ScanResult:
    """Reads every label of a data set before training, and says which samples are bad and why.

    It returns a `ScanResult`, which prints as a report and is true if nothing is wrong. The random
    state is restored afterwards. On Ctrl-C, what was found so far is printed.

    Args:
        source: A file or folder of masks, a list of them, a `Dataset`, a `DataLoader`, any iterable
            of samples, or a dict of splits.
        num_classes: Labels must be whole numbers below this. Without it, the result describes the
            labels and suggests settings.
        ignore_index: One or several values that the loss ignores.
        reduce_zero_label: If true, 0 is read as 255, 255 stays, and the rest go down by 1.
        mapping: Values to replace before they are checked, after that reduction.
        target: The key, index or function that picks the labels from a sample.
        limit: Stops after this many files or samples.
        glob: For paths, reads only the files whose names match this pattern.
        images: For paths, the folder or folders whose images the masks must match.
        workers: For paths, how many threads read files.
        max_pixels: For paths, a larger file is listed as unreadable and not decoded.

    >>> masks = torch.arange(3).repeat(10, 4, 2)
    >>> masks[7, 1, 2] = 255
    >>> dataset = torch.utils.data.TensorDataset(torch.zeros(10, 1, 4, 6), masks)
    >>> pg.scan(dataset, 3)
    scan: 1 of 10 samples has bad labels
    ...
      sample 7: 255 (1x), first at [1, 2]
    ...
    >>> pg.scan(dataset, 3, ignore_index=255).ok
    True
    """
    settings = validated(num_classes, ignore_index, reduce_zero_label, mapping, target)
    limit = None if limit is None else positive(limit, "limit")
    if paths := _as_paths(source):
        if target is not None:
            raise TypeError("scan: target picks from samples, and source is a path")
        if images is not None and not _as_paths(images):
            raise TypeError(f"scan: images must be a path or a list of paths, not {images!r}")
        result = scan_files(paths, settings, glob, _as_paths(images), workers, max_pixels, limit)
    elif images is not None:
        raise TypeError("scan: images is for paths; a sample's image is checked as it is")
    elif glob is not None or workers is not None:
        raise TypeError("scan: glob and workers are for paths; a DataLoader has its own workers")
    else:
        result = _scan_samples(source, settings, target, limit)
    if result.interrupted:
        print(result, file=sys.stderr)
        raise KeyboardInterrupt
    return result


def scan_files(
    paths: Sequence[str],
    settings: Settings,
    glob: str | None,
    images: Sequence[str],
    workers: int | None,
    max_pixels: int,
    limit: int | None = None,
) -> ScanResult:
    """Raises FileNotFoundError if there is no mask to scan."""
    if not isinstance(glob, str | None):
        raise TypeError(f"scan: glob must be a string, not {type(glob).__name__}")
    workers = None if workers is None else positive(workers, "workers")
    max_pixels = positive(max_pixels, "max_pixels")
    files = MaskFiles(paths, glob, images)
    if not files.count:
        places = ", ".join(map(repr, paths))
        lines = [f"scan: no masks found in {places}", *skipped_lines(files.skipped)]
        raise FileNotFoundError("\n".join(lines))
    tally = Tally(settings)
    for flaw in files.images.unpaired if files.images else ():
        tally.add_flaw(flaw)
    outcomes = files.inspect_all(tally, workers, max_pixels, limit)
    return _collect(outcomes, tally, files.count, limit, files)


def _scan_samples(source: Any, settings: Settings, target: Target, limit: int | None) -> ScanResult:
    is_data = isinstance(source, Iterable) or (
        isinstance(source, Sized) and hasattr(source, "__getitem__")
    )
    splits = splits_of(source)
    if not is_data or not splits or isinstance(source, bytes):
        raise TypeError(
            "scan: source must be a path, a Dataset with a length, a DataLoader or an iterable of "
            f"samples, not {type(source).__name__}"
        )
    if not (target is None or isinstance(target, (str, int)) or callable(target)):
        raise TypeError(f"scan: target must be a key, an index or a callable, not {target!r}")
    tally = Tally(settings)
    outcomes = Samples(target, tally).inspect_all(splits, limit)
    result = _collect(outcomes, tally, sample_count(splits), limit, None)
    if not result.scanned and not result.interrupted:
        raise ValueError("scan: source has no samples")
    return result


def _as_paths(source: Any) -> list[str]:
    entries = source if isinstance(source, (list, tuple)) else [source]
    if all(isinstance(entry, (str, os.PathLike)) for entry in entries):
        return [os.fsdecode(entry) for entry in entries]
    return []


def _collect(
    outcomes: Iterator[Outcome],
    tally: Tally,
    total: int | None,
    limit: int | None,
    files: MaskFiles | None,
) -> ScanResult:
    interrupted = False
    expected = min(filter(None, (total, limit)), default=None)
    try:
        with closing(outcomes), _progress_bar(expected) as advance:  # type: ignore[type-var]
            for outcome in outcomes:
                tally.add(outcome, files.naming_of(str(outcome[0].source)) if files else None)
                advance()
    except KeyboardInterrupt:
        interrupted = True
    unit, skipped = ("file", files.skipped) if files else ("sample", SkippedFiles())
    return conclude(tally, unit, total, skipped, limit, interrupted)


@contextmanager
def _progress_bar(total: int | None) -> Iterator[Callable[[], None]]:
    if not sys.stderr.isatty():
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task("scanning", total=total)
        yield lambda: bar.advance(task)
