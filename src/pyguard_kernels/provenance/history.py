"""The summaries of the latest batches that this process's loaders have given."""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from types import NoneType
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, default_collate

from pyguard_kernels.provenance import contents
from pyguard_kernels.runtime import torch_private

# Trainers fetch all of a step's micro-batches first, and a deferred failure is read later still.
_MOST_BATCHES = 512
_MOST_BYTES = 32 << 20
_OVERHEAD = 300  # bytes of Python objects for an entry


@dataclass(eq=False)
class Batch:
    indices: list[Any]  # in the data set, or places in a stream
    fields: dict[contents.Path, contents.Field]
    is_in_order: bool  # its rows are its samples, which a custom collation need not keep
    nbytes: int
    fetch: str  # the data set's method that is given all the indices at once, if it has that
    is_stream: bool = False
    dataset: Callable[[], Any] = NoneType  # a weak reference
    blamed_at: int | None = None  # how many batches had arrived when a failure was traced to it


class Summarising:
    """A `collate_fn` that gives the batch and its summary. It travels to workers by pickle."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate = collate

    def __call__(self, samples: Any) -> tuple[Any, Batch | None]:
        drawn, is_batched = torch_private.being_fetched()
        # A custom collation may sort, join or edit the samples, so they are read before it.
        if is_batched and self._collate is not default_collate:
            summary = _summary(samples, drawn, is_batched, None)
            return self._collate(samples), summary
        batch = self._collate(samples)
        return batch, _summary(samples, drawn, is_batched, batch)


def _summary(samples: Any, drawn: Any, is_batched: bool, stacked: Any) -> Batch | None:
    try:
        drawn = drawn.tolist() if hasattr(drawn, "tolist") else drawn
        is_many = is_batched or isinstance(drawn, list)
        indices = list(drawn) if is_many else [drawn]
        if is_batched and indices[0] is None:  # a stream, whose last batch may be short
            indices = indices[: len(samples)]
        if is_many and stacked is not None:
            fields = contents.of_stacked(stacked, len(indices))
        else:
            samples = samples if is_many else [samples]
            is_one_each = isinstance(samples, list) and len(samples) == len(indices)
            fields = contents.of_samples(samples) if is_one_each else {}
    except Exception:  # samples can be anything, and a valid program must go on
        return None
    nbytes = 40 * len(indices) + sum(map(_size, fields.values()))
    fetch = "__getitems__" if is_batched else "__getitem__" if is_many else ""
    return Batch(indices, fields, stacked is not None, nbytes, fetch)


def _size(field: contents.Field) -> int:
    if isinstance(field, np.ndarray):
        return field.nbytes + _OVERHEAD
    entries = {id(entry): entry.nbytes + _OVERHEAD for entry in field if entry is not None}
    return 8 * len(field) + sum(entries.values())


class History:
    def __init__(self) -> None:
        self.is_on = False
        self.arrivals = 0
        self._batches: deque[Batch] = deque()
        self._nbytes = 0
        self._lock = threading.Lock()

    def add(self, batch: Batch) -> None:
        with self._lock:
            self.arrivals += 1
            self._batches.append(batch)
            self._nbytes += batch.nbytes
            while len(self._batches) > _MOST_BATCHES or self._nbytes > _MOST_BYTES:
                self._nbytes -= self._batches.popleft().nbytes

    def latest(self) -> list[Batch]:
        with self._lock:
            return list(self._batches)

    def forget(self) -> None:
        self._batches, self._nbytes, self._lock = deque(), 0, threading.Lock()


history = History()


class Receiver:
    """Takes the summaries off the batches of one iterator."""

    def __init__(self, dataset: Any) -> None:
        self._is_stream = isinstance(dataset, IterableDataset)
        self._place = 0
        self._dataset: Callable[[], Any] = NoneType
        with suppress(TypeError):  # a list of samples, which has no files either
            self._dataset = weakref.ref(dataset)

    def __call__(self, parcel: tuple[Any, Batch | None], is_first: bool) -> Any:
        batch, summary = parcel
        if is_first:
            self._place = 0
        if self._is_stream and summary and self._place >= 0:
            count = len(summary.indices)
            summary.indices = list(range(self._place, self._place + count))
            self._place += count
        elif self._is_stream:
            self._place, summary = -1, None  # the count is lost until the next pass
        if summary and history.is_on:
            summary.is_stream, summary.dataset = self._is_stream, self._dataset
            history.add(summary)
        return batch
