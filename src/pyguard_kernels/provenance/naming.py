"""Puts the samples that fit a failure into its report."""

import bisect
import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset

from pyguard_kernels.diagnosis.evidence import Facts, Rule
from pyguard_kernels.diagnosis.message import with_samples
from pyguard_kernels.diagnosis.report import Report, Sample
from pyguard_kernels.provenance.evidence import best_fits
from pyguard_kernels.provenance.files import files_of
from pyguard_kernels.provenance.history import Batch, history

_MOST_LOADED = 8  # samples whose files are looked for


class _Place(NamedTuple):
    name: str
    index: Any  # type: ignore[assignment]
    dataset: Any  # that `index` counts in, if it can be loaded from


def name_samples(report: Report, rule: Rule, facts: Facts) -> Report:
    if report.kind == "edited" or report.samples:
        return report
    try:
        return with_samples(report, _samples(rule, facts))
    except Exception:  # the data set is the user's code, and the failure must not be lost
        return report


def _samples(rule: Rule, facts: Facts) -> list[Sample]:
    fits = best_fits(rule, facts, history.latest(), history.arrivals)[::-1]
    places: dict[tuple[int, str], _Place] = {}
    readings, is_placed = set(), True
    for fit in fits:
        rows = fit.rows if _keeps_order(fit.batch) else _every_row(fit.batch, fit.rows)
        own = {(id(p.dataset), p.name): p for p in (_place(fit.batch, row) for row in rows)}
        is_placed &= len(rows) == len(fit.rows)
        places |= own
        readings.add(frozenset(own))
    if len(readings) == 1:
        for fit in fits:
            fit.batch.blamed_at = history.arrivals
    is_certain = is_placed and len(readings) == 1 and fits[0].strength > 0
    loaded = [key for key in places if places[key].dataset is not None][:_MOST_LOADED]
    wanted = [(places[key].dataset, places[key].index) for key in loaded]
    files = (
        dict(zip(loaded, files_of(wanted), strict=True)) if wanted and hasattr(os, "fork") else {}
    )
    return [Sample(p.index, files.get(key, []), p.name, is_certain) for key, p in places.items()]


def _keeps_order(batch: Batch) -> bool:
    """A data set that is asked for many samples at once may sort them, as HDF5 needs."""
    known = [TensorDataset, StackDataset, getattr(sys.modules.get("datasets"), "Dataset", None)]
    dataset = batch.dataset()
    while fetch := getattr(type(dataset), batch.fetch, None):
        if fetch is not getattr(Subset, batch.fetch):
            return any(fetch is getattr(kind, batch.fetch, None) for kind in known)
        dataset = dataset.dataset
    return True


def _every_row(batch: Batch, likeliest: Sequence[int]) -> list[int]:
    return list(dict.fromkeys([*likeliest, *range(len(batch.indices))]))


def _place(batch: Batch, row: int) -> _Place:
    """In the data set that really holds the sample, under any subsets and concatenations."""
    index, dataset, name = _plain(batch.indices[row]), batch.dataset(), "dataset"
    if batch.is_stream:
        return _Place(f"item {index} of the stream", index, None)
    while True:
        fetch = getattr(type(dataset), "__getitem__", None)
        if fetch is Subset.__getitem__:
            dataset, index, name = (
                dataset.dataset,
                _plain(dataset.indices[index]),
                f"{name}.dataset",
            )
        elif fetch is ConcatDataset.__getitem__:
            index %= len(dataset)
            part = bisect.bisect_right(dataset.cumulative_sizes, index)
            index -= dataset.cumulative_sizes[part - 1] if part else 0
            dataset, name = dataset.datasets[part], f"{name}.datasets[{part}]"
        else:
            return _Place(f"{name}[{index!r}]", index, dataset)


def _plain(index: Any) -> Any:
    return index.tolist() if hasattr(index, "tolist") else index
