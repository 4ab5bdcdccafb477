"""Adds a check before each guarded op, as the backend traces one of Dynamo's graphs.

That is before any decomposition, so the op and its coordinates are those that the user wrote, and
before autograd, so the backward graph gets the stand-ins too.
"""

import functools
import hashlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from pyguard_kernels.guarding import state
from pyguard_kernels.guarding.compiled import sites
from pyguard_kernels.guarding.compiled.graph_op import checked_copies
from pyguard_kernels.guarding.rules import class_losses
from pyguard_kernels.guarding.running import (
    Arguments,
    Overload,
    positional,
    run_standing_in,
    run_with,
)
from pyguard_kernels.runtime import variants
from pyguard_kernels.runtime.pending import holds_failures
from pyguard_kernels.runtime.site import Traced


@dataclass(frozen=True)
class Checks:
    fuse: bool
    # Undoing a write takes a copy of the whole tensor. That is needless if the check raises.
    undoes_writes: bool

    def compile(self, graph: GraphModule, backend: Callable[[], Any]) -> Any:
        # The caches know a graph by its code, which shows neither the checks nor their lines.
        digest = hashlib.sha256(repr((self, _source_digest(), sites.mark(graph))).encode())
        config: Any = torch.compiler.config
        with config.patch(cache_key_tag=f"{config.cache_key_tag}pyguard-{digest.hexdigest()}"):
            compiled = backend()
        sites.follow_when_run(graph)
        return compiled


@functools.cache
def _source_digest() -> str:
    """A cached graph holds what this version of the package traced."""
    package = Path(__file__).parents[2]
    paths = sorted([*package.glob("guarding/**/*.py"), *package.glob("ops/*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def checking_graphs() -> AbstractContextManager[None]:
    variants.require_uncompiled("guard")
    return variants.asking(_checks_in_force)


def _checks_in_force() -> Checks | None:
    options = state.options
    if options is None or options.keep_compiled:
        return None
    return Checks(options.fuse, holds_failures())


def site_to_check() -> Traced | None:
    """Where the op that is being dispatched was written, if a check is to be traced before it."""
    return sites.site_being_traced() if _checks_being_traced() else None


def _checks_being_traced() -> Checks | None:
    return next((edit for edit in variants.edits_being_made() if isinstance(edit, Checks)), None)


def traced_call(
    overload: Overload,
    kernel: Callable[..., Any],
    given: Arguments,
    options: dict[str, Any],
    site: Traced,
) -> Any:
    checks = _checks_being_traced()
    assert checks is not None
    if checks.fuse and overload.row.can_fuse and run_with(class_losses.can_fuse, given, {}):
        kernel = class_losses.fused
    copies = checked_copies(overload, given, False, site)
    if overload.row.rule is class_losses.class_loss and kernel is not class_losses.fused:
        copies[1] = class_losses.traced_weightless(overload.op, *positional({**given, **copies}))
    if overload.in_place and not checks.undoes_writes:
        return run_with(kernel, {**given, **copies}, options)
    return run_standing_in(overload, kernel, given, copies, options)
