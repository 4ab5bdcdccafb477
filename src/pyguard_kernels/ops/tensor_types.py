"""Runs a loss on the plain data of tensor subclasses, and gives it the type that torch would."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, has_torch_function_variadic

from pyguard_kernels.runtime import kinds, shards

T = TypeVar("T")
Loss = Callable[..., Tensor]


def can_unwrap(*operands: Any) -> bool:
    """Whether `on_plain_data` has anything to do for these operands, which may be None."""
    for t in operands:
        if t is not None and type(t) is not Tensor:
            break
    else:
        return False
    tensors = [t for t in operands if t is not None]
    if all(map(shards.is_replicated, tensors)):
        return all(t.device_mesh == tensors[0].device_mesh for t in tensors)
    return (
        not torch.compiler.is_dynamo_compiling()
        and has_torch_function_variadic(*tensors)
        and any(map(_is_subclass_with_data, tensors))
    )


def on_plain_data(ours: Loss, torchs: Loss, input: Any, target: Any, **options: Any) -> Tensor:
    """`ours(input, target, **options)`, where `torchs` is the function that it stands for."""
    has_subclass = any(map(_is_subclass_with_data, (input, target, *options.values())))
    unwrap = _plain if has_subclass else shards.local
    loss = ours(unwrap(input), unwrap(target), **{k: unwrap(v) for k, v in options.items()})
    if not has_subclass:
        return shards.replicated_beside(loss, input)  # type: ignore[no-any-return]
    with _Answered(ours, torchs, {"input": input, "target": target, **options}, loss):
        return torchs(input, target, **options)


def on_plain_operands(function: Callable[..., T], input: Any, *arguments: Any) -> T:
    """For a function that torch has no twin of. Its results are plain, or replicated DTensors."""
    has_subclass = any(map(_is_subclass_with_data, (input, *arguments)))
    results: Any = function(*map(_plain if has_subclass else shards.local, (input, *arguments)))
    replicate = partial(shards.replicated_beside, t=input)
    placed: Any = (
        replicate(results) if isinstance(results, Tensor) else tuple(map(replicate, results))
    )
    return cast(T, placed)


def _is_subclass_with_data(t: object) -> bool:
    is_subclass = isinstance(t, Tensor) and type(t) not in (Tensor, torch.nn.Parameter)
    return is_subclass and not kinds.is_wrapper(t)  # type: ignore[arg-type]


def _plain(t: Any) -> Any:
    return Tensor.as_subclass(t, Tensor) if _is_subclass_with_data(t) else t


class _Answered(TorchFunctionMode):
    """Lets a subclass see torch's own function, and answers when it passes the call on.

    Subclasses choose their result's type and metadata by that function, and some replace it.
    """

    def __init__(self, ours: Loss, torchs: Loss, arguments: dict[str, Any], loss: Tensor) -> None:
        self._ours, self._torchs, self._arguments, self._loss = ours, torchs, arguments, loss
        self._has_offered = False

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is not self._torchs:
            return func(*args, **kwargs)
        if types and not self._has_offered:
            self._has_offered = True
            return NotImplemented
        passed = {"input": args[0], "target": args[1], **kwargs}
        if all(value is self._arguments.get(name) for name, value in passed.items()):
            return self._loss
        return self._ours(*args, **kwargs)
