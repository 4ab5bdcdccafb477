"""The library's promise: after a bad label, the device goes on working."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from pyguard_kernels import ops
from pyguard_kernels.runtime.deferral import deferred
from pyguard_kernels.selftest.expect import Case, expect_failure
from pyguard_kernels.selftest.losses import compare

_CLASSES = 10


def _survives(
    op: Callable[[Tensor, Tensor], Tensor],
    name: str,
    mode: Callable[[], AbstractContextManager[None]],
    device: torch.device,
) -> None:
    scores = torch.randn(_CLASSES, _CLASSES).to(device)
    labels = torch.arange(_CLASSES)
    spoiled = labels.masked_fill(labels == 7, _CLASSES)

    def bad_step() -> None:
        with mode():
            op(scores.detach().requires_grad_(), spoiled.to(device)).sum().backward()

    expect_failure(bad_step, name, spoiled, labels == 7)
    compare(ops.safe_cross_entropy, F.cross_entropy, scores, labels.to(device))


def cases() -> Iterator[Case]:
    for when, mode in ("at the call", nullcontext), ("deferred", deferred):
        yield Case(
            f"safe_cross_entropy, {when}",
            partial(_survives, ops.safe_cross_entropy, "target", mode),
        )
        yield Case(
            f"safe_embedding, {when}",
            partial(_survives, lambda table, ids: ops.safe_embedding(ids, table), "input", mode),
        )
