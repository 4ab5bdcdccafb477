"""Turns the tracing of samples on, for as long as any block needs it."""

import os
from collections.abc import Iterator

from torch.utils.data import DataLoader

from pyguard_kernels.guarding.patching import replaced, shared
from pyguard_kernels.provenance.history import Receiver, Summarising, history
from pyguard_kernels.provenance.naming import name_samples
from pyguard_kernels.runtime import failures, torch_private

_make_iterator = torch_private.iterator_maker(Summarising, Receiver)

if hasattr(os, "register_at_fork"):  # a worker's failure is not about its parent's batches
    os.register_at_fork(after_in_child=history.forget)


@shared
def naming_samples() -> Iterator[None]:
    """Reports name their samples, for each pass over a DataLoader that starts in the block."""
    with (
        replaced(DataLoader, torch_private.MAKE_ITERATOR, _make_iterator),
        replaced(failures, "annotate", name_samples),
        replaced(history, "is_on", True),
    ):
        try:
            yield
        finally:
            history.forget()
