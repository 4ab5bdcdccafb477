"""How samples are drawn from a data set, a loader or a stream, and how many there are."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, WeightedRandomSampler

_MOST_FAILURES_IN_A_ROW = 100  # a broken iterator may raise for ever


def splits_of(source: Any) -> dict[str, Any]:
    """By name; a single data set has none. Empty for a dict that holds anything but data sets."""
    if not isinstance(source, Mapping):
        return {"": source}

    def is_data_set(split: Any) -> bool:
        if isinstance(split, (list, tuple)):  # of samples, and no column of numbers
            return all(isinstance(sample, (Mapping, tuple)) for sample in split[:1])
        is_value = isinstance(split, (str, bytes, Mapping, np.ndarray, torch.Tensor))
        return not is_value and (isinstance(split, Iterable) or is_indexed(split))

    splits = {str(name): split for name, split in source.items()}
    return splits if all(map(is_data_set, splits.values())) else {}


def sample_count(splits: Mapping[str, Any]) -> int | None:
    total = 0
    for source in splits.values():
        if isinstance(source, DataLoader):
            is_drawn = is_indexed(source.dataset) and not _draws_with_replacement(source)
            source = source.sampler if is_drawn else source.dataset
        if not isinstance(source, Sized):
            return None
        total += len(source)
    return total


def _draws_with_replacement(loader: DataLoader[Any]) -> bool:
    sampler = loader.sampler
    return isinstance(sampler, WeightedRandomSampler) or getattr(sampler, "replacement", False)


def every_draw(loader: DataLoader[Any]) -> Any:
    """The loader's sampler, but with the samples that it leaves to another epoch."""
    sampler: Any = range(len(loader.dataset)) if _draws_with_replacement(loader) else loader.sampler  # type: ignore[arg-type]
    if loader.batch_size is not None:
        return BatchSampler(sampler, loader.batch_size, drop_last=False)
    return sampler if loader.batch_sampler is None else loader.batch_sampler


class Recorded:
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


def is_indexed(source: Any) -> bool:
    is_stream = isinstance(source, IterableDataset)
    return not is_stream and hasattr(source, "__getitem__") and isinstance(source, Sized)


def is_list_of_samples(batch: Any, indices: Sequence[int] | int) -> bool:
    if not isinstance(batch, list) or (not isinstance(indices, int) and len(batch) != len(indices)):
        return False
    return all(isinstance(sample, (tuple, Mapping)) for sample in batch)


def items_or_errors(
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
