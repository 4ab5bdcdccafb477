"""Runs backward passes on another thread, as autograd does for CUDA tensors."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.autograd.graph import _engine_run_backward

from pyguard_kernels.runtime import torch_private
from tests import emulator

_NAME = "emulated-device"
_device_thread = ThreadPoolExecutor(1, _NAME)


def _has_thread_state():
    """Autograd hands these to its thread in C++, which Python has no way to do."""
    return (
        torch_private.dispatch_mode_count()
        or torch_private.is_function_mode_active()
        or torch_private.are_transforms_active()
        or torch_private.has_saved_tensor_hooks()
        or torch._C._vmapmode_increment_nesting() + torch._C._vmapmode_decrement_nesting() > 1
        or torch.is_autocast_enabled("cpu")
        or torch.is_inference_mode_enabled()
        or not torch.autograd.is_multithreading_enabled()
    )


def run_backward_on_device_thread(*args, **kwargs):
    if threading.current_thread().name.startswith(_NAME) or _has_thread_state():
        return _engine_run_backward(*args, **kwargs)
    controls = emulator.modules()[1]
    _device_thread.submit(controls.use, *controls.in_use())
    return _device_thread.submit(_engine_run_backward, *args, **kwargs).result()
