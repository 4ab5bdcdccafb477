"""One call of a guarded op on tensors that stand for others: traced ones, and DTensors."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from pyguard_kernels.diagnosis.report import GuardError
from pyguard_kernels.guarding import state
from pyguard_kernels.guarding.call import Call
from pyguard_kernels.guarding.compiled.graph_op import checked_copies
from pyguard_kernels.guarding.compiled.tracing import site_to_check, traced_call
from pyguard_kernels.guarding.errors import also
from pyguard_kernels.guarding.readable import is_readable
from pyguard_kernels.guarding.running import Arguments, Overload, by_place, positional, run_with
from pyguard_kernels.runtime import kinds, shards, torch_private
from pyguard_kernels.runtime.site import Traced

Kernel = Callable[..., Any]
Handler = Callable[[Kernel], Any]  # checks the call, runs torch's kernel and returns its result


def handler_of(
    overload: Overload, args: tuple[Any, ...], options: dict[str, Any]
) -> Handler | None:
    """None leaves the call to torch. The ops that it comes down to are then checked instead."""
    if (site := site_to_check()) is not None:
        return _traced(overload, args, options, site)
    if overload.row.is_sharded and any(map(kinds.is_dtensor, args)) and not options:
        return _eager(overload, args)
    return None


def _traced(
    overload: Overload, args: tuple[Any, ...], options: dict[str, Any], site: Traced
) -> Handler | None:
    rule, tensors = overload.row.rule, list(_tensors([*args, *options.values()]))
    if not all(map(_is_dense, tensors)) or not rule.applies(*args, **options):
        return None
    given = by_place(args, overload.as_written(args, options))
    read = list(_tensors(given.get(at) for at in rule.reads))
    if not all(_can_be_read(overload, t) for t in read):
        return None
    if not any(map(kinds.is_dtensor, tensors)):
        return lambda kernel: traced_call(overload, kernel, given, options, site)

    def handle(kernel: Kernel) -> Any:
        local = {at: _each(shards.local, given[at]) for at in rule.reads if at in given}
        is_shard = any(map(_is_shard, read))
        copies = checked_copies(overload, {**given, **local}, is_shard, site)
        return _run_placed(kernel, given, options, copies)

    return handle


def _eager(overload: Overload, args: tuple[Any, ...]) -> Handler | None:
    """Each rank holds its own ids to the whole table's size, and talks to no other rank."""
    options, (place,) = state.options, overload.row.rule.reads
    if options is None or kinds.is_tracing() or state.is_left_alone(options):
        return None
    given = by_place(args, {})
    ids = given[place]
    if _is_partial(ids) or not overload.row.rule.applies(*args):
        return None
    own = shards.local(ids)
    own = own.clone() if kinds.is_wrapper(own) else own  # that waits for a collective's result
    if not is_readable(own):
        return None

    def handle(kernel: Kernel) -> Any:
        call = Call(overload.op, overload.waits)
        call.is_shard = _is_shard(ids)
        try:
            stand_ins = overload.row.rule.check(call, *positional({**given, place: own}))
        except GuardError as error:
            if overload.row.cpu_error is RuntimeError or not own.is_cpu:
                raise
            raise also(IndexError, error) from error.__cause__
        return _run_placed(kernel, given, {}, stand_ins or {})

    return handle


def _run_placed(kernel: Kernel, given: Arguments, options: dict[str, Any], local: Arguments) -> Any:
    placed = {at: _each(shards.placed_like, piece, given[at]) for at, piece in local.items()}
    return run_with(kernel, {**given, **placed}, options)


def _each(function: Callable[..., Any], *values: Any) -> Any:
    return list(map(function, *values)) if isinstance(values[0], list) else function(*values)


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from _tensors(value)


def _is_dense(t: Tensor) -> bool:
    is_bare = torch_private.unwrap_transform(t) is None
    return is_bare and (t.is_cpu or t.is_cuda) and t.layout is torch.strided and not t.is_nested


def _can_be_read(overload: Overload, t: Tensor) -> bool:
    if not kinds.is_dtensor(t):
        return not hasattr(t, "__tensor_flatten__")  # such a subclass may refuse an unknown op
    row = overload.row
    takes_shards = row.rule.is_elementwise or row.loss == "by term"
    return not _is_partial(t) and (takes_shards or not _is_shard(t))


def _is_shard(t: Any) -> bool:
    return kinds.is_dtensor(t) and not shards.is_replicated(t)


def _is_partial(t: Any) -> bool:
    return kinds.is_dtensor(t) and any(placement.is_partial() for placement in t.placements)
