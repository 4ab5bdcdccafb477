"""Finds the files under some paths that a reader can take, and says why it passes others over."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from pyguard_kernels.scanning import readers
from pyguard_kernels.scanning.sources import Unreadable

NOT_A_MASK = "not a mask format"
NO_READER = "may hold labels, but there is no reader for it"

_MOST_NAMES = 1000
# Documents, and what tools leave beside the data. Any other binary file could be a mask.
_NEVER_MASKS = (
    *(".json", ".jsonl", ".xml", ".yaml", ".yml", ".md", ".html", ".py", ".ipynb", ".log", ".ini"),
    *(".pdf", ".doc", ".docx", ".xls", ".xlsx", ".pyc", ".cache", "thumbs.db", ".ovr", ".aux"),
)
_HEADER_OF = {
    **dict.fromkeys((".raw", ".zraw", ".raw.gz", ".raw.bz2"), (".mhd", ".nhdr")),
    **dict.fromkeys((".img", ".mat"), (".hdr",)),
}
_ROW_OF_NUMBERS = re.compile(rb'[ \t"]*(?:-?[\d.]+(?:[eE][-+]?\d+)?[ \t,;"]+){4}-?[\d.]')


@dataclass
class SkippedFiles:
    """By reason: how many files were passed over, and the names of the first thousand."""

    counts: Counter[str] = field(default_factory=Counter)
    names: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def add(self, path: str, reason: str) -> None:
        self.counts[reason] += 1
        if self.counts[reason] <= _MOST_NAMES:
            self.names[reason].append(path)


class Walk:
    def __init__(
        self,
        paths: Sequence[str],
        glob: str | None = None,
        is_image: Callable[[str], bool] = lambda path: False,
    ) -> None:
        self.roots, self._glob, self._is_image = _outermost(paths), glob, is_image

    def files(self, skipped: SkippedFiles | None = None) -> Iterator[str | Unreadable]:
        for root in self.roots:
            below = (
                _files_in(root, skipped or SkippedFiles(), ()) if os.path.isdir(root) else [root]
            )
            for found in below:
                if isinstance(found, Unreadable) or not (reason := self._reason_to_skip(found)):
                    yield found
                elif skipped is not None:
                    skipped.add(found, _without_reader(found) if reason == NO_READER else reason)

    def folders_below_root(self, path: str) -> tuple[str, ...]:
        for root in self.roots:
            if path.startswith(prefix := os.path.join(root, "")):
                return tuple(path[len(prefix) :].split(os.sep)[:-1])
        return ()

    def _reason_to_skip(self, path: str) -> str | None:
        if _is_junk(os.path.basename(path)):
            return "hidden"
        if self._glob is not None and not _matches(path, self._glob):
            return "not matched by the glob"
        if self._is_image(path):
            return "among the images"
        if not os.path.isfile(path) and os.path.exists(path):  # a broken link is an error instead
            return "not a regular file"
        return None if readers.suffix_of(path) else NO_READER


def _without_reader(path: str) -> str:
    name = path.lower()
    for suffix, headers in _HEADER_OF.items():
        beside = (path[: -len(suffix)] + each for h in headers for each in (h, h.upper()))
        if name.endswith(suffix) and any(map(os.path.exists, beside)):
            return "read through its header"
    if name.endswith(_NEVER_MASKS):
        return NOT_A_MASK
    try:
        with open(path, "rb") as file:
            start = file.read(1024)
    except OSError:
        return NO_READER
    if start.startswith((b"\xff\xfe", b"\xfe\xff")):  # UTF-16
        start = start.replace(b"\0", b"")
    is_table = any(map(_ROW_OF_NUMBERS.match, start.lstrip(b"\xef\xbb\xbf\xff\xfe").splitlines()))
    return NO_READER if b"\0" in start or is_table else NOT_A_MASK


def _files_in(
    folder: str, skipped: SkippedFiles, above: tuple[str, ...]
) -> Iterator[str | Unreadable]:
    real = os.path.realpath(folder)
    if real in above:
        skipped.add(folder, "a link back to a folder above it")
        return
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if not _is_junk(entry.name) and os.path.isdir(entry):
                    yield from _files_in(entry.path, skipped, (*above, real))
                else:
                    yield entry.path
    except OSError as error:
        yield Unreadable.because_of(folder, error)


def _outermost(paths: Sequence[str]) -> list[str]:
    """`paths` without those that another one covers, so that no file counts twice."""
    for path in paths:
        if not os.path.lexists(path):
            raise FileNotFoundError(f"scan: there is no file or folder {path!r}")
    real = {Path(path).resolve(): path for path in paths}
    return [path for place, path in real.items() if real.keys().isdisjoint(place.parents)]


def _is_junk(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _matches(path: str, glob: str) -> bool:
    """Against the name, or the end of the path if `glob` names folders. Case does not count."""
    pattern = glob.lower().removeprefix("./")
    if "/" not in pattern:
        return fnmatchcase(os.path.basename(path).lower(), pattern)
    return fnmatchcase("/" + path.lower(), "*/" + pattern.lstrip("/").replace("**/", "*"))
