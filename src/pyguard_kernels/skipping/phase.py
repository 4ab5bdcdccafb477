"""Tells training from evaluation and data loading, where no step would follow to be dropped."""

import os
import sys
import threading
import weakref
from types import FrameType

import torch
from torch.nn import Module

from pyguard_kernels.runtime import torch_private

_LOADERS = os.path.dirname(torch.utils.data.__file__) + os.sep


def is_model(called: Module | None) -> bool:
    """None stands for a compiled graph."""
    return called is None or next(called.parameters(), None) is not None


class Phase(threading.local):
    """Judged by how the thread last called a model. A loss module has no parameters, and no say."""

    def __init__(self) -> None:
        self._trained: weakref.WeakSet[Module] = weakref.WeakSet()
        self._assisting: weakref.WeakSet[Module] = weakref.WeakSet()
        self._has_trained = self._is_evaluating = False
        self._evaluated: weakref.WeakSet[Module] = weakref.WeakSet()

    def saw_call(self, model: Module | None) -> None:
        if not is_model(model):
            return
        models = [] if model is None else [model]
        if torch.is_grad_enabled():
            self._trained.update(models)
            self._assisting.clear()
            self._has_trained, self._is_evaluating = True, False
        elif model is not None and self._may_assist(model):
            self._assisting.add(model)
        else:
            self._is_evaluating, self._evaluated = True, weakref.WeakSet(models)

    def _may_assist(self, model: Module) -> bool:
        """A teacher or a frozen encoder runs without gradients, once for each training batch."""
        is_known = model in self._trained or model in self._assisting
        return not is_known and any(each.training for each in self._trained)

    def is_training(self) -> bool:
        if torch_private.current_graph_task() >= 0:
            return True
        if torch.is_inference_mode_enabled() or _is_loading_data():
            return False
        if self._is_evaluating:
            return torch.is_grad_enabled() and all(each.training for each in self._evaluated)
        if torch.is_grad_enabled() or torch_private.is_inside_custom_function():
            return True
        return self._has_trained


def _is_loading_data() -> bool:
    """A loader may read ahead, so the batch that failed is not the one being trained on."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and not frame.f_code.co_filename.startswith(_LOADERS):
        frame = frame.f_back
    return frame is not None
