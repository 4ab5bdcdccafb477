"""Inspects the masks under some paths on threads, holding no list of them."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

from pyguard_kernels.scanning import readers
from pyguard_kernels.scanning.endings import Endings
from pyguard_kernels.scanning.inspection import Inspection, Outcome, inspect
from pyguard_kernels.scanning.names import is_input_name, is_label_name
from pyguard_kernels.scanning.pairs import Images, under_any
from pyguard_kernels.scanning.sources import Unreadable
from pyguard_kernels.scanning.tally import Naming, Tally
from pyguard_kernels.scanning.walk import SkippedFiles, Walk

_MOST_WORKERS = 8  # by default: each holds a decoded mask


class MaskFiles:
    """A first walk, over the names alone, counts the masks and learns their endings."""

    def __init__(self, paths: Sequence[str], glob: str | None, images: Sequence[str]) -> None:
        # A folder of images may lie below that of the masks, or be the same one.
        apart = [folder for folder in images if not any(map(under_any([folder]), paths))]
        self._walk = Walk(paths, glob, under_any(apart))
        self._endings = Endings()
        self.skipped = SkippedFiles()
        self.count = 0
        for found in self._walk.files(self.skipped):
            self.count += 1
            if isinstance(found, str):
                self._endings.learn(found)
        self.images = Images(images, self._walk) if images and self.count else None

    def naming_of(self, path: str) -> Naming:
        for folder in reversed(self._walk.folders_below_root(path)):
            if is_label_name(folder) or is_input_name(folder):
                return Naming(
                    *self._endings.of(path), "labels" if is_label_name(folder) else "images"
                )
        return Naming(*self._endings.of(path))

    def inspect_all(
        self, tally: Tally, workers: int | None, max_pixels: int, limit: int | None
    ) -> Iterator[Outcome]:
        def inspect_one(found: str | Unreadable) -> Outcome:
            if isinstance(found, Unreadable):
                return [found]
            outcome: Outcome = []
            try:
                for mask in readers.read(found, max_pixels):
                    outcome.append(inspect(found, mask, tally.settings, tally.pictured_above))
                    del mask  # before the next one is decoded
            except Exception as error:  # decoders raise anything from SyntaxError to EOFError
                outcome.append(Unreadable.because_of(found, error))
            if self.images:
                outcome += self.images.flaws_of(found, isinstance(outcome[-1], Inspection))
            return outcome

        paths = islice(self._walk.files(), limit)
        workers = workers or min(_usable_cores(), _MOST_WORKERS)
        with readers.strict_decoders():
            if workers == 1:
                yield from map(inspect_one, paths)
                return
            # Threads suffice: decoding and counting release the GIL.
            pool = ThreadPoolExecutor(workers)
            running: deque[Future[Outcome]] = deque()
            try:
                for path in paths:
                    running.append(pool.submit(inspect_one, path))
                    if len(running) > 2 * workers:
                        yield running.popleft().result()
                while running:
                    yield running.popleft().result()
            finally:
                pool.shutdown(cancel_futures=True)


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
