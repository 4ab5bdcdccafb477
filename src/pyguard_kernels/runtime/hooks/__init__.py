"""The places in torch that are sync points. Each is hooked only while something needs it."""

from contextlib import ExitStack

from pyguard_kernels.runtime import variants
from pyguard_kernels.runtime.hooks import backward, graphs, modules, scalers
from pyguard_kernels.runtime.hooks.optimizers import StepHook
from pyguard_kernels.runtime.ledger import ledger


def refresh() -> None:
    """Call it after a block opens or closes, and after a failure is kept or read outside one."""
    with ledger.lock:
        is_on = ledger.has_blocks() or ledger.guards > 0
        _steps.set(is_on or ledger.has_unread())
        scalers.patches.set(is_on or ledger.has_unread())
        backward.patches.set(is_on or ledger.has_failures())
        if not ledger.has_blocks():
            _seeing_graphs.close()
        elif not modules.patches.is_on:
            # First: it imports Dynamo, which takes the `Module.__call__` it finds for torch's.
            _seeing_graphs.enter_context(variants.asking(graphs.on_entering_compiled_code))
        modules.patches.set(ledger.has_blocks())


_seeing_graphs = ExitStack()
_steps = StepHook(when_read=refresh)
