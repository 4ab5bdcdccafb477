"""Which tensors the tools look at. They leave every traced or transformed program as it is."""

import torch

from pyguard_kernels.runtime import backend, kinds, torch_private


def is_readable(t: torch.Tensor) -> bool:
    """Whether `t` is dense data on the CPU or a CUDA device, in an eager call."""
    is_eager = backend.native.is_plain(t) or not (
        kinds.is_wrapper(t) or kinds.is_tracing() or torch_private.are_transforms_active()
    )
    return is_eager and (t.is_cpu or t.is_cuda) and t.layout is torch.strided and not t.is_nested
