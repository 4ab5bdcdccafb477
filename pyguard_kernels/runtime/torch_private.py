"""Every private name of torch that the package uses. No other module may spell one.

Each name here has a test of the same name in tests/runtime/test_torch_private.py. Plain aliases
cost nothing and Dynamo knows them by identity. Importing this module must not import the compiler,
so whatever lives in `torch._dynamo` or `torch._inductor` is imported inside a function.
"""

from collections.abc import Callable
from operator import attrgetter, methodcaller
from types import CodeType
from typing import Any

import torch
from torch import _compile
from torch.autograd import forward_ad, graph
from torch.nn import Module

# What can come between a call and its kernel. csrc/python/tensors.cpp asks the same four.
dispatch_mode_count = torch._C._len_torch_dispatch_stack
is_function_mode_active = torch._C._is_torch_function_mode_enabled
is_jit_tracing = torch._C._is_tracing
are_transforms_active = torch._C._are_functorch_transforms_active

# Blocks in which one of torch's layers is off.
no_torch_function = torch._C.DisableTorchFunction
no_transforms = torch._C._DisableFuncTorch


def is_proxy_tracing() -> bool:
    """Whether `make_fx`, and so `torch.export` or AOTAutograd, is recording ops."""
    proxy = torch._C._TorchDispatchModeKey.PROXY
    return (
        torch._C._get_dispatch_mode(proxy) is not None
        or torch._ops._get_dispatch_mode_pre_dispatch(proxy) is not None
    )


# Tensors.
version_of = attrgetter("_version")
base_of = attrgetter("_base")
broadcast_sizes = torch._C._infer_size
is_batched_by_autograd = torch._C._functorch.is_legacy_batchedtensor


def unwrap_transform(t: torch.Tensor) -> tuple[torch.Tensor, int | None] | None:
    """What one `torch.func` wrapper holds and, for `vmap`, its dimension; None if `t` is bare."""
    functorch = torch._C._functorch
    if not functorch.is_functorch_wrapped_tensor(t):
        return None
    if torch._is_functional_tensor(t):
        torch._sync(t)  # type: ignore[attr-defined]
    dim = functorch.maybe_get_bdim(t) if functorch.is_batchedtensor(t) else None
    return functorch.get_unwrapped(t), dim


def allow_one_more_reduction(placement: Any) -> None:
    """The placement of a lookup in a sharded table holds a mask, which a reduction uses up."""
    if (mask := getattr(placement, "mask_buffer", None)) is not None and mask.data is not None:
        mask.materialize_mask(mask.data)


# Autograd.
current_graph_task = torch._C._current_graph_task_id  # -1 outside a backward pass
next_node_number = torch._C._autograd._get_sequence_nr
number_of_node = methodcaller("_sequence_nr")
ENGINE_CODE = graph._engine_run_backward.__code__


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


# The dispatcher.
has_own_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
has_any_kernel = torch._C._dispatch_has_computed_kernel_for_dispatch_key
schema_of = torch._C._get_schema

# Modules.
MODULE_CALL = "_call_impl"  # the method that runs a module's hooks and its forward
MODULE_CALL_CODE = Module._wrapped_call_impl.__code__
legacy_reduction = torch.nn._reduction.legacy_get_string


def is_replica(module: Module) -> bool:
    """Whether `DataParallel` made it."""
    return "_is_replica" in vars(module)


def uncompiled(module: Module) -> Module:
    """What `torch.compile` wrapped, or the module itself."""
    return getattr(module, "_orig_mod", module)


# The compiler. Unlike `torch.compiler.disable`, `untraced` imports it only on the first call.
untraced: Callable[[Callable[..., Any]], Callable[..., Any]] = _compile._disable_dynamo


def never_compile(code: CodeType) -> None:
    """`torch.compiler.disable` without the cost of its wrapper."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))


# Devices and scalers.
def has_cuda_context(device: int) -> bool:
    return bool(torch._C._cuda_hasPrimaryContext(device))  # type: ignore[attr-defined]


def is_mid_step(scaler: torch.amp.GradScaler) -> bool:
    """Whether an enabled scaler has unscaled or stepped since its last `update`."""
    return bool(scaler._per_optimizer_states)
