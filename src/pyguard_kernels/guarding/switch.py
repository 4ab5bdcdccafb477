"""`guard()`, `enable()` and `disable()`."""

import atexit
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from pyguard_kernels.guarding import overrides, state
from pyguard_kernels.guarding.compiled import checking_graphs
from pyguard_kernels.guarding.distributions import explaining_distributions
from pyguard_kernels.guarding.errors import require_live_context
from pyguard_kernels.guarding.samples import naming_samples
from pyguard_kernels.guarding.state import GuardOptions
from pyguard_kernels.guarding.suspicions import suspecting_safe_losses
from pyguard_kernels.runtime import deferral, site

_lock = threading.Lock()
_open: list[GuardOptions] = []  # the last one opened is in force


def open_until_exit() -> ExitStack:
    """A stack that is closed before the interpreter's teardown, in which torch cannot run."""
    stack = ExitStack()
    atexit.register(stack.close)
    atexit.register(deferral.report_unread)  # first, since only it can set the exit status
    return stack


_enabled = open_until_exit()


@contextmanager
def guard(
    deferred: bool = False, fuse: bool = False, keep_compiled: bool = False
) -> Iterator[None]:
    """Opens a block in which torch's own ops check their arguments before they can assert.

    A bad label, id or index then raises `GuardError` with the line, the module and the values, in
    code that you have not changed. So does an optimizer step that would apply a NaN or Inf
    gradient. The block applies to every thread.

    Args:
        deferred: If true, it also opens a `deferred()` block, so checks do not wait for the GPU.
        fuse: If true, `F.cross_entropy` runs on the fused kernel, and differs by rounding.
        keep_compiled: If true, compiled code is left as it is, and unchecked. Otherwise it is
            compiled once more with the checks in it.

    >>> embedding = torch.nn.Embedding(10, 4)
    >>> try:
    ...     with pg.guard():
    ...         embedding(torch.tensor([3, 10]))
    ... except pg.GuardError as error:
    ...     print(error)
    embedding: 1 of 2 input values is not a row in 0..9
    ...
      found:   input[1] = 10
    ...
    """
    for name, flag in {"deferred": deferred, "fuse": fuse, "keep_compiled": keep_compiled}.items():
        if not isinstance(flag, bool):
            raise TypeError(f"guard: {name} must be True or False, not {flag!r}")
    require_live_context()
    with ExitStack() as stack:
        stack.enter_context(_in_force(GuardOptions(fuse, keep_compiled)))
        stack.enter_context(naming_samples())
        stack.enter_context(suspecting_safe_losses())
        stack.enter_context(explaining_distributions())
        if not keep_compiled:
            stack.enter_context(checking_graphs())
        stack.enter_context(deferral.checking_steps())
        if deferred:
            stack.enter_context(deferral.deferred_for_tool(keep_compiled))
        yield


def guard_as_it_is() -> AbstractContextManager[None]:
    """A guard with the options of the one that is on, if any."""
    options = state.options
    return guard(False, options.fuse, options.keep_compiled) if options else guard()


def enable(deferred: bool = False, fuse: bool = False, keep_compiled: bool = False) -> None:
    """Turns the guard on until `disable()`, which suits a notebook or the top of a script.

    The options are those of `guard()`. Calling it again replaces them.

    >>> pg.enable()
    >>> try:
    ...     torch.zeros(3)[torch.tensor([0, 5])]
    ... except pg.GuardError as error:
    ...     print(error.report.op, error.report.values)
    index [5]
    >>> pg.disable()
    """
    disable()
    _enabled.enter_context(guard(deferred, fuse, keep_compiled))


def disable() -> None:
    """Turns off the guard that `enable()` turned on, and raises any failure that it had deferred.

    It does nothing if `enable()` was not called, and it does not end a `with guard()` block.

    >>> pg.enable()
    >>> pg.disable()
    >>> torch.zeros(3)[torch.tensor([0, 5])]  # torch's own error again
    Traceback (most recent call last):
    IndexError: index 5 is out of bounds for dimension 0 with size 3
    """
    _enabled.close()


@contextmanager
def _in_force(options: GuardOptions) -> Iterator[None]:
    with _lock:
        overrides.install()
        _open.append(options)
        _apply_latest()
    try:
        yield
    finally:
        with _lock:
            _open.remove(options)
            _apply_latest()


def _apply_latest() -> None:
    state.options = _open[-1] if _open else None
    site.names_modules = bool(_open)
