"""Keeps the two passes of a non-reentrant checkpoint alike, if a block holds only one of them.

Torch pairs the tensors that the passes save by their order. Any difference is an error or, if the
shapes happen to agree, a wrong gradient.
"""

import weakref
from contextlib import AbstractContextManager, nullcontext
from typing import Generic, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from pyguard_kernels.runtime import torch_private

T = TypeVar("T")


class Choice(Generic[T]):
    """One that changes what is saved. A checkpoint's second pass repeats that of its first."""

    def __init__(self, default: T) -> None:
        self._default = default  # for a first pass that ran before any tool was on
        self._made: weakref.WeakKeyDictionary[object, dict[int, T]] = weakref.WeakKeyDictionary()

    def choose(self, wanted: T) -> T:
        if (place := torch_private.place_in_checkpoint()) is None:
            return wanted
        made = self._made.setdefault(place.checkpoint, {})
        if place.is_recomputing:
            return made.get(place.saved, self._default)
        made[place.saved] = wanted
        return wanted


def unseen() -> AbstractContextManager[None]:
    """For ops that the other pass may not run. They keep what they save to themselves."""
    if is_dynamo_compiling() or not torch_private.has_saved_tensor_hooks():
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda t: t)
