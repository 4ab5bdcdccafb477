"""The `watch` blocks that are open, and what each of them covers."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import Module

from pyguard_kernels.runtime import torch_private
from pyguard_kernels.watching.regions import Inlined


class Watch:
    def __init__(self, model: Module | None, keep_compiled: bool) -> None:
        self.model, self.keep_compiled = model, keep_compiled
        self.parts = {id(part): part for part in model.modules()} if model is not None else {}

    @functools.cached_property
    def _parameters_by_id(self) -> dict[int, Tensor]:
        return {id(t): t for part in self.parts.values() for t in part.parameters(recurse=False)}

    def model_of(self, module: Module) -> Module | None:
        """The model to name `module` in, if it is watched."""
        if id(module) in self.parts:
            return self.model
        is_replica = torch_private.is_replica(module) and self._has(type(module))
        return module if self.model is None or is_replica else None

    def owns(self, parameter: Tensor) -> bool:
        return self.model is None or id(parameter) in self._parameters_by_id

    def covers(self, call: Inlined, inputs: Sequence[Any]) -> bool:
        """A graph knows only a module's class and the tensors that it uses."""
        if self.keep_compiled or self.model is None:
            return not self.keep_compiled
        if not self._parameters_by_id:
            return self._has(call.kind)
        return any(id(inputs[place]) in self._parameters_by_id for place in call.inputs)

    def _has(self, kind: type) -> bool:
        return any(type(part) is kind for part in self.parts.values())


class _Progress(threading.local):
    blocks = 0  # that this thread has open
    is_stepping = False  # so the mode is off: it would see hundreds of small ops
    has_called_model = False  # since the last backward pass


progress = _Progress()
watches: list[Watch] = []
