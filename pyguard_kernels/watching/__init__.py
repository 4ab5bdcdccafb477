"""Names the first module whose output, or whose gradient, turns NaN."""

from pyguard_kernels.watching.watcher import watch, watch_every_module

__all__ = ["watch", "watch_every_module"]
