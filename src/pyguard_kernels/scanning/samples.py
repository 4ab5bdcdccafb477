"""Inspects what a Dataset, a DataLoader or any iterable yields, under each sample's own index."""

import copy
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

import torch
from torch.utils.data import (
    DataLoader,
    default_collate,
)

from pyguard_kernels.diagnosis.evidence import Number
from pyguard_kernels.runtime.randomness import random_state_kept
from pyguard_kernels.scanning import inputs
from pyguard_kernels.scanning.drawing import (
    Recorded,
    every_draw,
    is_indexed,
    is_list_of_samples,
    items_or_errors,
)
from pyguard_kernels.scanning.inspection import Inspection, Outcome, inspect
from pyguard_kernels.scanning.readers.mask import Shape
from pyguard_kernels.scanning.sources import Flaw, Source, Unreadable
from pyguard_kernels.scanning.tally import Tally
from pyguard_kernels.scanning.targets import NoSuchTarget, Target, as_mask, pick

_Entry = TypeVar("_Entry", bound=Inspection | Unreadable | Flaw)
_Outcomes: TypeAlias = Iterator[Outcome]

_LOADED_TWICE = 32  # samples, to see whether their labels are random


class Samples:
    def __init__(self, target: Target, tally: Tally) -> None:
        self._target, self._tally = target, tally
        self._target_fits = False

    def inspect_all(self, splits: Mapping[str, Any], limit: int | None) -> _Outcomes:
        def of_splits() -> _Outcomes:
            for name, source in splits.items():
                with random_state_kept(source):
                    for outcome in self._of_source(source, name, limit is None):
                        yield [_in_split(entry, name) for entry in outcome] if name else outcome

        with closing(of_splits()) as outcomes:  # type: ignore[type-var]
            yield from itertools.islice(outcomes, limit)

    def _of_source(self, source: Any, split: str, is_whole: bool) -> _Outcomes:
        first: dict[Source, Counter[Number]] = {}
        draws: list[Any] = []  # the first indices, or batches of them
        if isinstance(source, DataLoader):
            outcomes = self._of_loader(source, every_draw(source), draws)
            again = self._of_loader(source, draws, [])
        elif is_indexed(source):
            draws += range(min(len(source), _LOADED_TWICE))
            outcomes = self._of_indices(source, range(len(source)))
            again = self._of_indices(source, draws)
        else:
            outcomes = again = self._of_stream(items_or_errors(source), None)
        for outcome in outcomes:
            if len(first) < _LOADED_TWICE and isinstance(outcome[0], Inspection):
                first[outcome[0].source] = outcome[0].histogram.counts
            yield outcome
        # A flip or a turn leaves the counts as they were, and hides nothing.
        for entry, *_ in again if is_whole and draws else ():
            counts = first.get(entry.source)
            if isinstance(entry, Inspection) and counts not in (None, entry.histogram.counts):
                self._tally.add_flaw(_in_split(Flaw(entry.source, "random_samples"), split))
                break

    def _of_indices(self, dataset: Any, indices: Iterable[int]) -> _Outcomes:
        for index in indices:
            try:
                sample = dataset[index]
            except Exception as error:
                yield [Unreadable.because_of(index, error)]
            else:
                yield self._of_sample(index, sample)

    def _of_stream(self, items: Iterable[Any], loader: DataLoader[Any] | None) -> _Outcomes:
        """Samples with no index are numbered as they come."""
        position = 0
        for item in items:
            outcomes: Iterable[Outcome]
            if isinstance(item, Exception):
                outcomes = [[Unreadable.because_of(position, item)]]
            elif loader is not None and loader.batch_sampler is not None:
                outcomes = self._of_batch(loader, item, position)
            else:
                outcomes = [self._of_sample(position, item)]
            for outcome in outcomes:
                position += 1
                yield outcome

    def _of_loader(self, loader: DataLoader[Any], sampler: Any, first: list[Any]) -> _Outcomes:
        """`sampler` stands in for the loader's own. Its first draws are added to `first`."""
        batched = loader.batch_sampler is not None
        # A copy leaves the user's loader, and any workers that it keeps, as they are.
        twin = copy.copy(loader)
        vars(twin).update(persistent_workers=False, _iterator=None, in_order=True)
        drawn = Recorded(sampler)
        if is_indexed(loader.dataset):
            vars(twin)["batch_sampler" if batched else "sampler"] = drawn
        items, count = items_or_errors(twin, is_stuck=lambda: not drawn.waiting), 0
        for item in items:
            if not drawn.waiting:  # a stream, or a subclass that draws its samples elsewhere
                yield from self._of_stream(itertools.chain([item], items), loader)
                return
            indices = drawn.waiting.popleft()
            if count < _LOADED_TWICE:
                first.append(indices)
                count += len(indices) if batched else 1
            if isinstance(item, Exception):
                yield from self._of_failed_batch(loader, indices if batched else [indices], item)
            elif batched:
                yield from self._of_batch(loader, item, indices)
            else:
                yield self._of_sample(
                    tuple(indices) if isinstance(indices, list) else indices, item
                )

    def _of_failed_batch(
        self, loader: DataLoader[Any], indices: Sequence[int], error: Exception
    ) -> _Outcomes:
        """Loads the samples singly, to find the one that raised and to check the others."""
        outcomes: list[Outcome] = []
        for index in indices:
            try:
                sample = loader.dataset[index]
                item = loader.collate_fn(sample if loader.batch_sampler is None else [sample])
            except Exception as own_error:
                outcomes.append([Unreadable.because_of(index, own_error)])
                continue
            if loader.batch_sampler is None:
                outcomes.append(self._of_sample(index, item))
            else:
                outcomes += self._of_batch(loader, item, [index])
        if not any(isinstance(outcome[0], Unreadable) for outcome in outcomes):
            outcomes.append([Unreadable.because_of(tuple(indices), error)])
        yield from outcomes

    def _of_batch(self, loader: Any, batch: Any, indices: Sequence[int] | int) -> _Outcomes:
        """`indices` are those of its samples, or the position of its first in a stream."""
        sources = itertools.count(indices) if isinstance(indices, int) else indices
        whole = indices if isinstance(indices, int) else tuple(indices)
        is_default = loader.collate_fn is default_collate
        if not is_default and is_list_of_samples(batch, indices):
            yield from map(self._of_sample, sources, batch)
            return
        try:
            labels = pick(batch, self._target)
            found = inputs.inputs_of(batch, labels)
            if is_default and isinstance(labels, list) and isinstance(labels[0], torch.Tensor):
                labels = torch.stack(labels, 1)  # default_collate transposes lists
            one_each = isinstance(indices, int) or len(labels) == len(indices)
            parts = list(zip(sources, labels, strict=False)) if one_each else [(whole, labels)]
        except Exception as error:
            yield [self._failed(whole, error)]
            return
        self._target_fits = True
        count = len(parts) if isinstance(indices, int) else len(indices)
        shares, rest = inputs.taken_apart(found, count, is_default)
        others = _of_inputs(whole, rest)
        if not one_each:
            for index, share in zip(sources, shares, strict=False):
                others += _of_inputs(index, share)
            shares = [[]]
        for (source, part), share in zip(parts, shares, strict=True):
            yield [*self._of_labels(source, part, share), *others]
            others = []

    def _of_sample(self, source: Source, sample: Any) -> Outcome:
        try:
            labels = pick(sample, self._target)
        except Exception as error:
            return [self._failed(source, error)]
        self._target_fits = True
        return self._of_labels(source, labels, inputs.inputs_of(sample, labels))

    def _of_labels(self, source: Source, labels: Any, others: inputs.Inputs) -> Outcome:
        tally = self._tally
        try:
            inspection = inspect(source, as_mask(labels), tally.settings, tally.pictured_above)
        except Exception as error:
            return [Unreadable.because_of(source, error)]
        return [inspection, *_of_inputs(source, others, inspection.shape)]

    def _failed(self, source: Source, error: Exception) -> Unreadable:
        if isinstance(error, NoSuchTarget) and not self._target_fits:
            raise ValueError(str(error)) from None  # the call is wrong, not this sample
        return Unreadable.because_of(source, error)


def _of_inputs(source: Source, found: inputs.Inputs, labels: Shape | None = None) -> Outcome:
    try:
        return [*inputs.flaws_of(source, found, labels)]
    except Exception as error:
        return [Unreadable.because_of(source, error)]


def _in_split(entry: _Entry, split: str) -> _Entry:
    if not split:
        return entry
    source = f"{split}[{str(entry.source).strip('(,)')}]"
    if not isinstance(entry, Inspection):
        return entry._replace(source=source)  # type: ignore[return-value]
    culprit = entry.culprit and replace(entry.culprit, source=source)
    return replace(entry, source=source, culprit=culprit)  # type: ignore[return-value]
