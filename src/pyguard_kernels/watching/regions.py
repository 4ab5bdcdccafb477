"""Sees a model that a compiled function calls, where no Python call of a module is left to see.

The graph is made to return the outputs of its outermost modules too, and is then watched as one
module. A check after every module inside would undo the fusion that it was compiled for.
"""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn import Module

from pyguard_kernels.runtime import kinds

# Dynamo names an input after its source: L_model_modules_head_parameters_weight_.
_STATE = re.compile(r"(?:_modules_(.*))?_(parameters|buffers)_(.*)_$")


@dataclass
class Inlined:
    """One outermost call of a module."""

    kind: type
    inputs: set[int] = field(default_factory=set)  # those of the graph's that it uses
    outputs: list[Node] = field(default_factory=list)


class Region(Module):
    """One run of a graph, in the form of a module. A subclass is named for what the graph calls."""

    def __init__(self, names: list[str], inputs: Sequence[Any]) -> None:
        super().__init__()
        self.data: list[Any] = []
        self.state: dict[str, list[tuple[str, Tensor]]] = {"parameters": [], "buffers": []}
        for name, value in zip(names, inputs, strict=True):
            if found := _STATE.search(name):
                path = [*(found[1].split("_modules_") if found[1] else ()), found[3]]
                self.state[found[2]].append((".".join(path), value))
            elif isinstance(value, Tensor):
                self.data.append(value)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        return iter(self.state["parameters"])

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        return iter(self.state["buffers"])


# (the graph's outermost calls, its inputs) -> which of those calls are watched
Choose = Callable[[list[Inlined], Sequence[Any]], list[Inlined]]
# (region, a function that gives (the graph's outputs, the modules' outputs)) -> the graph's outputs
Run = Callable[[Region, Callable[[], tuple[Any, Any]]], Any]


def watched_graph(graph: GraphModule, backend: Callable[[], Any], choose: Choose, run: Run) -> Any:
    calls = _outermost_calls(graph)
    if not calls:
        return backend()
    names = [str(node.target) for node in graph.graph.find_nodes(op="placeholder")]
    shown = [node for call in calls for node in call.outputs]
    _also_return(graph, shown)
    compiled = backend()

    def watched(*inputs: Any) -> Any:
        chosen = choose(calls, inputs)

        def outputs() -> tuple[Any, Any]:
            results = compiled(*inputs)
            own = len(results) - len(shown)
            values = dict(zip(shown, results[own:], strict=True))
            seen = [values[node] for call in chosen for node in call.outputs]
            return results[:own], seen[0] if len(seen) == 1 else seen

        if not chosen:
            return outputs()[0]
        called = " and ".join(dict.fromkeys(call.kind.__name__ for call in chosen))
        return run(_region_class(called)(names, inputs), outputs)

    return watched


@functools.cache
def _region_class(called: str) -> type[Region]:
    return type(f"compiled {called}", (Region,), {})


def _outermost_calls(graph: GraphModule) -> list[Inlined]:
    def call_of(node: Node) -> str | None:
        return next(iter(node.meta.get("nn_module_stack", ())), None)

    places = {node: at for at, node in enumerate(graph.graph.find_nodes(op="placeholder"))}
    calls: dict[str, Inlined] = {}
    for node in graph.graph.nodes:
        if node.op.startswith("call_") and (key := call_of(node)) is not None:
            call = calls.setdefault(key, Inlined(node.meta["nn_module_stack"][key][1]))
            call.inputs.update(places[given] for given in node.all_input_nodes if given in places)
            value = node.meta.get("example_value")
            leaves = any(user.op == "output" or call_of(user) != key for user in node.users)
            if leaves and isinstance(value, Tensor) and value.dtype in kinds.FLOATS:
                call.outputs.append(node)
    return list(calls.values())


def _also_return(graph: GraphModule, nodes: list[Node]) -> None:
    """Copies, since the graph may go on to write into a module's output."""
    copies = []
    for node in nodes:
        copy, value = node, node.meta["example_value"]
        for method in ("detach", "clone"):
            with graph.graph.inserting_after(copy):
                copy = graph.graph.call_method(method, (copy,))
            copy.meta["example_value"] = value = getattr(value, method)()
        copies.append(copy)
    output = graph.graph.output_node()
    output.args = ((*output.args[0], *copies),)  # type: ignore[misc]
    graph.recompile()
