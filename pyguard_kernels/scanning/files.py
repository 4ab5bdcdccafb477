"""Finds the masks under some paths and inspects them on threads, holding no list of them."""

import os
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import islice, permutations
from pathlib import Path

from pyguard_kernels.scanning import readers
from pyguard_kernels.scanning.inspection import Inspection, Unreadable, inspect
from pyguard_kernels.scanning.settings import Settings

_ENDING = re.compile(r"[_.-][^\W\d_][^\W_]*$")  # "_labelIds", but not "_0001"
_MOST_ENDINGS = 32
_MOST_NAMES = 1000
_MOST_WORKERS = 8  # by default: each holds a decoded mask


@dataclass
class Skipped:
    """By reason: how many files were passed over, and the names of the first thousand."""

    counts: Counter[str] = field(default_factory=Counter)
    names: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def add(self, path: str, reason: str) -> None:
        self.counts[reason] += 1
        if self.counts[reason] <= _MOST_NAMES:
            self.names[reason].append(path)


class MaskFiles:
    """A first walk, over the names alone, counts the masks and learns their endings."""

    def __init__(self, paths: Sequence[str], glob: str | None) -> None:
        self._roots, self._glob = _outermost(paths), glob
        self.skipped = Skipped()
        self.count = 0
        examples: dict[str, str] = {}
        for found in self._walk(self.skipped):
            self.count += 1
            if isinstance(found, str) and len(examples) < _MOST_ENDINGS:
                stem, ending, suffix = _split(found)
                examples.setdefault(ending + suffix, stem)
        # An ending marks a kind of file if one stem has several; big_cat.png alone has no kind.
        self._kinds = {
            tail.lower()
            for pair in permutations(examples, 2)
            if os.path.exists(examples[pair[0]] + pair[1])
            for tail in pair
        }

    def ending_of(self, path: str) -> tuple[str, str]:
        """The ending that marks this file's kind, if any, and its suffix."""
        _, ending, suffix = _split(path)
        return ending if (ending + suffix).lower() in self._kinds else "", suffix.lower()

    def inspect_all(
        self, settings: Settings, workers: int | None, max_pixels: int, limit: int | None
    ) -> Iterator[Inspection | Unreadable]:
        def inspect_one(found: str | Unreadable) -> Inspection | Unreadable:
            if isinstance(found, Unreadable):
                return found
            try:
                return inspect(found, readers.read(found, max_pixels), settings)
            except Exception as error:  # decoders raise anything from SyntaxError to EOFError
                return Unreadable.because_of(found, error)

        paths = islice(self._walk(Skipped()), limit)
        workers = workers or min(_usable_cores(), _MOST_WORKERS)
        with readers.strict_decoders():
            if workers == 1:
                yield from map(inspect_one, paths)
                return
            # Threads suffice: decoding and counting release the GIL.
            pool = ThreadPoolExecutor(workers)
            running: deque[Future[Inspection | Unreadable]] = deque()
            try:
                for path in paths:
                    running.append(pool.submit(inspect_one, path))
                    if len(running) > 2 * workers:
                        yield running.popleft().result()
                while running:
                    yield running.popleft().result()
            finally:
                pool.shutdown(cancel_futures=True)

    def _walk(self, skipped: Skipped) -> Iterator[str | Unreadable]:
        for root in self._roots:
            for found in _files_in(root, skipped, ()) if os.path.isdir(root) else [root]:
                if isinstance(found, str) and (reason := self._reason_to_skip(found)):
                    skipped.add(found, reason)
                else:
                    yield found

    def _reason_to_skip(self, path: str) -> str | None:
        if _is_junk(os.path.basename(path)):
            return "hidden"
        if self._glob is not None and not _matches(path, self._glob):
            return "not matched by the glob"
        if readers.suffix_of(path) is None:
            return "not a mask format"
        if not os.path.isfile(path) and os.path.exists(path):  # a broken link is an error instead
            return "not a regular file"
        return None


def _files_in(folder: str, skipped: Skipped, above: tuple[str, ...]) -> Iterator[str | Unreadable]:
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


def _split(path: str) -> tuple[str, str, str]:
    """("a/x_01", "_labelIds", ".png")"""
    cut = len(path) - len(readers.suffix_of(path) or "")
    ending = _ENDING.search(path, path.rfind(os.sep) + 1, cut)
    start = ending.start() if ending else cut
    return path[:start], path[start:cut], path[cut:]


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
