"""Inspects what a Dataset, a DataLoader or any iterable yields, under each sample's own index."""

import copy
import itertools
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from pyguard_kernels.scanning.inspection import Inspection, Source, Unreadable, inspect
from pyguard_kernels.scanning.settings import Settings
from pyguard_kernels.scanning.targets import NoSuchTarget, Target, as_mask, pick

_Outcomes: TypeAlias = Iterator[Inspection | Unreadable]

_MOST_FAILURES_IN_A_ROW = 100  # a broken iterator may raise for ever


def sample_count(source: Any) -> int | None:
    if isinstance(source, DataLoader):
        source = source.sampler if _is_indexed(source.dataset) else source.dataset
    return len(source) if isinstance(source, Sized) else None


class Samples:
    def __init__(self, target: Target, settings: Settings) -> None:
        self._target, self._settings = target, settings
        self._target_fits = False

    def inspect_all(self, source: Any, limit: int | None) -> _Outcomes:
        if isinstance(source, DataLoader):
            outcomes = self._of_loader(source)
        elif _is_indexed(source):
            outcomes = self._of_indices(source, range(len(source)))
        else:
            outcomes = self._of_stream(_items_or_errors(source), None)
        with _random_state_kept(source):
            yield from itertools.islice(outcomes, limit)

    def _of_indices(self, dataset: Any, indices: Iterable[int]) -> _Outcomes:
        for index in indices:
            try:
                sample = dataset[index]
            except Exception as error:
                yield Unreadable.because_of(index, error)
            else:
                yield self._of_sample(index, sample)

    def _of_stream(self, items: Iterable[Any], loader: DataLoader[Any] | None) -> _Outcomes:
        """Samples with no index are numbered as they come."""
        position = 0
        for item in items:
            outcomes: Iterable[Inspection | Unreadable]
            if isinstance(item, Exception):
                outcomes = [Unreadable.because_of(position, item)]
            elif loader is not None and loader.batch_sampler is not None:
                outcomes = self._of_batch(loader, item, position)
            else:
                outcomes = [self._of_sample(position, item)]
            for outcome in outcomes:
                position += 1
                yield outcome

    def _of_loader(self, loader: DataLoader[Any]) -> _Outcomes:
        batched = loader.batch_sampler is not None
        # A copy leaves the user's loader, and any workers that it keeps, as they are.
        twin = copy.copy(loader)
        vars(twin).update(persistent_workers=False, _iterator=None, in_order=True)
        name = "batch_sampler" if batched else "sampler"
        drawn = _Recorded(getattr(loader, name))
        if _is_indexed(loader.dataset):
            vars(twin)[name] = drawn
        items = _items_or_errors(twin, is_stuck=lambda: not drawn.waiting)
        for item in items:
            if not drawn.waiting:  # a stream, or a subclass that draws its samples elsewhere
                yield from self._of_stream(itertools.chain([item], items), loader)
                return
            indices = drawn.waiting.popleft()
            if isinstance(item, Exception):
                yield from self._of_failed_batch(loader, indices if batched else [indices], item)
            elif batched:
                yield from self._of_batch(loader, item, indices)
            else:
                yield self._of_sample(indices, item)

    def _of_failed_batch(
        self, loader: DataLoader[Any], indices: Sequence[int], error: Exception
    ) -> _Outcomes:
        """Loads the samples singly, to find the one that raised and to check the others."""
        outcomes: list[Inspection | Unreadable] = []
        for index in indices:
            try:
                sample = loader.dataset[index]
                item = loader.collate_fn(sample if loader.batch_sampler is None else [sample])
            except Exception as own_error:
                outcomes.append(Unreadable.because_of(index, own_error))
                continue
            if loader.batch_sampler is None:
                outcomes.append(self._of_sample(index, item))
            else:
                outcomes += self._of_batch(loader, item, [index])
        if not any(isinstance(outcome, Unreadable) for outcome in outcomes):
            outcomes.append(Unreadable.because_of(tuple(indices), error))
        yield from outcomes

    def _of_batch(self, loader: Any, batch: Any, indices: Sequence[int] | int) -> _Outcomes:
        """`indices` are those of its samples, or the position of its first in a stream."""
        sources = itertools.count(indices) if isinstance(indices, int) else indices
        whole = indices if isinstance(indices, int) else tuple(indices)
        is_default = loader.collate_fn is default_collate
        if not is_default and _is_list_of_samples(batch, indices):
            yield from map(self._of_sample, sources, batch)
            return
        try:
            labels = pick(batch, self._target)
            if is_default and isinstance(labels, list) and isinstance(labels[0], torch.Tensor):
                labels = torch.stack(labels, 1)  # default_collate transposes lists
            one_each = isinstance(indices, int) or len(labels) == len(indices)
            parts = list(zip(sources, labels, strict=False)) if one_each else [(whole, labels)]
        except Exception as error:
            yield self._failed(whole, error)
            return
        self._target_fits = True
        for source, part in parts:
            yield self._of_sample(source, part, is_picked=True)

    def _of_sample(
        self, source: Source, sample: Any, is_picked: bool = False
    ) -> Inspection | Unreadable:
        try:
            labels = sample if is_picked else pick(sample, self._target)
            self._target_fits = True
            return inspect(source, as_mask(labels), self._settings)
        except Exception as error:
            return self._failed(source, error)

    def _failed(self, source: Source, error: Exception) -> Unreadable:
        if isinstance(error, NoSuchTarget) and not self._target_fits:
            raise ValueError(str(error)) from None  # the call is wrong, not this sample
        return Unreadable.because_of(source, error)


class _Recorded:
    """A sampler that remembers what it has dealt, so that a shuffled batch can be traced back."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self.waiting: deque[Any] = deque()

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        for drawn in self._sampler:
            self.waiting.append(drawn.tolist() if hasattr(drawn, "tolist") else drawn)
            yield drawn


def _is_indexed(source: Any) -> bool:
    is_stream = isinstance(source, IterableDataset)
    return not is_stream and hasattr(source, "__getitem__") and isinstance(source, Sized)


def _is_list_of_samples(batch: Any, indices: Sequence[int] | int) -> bool:
    if not isinstance(batch, list) or (not isinstance(indices, int) and len(batch) != len(indices)):
        return False
    return all(isinstance(sample, (tuple, Mapping)) for sample in batch)


def _items_or_errors(
    items: Iterable[Any], is_stuck: Callable[[], bool] = lambda: True
) -> Iterator[Any]:
    iterator, failures = iter(items), 0
    while failures < _MOST_FAILURES_IN_A_ROW:
        try:
            item, failures = next(iterator), 0
        except StopIteration:
            return
        except Exception as error:
            item, failures = error, failures + is_stuck()
        yield item


@contextmanager
def _random_state_kept(source: Any) -> Iterator[None]:
    """Training after a scan must draw the numbers that it would have drawn without it."""
    owners = [source]
    if isinstance(source, DataLoader):
        owners += [source.sampler, getattr(source.batch_sampler, "sampler", None), source.dataset]
    found = (getattr(owner, "generator", None) for owner in owners)
    generators = [(g, g.get_state()) for g in found if isinstance(g, torch.Generator)]
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(devices=gpus):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for generator, state in generators:
            generator.set_state(state)
