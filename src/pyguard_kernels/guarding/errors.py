"""The errors that only the guard raises: those that stand in for torch's, and a dead context."""

from collections.abc import Callable
from typing import Any

import torch

from pyguard_kernels.diagnosis.report import GuardError
from pyguard_kernels.runtime import torch_private


class _NoRuntimeError(type):
    """`except` goes by the method resolution order, so this decides which handlers match."""

    def mro(cls) -> list[type]:
        return [base for base in super().mro() if base is not RuntimeError]


class IndexGuardError(GuardError, IndexError, metaclass=_NoRuntimeError):
    """For a CPU op that raises IndexError, so that the program's own handlers still work.

    Like torch's error, and unlike other `GuardError`s, it passes `except RuntimeError` by.
    """


class ValueGuardError(GuardError, ValueError, metaclass=_NoRuntimeError):
    """Likewise for ValueError."""


class CompiledGuardError(GuardError, IndexError):
    """For such an op in a compiled graph, where it is the backend that chooses between the two."""


class NotImplementedGuardError(GuardError, NotImplementedError):
    """Likewise for NotImplementedError, which is torch's word for an unsupported dtype."""


_ALSO: dict[type, type[GuardError]] = {
    IndexError: IndexGuardError,
    ValueError: ValueGuardError,
    NotImplementedError: NotImplementedGuardError,
    CompiledGuardError: CompiledGuardError,
}

# CUDA's words for the errors after which every later call fails.
_FATAL = (
    "device-side assert",
    "illegal memory access",
    "illegal instruction",
    "misaligned address",
    "unspecified launch failure",
)


def also(kind: type, error: GuardError) -> GuardError:
    """`error`, as an instance of `kind` too."""
    both = _ALSO.get(kind, GuardError)(str(error), error.report)
    both.__cause__ = error.__cause__
    both.__suppress_context__ = True
    return both


def class_raised_by(
    kernel: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any], in_place: bool
) -> type:
    """Asks a CPU kernel that is sure to refuse the call. It may write first, so it gets copies."""
    first = args[0].clone() if in_place else args[0]
    try:
        kernel(first, *args[1:], **{name: _copy(value) for name, value in options.items()})
    except IndexError:
        return IndexError
    except RuntimeError:
        pass
    return RuntimeError


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value


def raise_if_context_is_dead(error: RuntimeError, op: str) -> None:
    cause = next((words for words in _FATAL if words in str(error)), None)
    if cause and not isinstance(error, GuardError):
        raise GuardError(
            f"{op}: the CUDA context was already dead ({cause}), so nothing can be checked\n"
            "  help: an earlier op killed it, and no CUDA call can work again in this process.\n"
            "        Restart the process or the notebook's kernel, and turn the guard on before\n"
            "        the first CUDA op."
        ) from error


def require_live_context() -> None:
    """Asks CUDA for its state, without waiting and without creating a context."""
    cuda = torch.cuda
    if not cuda.is_initialized():
        return
    if not torch_private.has_cuda_context(cuda.current_device()):
        return
    try:
        if not cuda.is_current_stream_capturing():
            cuda.current_stream().query()
    except RuntimeError as error:
        raise_if_context_is_dead(error, "guard")
        raise
