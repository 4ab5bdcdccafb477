"""`torch.ops.pyguard.guard`: one guarded op's rule, as an op in a compiled graph.

It returns a copy of each tensor that the rule reads, or of its stand-in. The guarded op takes those
copies, and so cannot run first. Nothing in a graph refers to this process, so graphs can be cached.
"""

import functools
import json
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import torch
from torch import Tensor

from pyguard_kernels.diagnosis.evidence import Frame
from pyguard_kernels.diagnosis.report import GuardError
from pyguard_kernels.guarding import state
from pyguard_kernels.guarding.call import Call
from pyguard_kernels.guarding.compiled.outline import Outliner, filled_in
from pyguard_kernels.guarding.errors import CompiledGuardError, also
from pyguard_kernels.guarding.rules.forms import Place
from pyguard_kernels.guarding.running import Arguments, Overload, keywords, overloads, positional
from pyguard_kernels.runtime.checked import already_checked
from pyguard_kernels.runtime.library import define_op
from pyguard_kernels.runtime.site import Traced, graph_runners
from pyguard_kernels.runtime.variants import edits_being_made


class _Check(NamedTuple):
    """The op's constant argument."""

    overload: str
    arguments: list[tuple[Place, Any]]  # in outline
    is_shard: bool
    is_grad_enabled: bool
    site: Traced


def checked_copies(overload: Overload, given: Arguments, is_shard: bool, site: Traced) -> Arguments:
    """Adds the op to the graph being traced, and returns what to use in place of `given`."""
    rule = overload.row.rule
    outliner = Outliner(rule.is_elementwise)
    outline = [(at, outliner.outline(value, at in rule.reads)) for at, value in given.items()]
    if not outliner.tensors:
        return {}
    check = _Check(overload.name, outline, is_shard, torch.is_grad_enabled(), site)
    # Generated code, C++ too, can hold this between any quotes.
    text = quote(json.dumps(check, separators=(",", ":")), safe="[]:,/")
    copies = iter(_guard_op(outliner.tensors, outliner.sizes, text))
    return {at: _in_place_of(value, copies) for at, value in given.items() if at in rule.reads}


def _in_place_of(value: Any, copies: Iterator[Tensor], is_listed: bool = False) -> Any:
    if isinstance(value, (list, tuple)):
        return [_in_place_of(item, copies, is_listed=True) for item in value]
    if not isinstance(value, Tensor):
        return value
    copy = next(copies).expand(value.shape)
    if is_listed and value.dtype in (torch.bool, torch.uint8):
        return value  # a mask in a subscript has no stand-in, and the tracer knows its count
    return value.where(value == copy, copy) if value.requires_grad else copy


@functools.cache
def _parsed(text: str) -> _Check:
    *settings, (frames, modules) = json.loads(unquote(text))
    site = Traced(tuple(Frame(*frame) for frame in frames), tuple(map(tuple, modules)))
    return _Check(*settings, site)  # type: ignore[call-arg]


def _guard(tensors: list[Tensor], sizes: list[int], text: str) -> list[Tensor]:
    options, used = state.options, tensors
    # The compiler itself runs an op whose inputs are constants.
    if options is not None and not options.keep_compiled and not edits_being_made():
        used = already_checked(_used, _parsed(text), tensors, sizes)
    copies = _allocate(tensors)
    for copy, t in zip(copies, used, strict=False):
        copy.copy_(t if t.shape == copy.shape else t[tuple(map(slice, copy.shape))])
    return copies


def _allocate(tensors: list[Tensor], *_: Any) -> list[Tensor]:
    # The last is of no use, but Inductor's C++ wrapper crashes on a list of one tensor.
    return [*map(torch.empty_like, tensors), tensors[0].new_empty(0)]


def _used(check: _Check, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    overload, remaining = overloads()[check.overload], (iter(tensors), iter(sizes))
    given = {at: filled_in(outline, *remaining) for at, outline in check.arguments}
    call, row = Call(overload.op, overload.waits), overload.row
    call.is_shard = check.is_shard
    try:
        with torch.set_grad_enabled(check.is_grad_enabled):
            stand_ins = row.rule.check(call, *positional(given), **keywords(given))
    except GuardError as error:
        if row.cpu_error is RuntimeError or not tensors[0].is_cpu:
            raise
        raise also(CompiledGuardError, error) from error.__cause__
    read = [value for at, value in {**given, **(stand_ins or {})}.items() if at in row.rule.reads]
    listed = (value if isinstance(value, list) else [value] for value in read)
    return [t for values in listed for t in values if isinstance(t, Tensor)]


graph_runners[id(_used.__code__)] = lambda frame: frame.f_locals["check"].site
_guard_op = define_op(
    "guard(Tensor[] tensors, SymInt[] sizes, str check) -> Tensor[]",
    _guard,
    fake=_allocate,
    raises=False,  # or the backward graph would keep it too. It lives as long as its consumer.
)
