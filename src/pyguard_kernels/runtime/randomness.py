"""Loads samples without moving the random streams that training draws from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader


@contextmanager
def random_state_kept(source: Any) -> Iterator[None]:
    """Python's, NumPy's and torch's, and the generators of `source`, a data set or a loader."""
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
