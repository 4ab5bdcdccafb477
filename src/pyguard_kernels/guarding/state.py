"""Whether the guard is on, and with which options."""

from dataclasses import dataclass

from pyguard_kernels.runtime import torch_private


@dataclass(frozen=True, eq=False)
class GuardOptions:
    fuse: bool
    keep_compiled: bool


options: GuardOptions | None = None  # None while the guard is off
# Autograd saves what an op was given and not its stand-in. From the first stand-in on, backward
# passes therefore get them too, even once the failure has been raised.
has_stood_in = False


def is_left_alone(options: GuardOptions) -> bool:
    """Some backends run a graph's ops through the dispatcher, and every backend runs a few."""
    return options.keep_compiled and torch_private.is_running_compiled_code()


def wants_fusion(options: GuardOptions | None) -> bool:
    return options is not None and options.fuse and not is_left_alone(options)
