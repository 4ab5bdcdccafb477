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
from pyguard_kernels.guarding.state import Options
from pyguard_kernels.runtime import deferral, site

_lock = threading.Lock()
_open: list[Options] = []  # the last one opened is in force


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
    """Checks the arguments of every op that can assert, on every thread.

    `deferred` also opens a `deferred()` block. `fuse` sends `cross_entropy` to the fused kernel.
    Compiled code is compiled once more with checks in it, unless `keep_compiled` is set.
    """
    for name, flag in {"deferred": deferred, "fuse": fuse, "keep_compiled": keep_compiled}.items():
        if not isinstance(flag, bool):
            raise TypeError(f"guard: {name} must be True or False, not {flag!r}")
    require_live_context()
    with ExitStack() as stack:
        stack.enter_context(_in_force(Options(fuse, keep_compiled)))
        stack.enter_context(naming_samples())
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
    """Opens a `guard()` until `disable()`. Calling it again replaces the options."""
    disable()
    _enabled.enter_context(guard(deferred, fuse, keep_compiled))


def disable() -> None:
    """Ends `enable()`, and raises any failure that it deferred."""
    _enabled.close()


@contextmanager
def _in_force(options: Options) -> Iterator[None]:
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
