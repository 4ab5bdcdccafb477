"""Where each node of one of Dynamo's graphs was written."""

import re
import weakref
from collections.abc import Iterator
from types import FrameType

from torch.fx import GraphModule, Interpreter, Node
from torch.fx.traceback import get_current_meta

from pyguard_kernels.diagnosis.evidence import Frame
from pyguard_kernels.runtime import torch_private
from pyguard_kernels.runtime.site import Traced, graph_runners

_KEY = "pyguard_site"
_FRAME = re.compile(r'File "(.*)", line (\d+), in (.*)')
# A module's source reads like L['self']._modules['blocks'][0].norm, or has getattr(..., '0') in it.
_PLUMBING = re.compile(r"\b[LG]\[|getattr\(|\._modules\b|\._orig_mod\b")
# These lower their functions into the middle of one kernel, where no other op can run.
_FUSED_OPS = ("flex_attention", "associative_scan", "foreach_map", "invoke_quant")


def mark(graph: GraphModule) -> list[Traced]:
    """Notes its site on every node before which a check could run, and returns the sites."""
    nodes = list(_checkable(graph))
    for node in nodes:
        node.meta[_KEY] = site_of(node)
    return [node.meta[_KEY] for node in nodes]


def site_being_traced() -> Traced | None:
    return get_current_meta().get(_KEY)


def site_of(node: Node) -> Traced:
    found = reversed(_FRAME.findall(node.meta.get("stack_trace") or ""))
    calls = node.meta.get("nn_module_stack", {}).values()
    return Traced(
        tuple(Frame(path, int(line), function, "") for path, line, function in found),
        tuple((_dotted(source), getattr(kind, "__name__", str(kind))) for source, kind in calls),
    )


def _dotted(source: str) -> str:
    return ".".join(re.findall(r"\w+", _PLUMBING.sub(" ", source)))


def _checkable(graph: GraphModule) -> Iterator[Node]:
    for node in graph.graph.nodes:
        if node.op == "get_attr":
            part = getattr(graph, str(node.target), None)
            if isinstance(part, GraphModule) and not any(map(_is_fused, node.users)):
                yield from _checkable(part)
        elif node.op.startswith("call_") and not _is_fused(node):
            yield node


def _is_fused(node: Node) -> bool:
    return getattr(node.target, "__name__", "").startswith(_FUSED_OPS)


def follow_when_run(graph: GraphModule) -> None:
    """A backend such as "eager" runs the graph as it is, so its ops meet the eager rules."""
    for part in graph.modules():
        if isinstance(part, GraphModule):
            _follow(part)


def _follow(graph: GraphModule) -> None:
    lines = {line: node.meta.get(_KEY) for line, node in torch_private.nodes_by_line(graph).items()}
    code = graph.forward.__code__
    graph_runners[id(code)] = lambda frame: lines.get(frame.f_lineno)
    weakref.finalize(code, graph_runners.pop, id(code), None)


def _interpreted(frame: FrameType) -> Traced | None:
    site: Traced | None = frame.f_locals["n"].meta.get(_KEY)
    return site


graph_runners[id(Interpreter.run_node.__code__)] = _interpreted
