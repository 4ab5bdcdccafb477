"""Registers the `torch.ops.pyguard` ops that stand for native calls in traced programs."""

from collections.abc import Callable
from typing import Any

import torch
import torch.fx

from pyguard_kernels.runtime import site, torch_private

_library = torch.library.Library("pyguard", "DEF")
# Inductor's graph trees replay without Python, so nothing could be raised from inside them.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe, torch.Tag.needs_exact_strides)


def define_op(
    schema: str,
    kernel: Callable[..., Any],
    *,
    fake: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    setup_context: Callable[..., Any] | None = None,
    vmap: Callable[..., Any] | None = None,
    raises: bool = True,
) -> Any:
    name = _library.define(schema, tags=_TAGS)
    torch_private.never_compile(kernel.__code__)  # as Dynamo would try after a graph break
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    op = getattr(torch.ops.pyguard, name).default

    def traced(*args: Any) -> Any:
        site.expect_compiled_calls()
        return fake(*args)

    torch.library.register_fake(op, traced, lib=_library)
    if backward:
        torch.library.register_autograd(op, backward, setup_context=setup_context, lib=_library)
    if vmap:
        torch.library.register_vmap(op, vmap, lib=_library)
    if raises:  # or it is removed as dead code when its result goes unused
        torch.fx.node.has_side_effect(op)
    return op
