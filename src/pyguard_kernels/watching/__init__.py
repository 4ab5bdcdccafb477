"""Names the op and the line that made a NaN."""

from pyguard_kernels.watching.watcher import watch, watch_every_module

__all__ = ["watch", "watch_every_module"]
