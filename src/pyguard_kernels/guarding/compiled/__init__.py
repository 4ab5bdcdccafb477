"""Puts checks into the graphs of `torch.compile`, whose kernels bypass the dispatcher.

`runtime.variants` has a function compiled anew while a tool is on. `tracing` adds a check before
each guarded op that the backend traces, and `graph_op` is that check: it runs the op's eager rule.
"""

from pyguard_kernels.guarding.compiled.tracing import checking_graphs

__all__ = ["checking_graphs"]
