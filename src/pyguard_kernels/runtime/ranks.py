"""This process's rank, and agreement between ranks on whether a check failed."""

import os
import weakref
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

# Keyed by the default group, so that ours is released when that is destroyed.
_groups: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank_and_world_size() -> tuple[int | None, int | None]:
    if _is_distributed():
        return dist.get_rank(), dist.get_world_size()
    # A spawned DataLoader worker, or a rank that has not joined yet, has only torchrun's variables.
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(size)) if rank.isdecimal() and size.isdecimal() else (None, None)


def agreement_group() -> Any:
    """A gloo group of our own, which neither waits for the GPU nor disturbs DDP's collectives.

    The first call is a collective. None unless there are other ranks.
    """
    if not _is_distributed() or dist.get_world_size() == 1:
        return None
    if dist.group.WORLD not in _groups:
        _groups[dist.group.WORLD] = weakref.ref(dist.new_group(backend="gloo"))
    return _groups[dist.group.WORLD]()


def gather_from_ranks(items: list[T]) -> list[T]:
    """Every rank's items, lowest rank first. All ranks must call it."""
    group = agreement_group()
    if group is None:
        return items
    count = torch.tensor(len(items), device="cpu")
    dist.all_reduce(count, group=group)
    if not count:
        return []
    gathered: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, items, group=group)
    return [item for of_rank in gathered for item in of_rank]
