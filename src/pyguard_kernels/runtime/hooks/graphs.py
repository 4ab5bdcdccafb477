"""Sees the models that a compiled function calls, where no Python call of a module is left."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import GraphModule

from pyguard_kernels.runtime import torch_private
from pyguard_kernels.runtime.buffers import Buffer
from pyguard_kernels.runtime.hooks import modules
from pyguard_kernels.runtime.ledger import ledger


class _Instance:
    """One graph may serve many models. This stands for the graph together with one of them."""


@dataclass(frozen=True)
class CopyBuffers:
    """An edit that leaves the graph as it is, and looks at its inputs before each run."""

    def compile(self, graph: GraphModule, backend: Callable[[], Any]) -> Any:
        names = [str(node.target) for node in graph.graph.find_nodes(op="placeholder")]
        places = [place for place, name in enumerate(names) if torch_private.BUFFER_INPUT in name]
        compiled = backend()
        if not places and not any(torch_private.PARAMETER_INPUT in name for name in names):
            return compiled
        instances: dict[int, _Instance] = defaultdict(_Instance)

        def run(*inputs: Any) -> Any:
            held = [inputs[place] for place in places if isinstance(inputs[place], Tensor)]
            instance = instances[id(held[0]) if held else 0]
            modules.before_call(instance, lambda: map(Buffer, held))
            return compiled(*inputs)

        torch_private.never_compile(run.__code__)
        return run


def on_entering_compiled_code() -> CopyBuffers | None:
    is_seen = modules.is_inside_a_call() or torch_private.current_graph_task() >= 0
    return CopyBuffers() if not is_seen and ledger.may_compile_anew() else None
