"""Sorts everything that is not a plain eager tensor, in one place."""

import sys
import warnings
from typing import Any

import torch

from pyguard_kernels.runtime import backend, torch_private

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (
    torch.bool,
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    *(torch.int8, torch.int16, torch.int32, torch.int64),
)

_NATIVE_DEVICES = (
    ("cpu", "cuda") if backend.native.cuda_version and not torch.version.hip else ("cpu",)
)
_warned_unserved = False


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def is_array(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, (numpy.ndarray, numpy.generic))


def require_tensor(value: Any, op: str, name: str, arrays: bool = False) -> None:
    """Raises TypeError for anything that is not a dense tensor of real numbers."""
    if arrays and not isinstance(value, torch.Tensor) and is_array(value):
        if not torch.compiler.is_dynamo_compiling() and (
            value.dtype.kind not in "biuf" or value.dtype.itemsize > 8
        ):
            raise TypeError(f"{op}: {name} has dtype {value.dtype}, which cannot be checked")
    elif not isinstance(value, torch.Tensor):
        wanted = "a tensor or a NumPy array" if arrays else "a tensor"
        raise TypeError(f"{op}: {name} must be {wanted}, not {type(value).__name__}")
    elif value.is_nested or value.layout != torch.strided:
        layout = "nested" if value.is_nested else dtype_name(value.layout)
        raise TypeError(f"{op}: {name} must be a dense tensor, not a {layout} one")
    elif value.dtype not in FLOATS and value.dtype not in INTEGERS:
        raise TypeError(
            f"{op}: {name} has dtype {dtype_name(value.dtype)}, which cannot be checked"
        )


def is_tracing() -> bool:
    """Whether ops are being recorded, so that a direct native call would be left out."""
    return (
        torch.compiler.is_dynamo_compiling()
        or torch_private.is_jit_tracing()
        or torch_private.is_proxy_tracing()
    )


def is_capturing() -> bool:
    """Whether launches are being recorded in a CUDA graph, so that nothing may wait."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return True
    return backend.native.is_capturing()


def size_of(t: torch.Tensor, dim: int) -> int:
    size: Any = t.shape[dim]
    return int(size) if type(size) is torch.Tensor else size  # as it is under torch.jit.trace


def describe_size(template: str, size: Any) -> str:
    """The size in words, except while compiling, where that would tie the graph to it."""
    return (
        ""
        if torch.compiler.is_dynamo_compiling() or type(size) is not int
        else template.format(size)
    )


def has_kernels(device_type: str) -> bool:
    return device_type in _NATIVE_DEVICES


def is_dtensor(t: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(t, module.DTensor)


def is_wrapper(t: torch.Tensor) -> bool:
    """A fake, functional or other tensor whose values only the dispatcher can reach."""
    return type(t).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def beneath_transforms(t: torch.Tensor) -> torch.Tensor:
    """The data under `torch.func`'s wrappers, with `vmap`'s dimensions first."""
    batch_dims = []
    while unwrapped := torch_private.unwrap_transform(t):
        t, batch_dim = unwrapped
        if batch_dim is not None:
            batch_dims.append(batch_dim)
    if batch_dims:
        remaining = list(range(t.dim()))
        leading = [remaining.pop(dim) for dim in reversed(batch_dims)]
        with torch_private.no_transforms():
            t = t.permute(leading + remaining)
    return t


def readable_copy(t: Any) -> Any:
    """A dense copy in host memory, for what the kernels cannot read in place."""
    if not isinstance(t, torch.Tensor):
        return t.astype(t.dtype.newbyteorder("="), order="C")
    if t.device.type == "cuda" and torch.version.hip is None:
        warn_unserved("this build has no CUDA kernels")
    with torch_private.no_transforms(), torch_private.no_torch_function():
        return torch.empty(t.shape, dtype=t.dtype, device="cpu").copy_(t.detach())


def warn_unserved(reason: str) -> None:
    global _warned_unserved
    if not _warned_unserved:
        _warned_unserved = True
        warnings.warn(
            f"pyguard_kernels checks CUDA tensors on a CPU copy, which is slow: {reason}. In its "
            "source folder, rebuild with: PYGUARD_CUDA=1 pip install --force-reinstall --no-deps .",
            RuntimeWarning,
            stacklevel=2,
        )
