"""Checks each gradient where it leaves the code of one module.

The hooks are on the nodes of the autograd graph, and go with it. A hook on a tensor would see only
the sum of what its users send back, and could not say which of them sent the NaN.
"""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from pyguard_kernels.diagnosis.evidence import Facts, Rule, Where
from pyguard_kernels.diagnosis.origins import explain_arriving_gradient, explain_gradient
from pyguard_kernels.diagnosis.report import Report
from pyguard_kernels.runtime import torch_private
from pyguard_kernels.runtime.dispatch import enforce
from pyguard_kernels.runtime.failures import explained
from pyguard_kernels.runtime.hooks.scalers import overflow_is_expected
from pyguard_kernels.runtime.site import module_path
from pyguard_kernels.watching.forward import IS_FINITE, SELECTING, Forward, Pass, floats_in, held_by

# These pass a gradient on with its values unchanged. Looking through them saves most hooks.
_RESHAPES = {f"{op}Backward0" for op in ("T", "Transpose", "Permute", "View", "UnsafeView")}


class _Edge(NamedTuple):
    """Where a gradient crosses the border of `module`."""

    module: Module
    leaf: Tensor | None = None  # the parameter or other leaf that it is for
    is_reshaped: bool = False
    output: str = ""  # for one that comes in from the loss

    def name(self) -> str:
        parameters = (name for name, p in self.module.named_parameters() if p is self.leaf)
        return "view_of_" * self.is_reshaped + f"{self.output or next(parameters, 'input')}.grad"


class _Backward(Pass):
    def __init__(self, forward: Forward, is_watched: Callable[[], bool]) -> None:
        super().__init__(forward.model)
        self._is_watched = is_watched
        self._forward = forward

    def check(self, edges: list[tuple[int, _Edge]], gradients: Any, _: Any = None) -> None:
        if is_dynamo_compiling():  # compiled autograd traces the hooks
            return _untraced_check(self, edges, gradients)
        if self.is_over or not self._is_watched():
            return
        for index, edge in edges:
            if floats_in(gradients[index], "", []):
                enforce(gradients[index], explained(IS_FINITE, partial(self._explain, edge)))

    def _explain(self, edge: _Edge, rule: Rule, facts: Facts, where: Where) -> Report | None:
        if self.follows_a_failure() or self._forward.is_over or overflow_is_expected():
            self.is_over = True
            return None
        module, name = edge.module, edge.name()
        if not facts.nan:
            self.note_inf(module, name, facts)
            return None
        self.is_over = True
        where = replace(where, module=module_path(self.model, module))
        earlier_inf = self.first_inf or self._forward.first_inf
        if edge.output:
            return explain_arriving_gradient(name, facts, earlier_inf, where)
        held = held_by(
            module, self._forward.bad_inputs_of(module), id(module) in self._forward.compiled
        )
        return explain_gradient(name, facts, held, earlier_inf, where)


_untraced_check: Callable[..., None] = torch_private.untraced(_Backward.check)
torch_private.never_compile(_Backward.check.__code__)  # a compiled function may call backward


def watch_gradients(
    forward: Forward, outermost: Module, output: Any, is_watched: Callable[[], bool]
) -> None:
    starts, owners = forward.starts, forward.owners

    def owner_of(node: Any) -> Module | None:
        # A node from before the pass gets index -1, and so the last owner, which is None too.
        return owners[bisect_right(starts, torch_private.number_of_node(node)) - 1]

    backward = _Backward(forward, is_watched)
    seen, unvisited = set(), []

    def reach(node: Any) -> tuple[Any, Module | None]:
        """The first node from here on that computes anything, and its owner."""
        while type(node).__name__ in _RESHAPES:
            node = node.next_functions[0][0]
        owner = owner_of(node)
        if owner is not None and node not in seen:
            seen.add(node)
            unvisited.append((node, owner))
        return node, owner

    for name, t in floats_in(output, "output", []):
        if (node := t.grad_fn) is not None and owner_of(node) is not None:
            arriving = [(t.output_nr, _Edge(outermost, output=name))]
            node.register_prehook(partial(backward.check, arriving))
            reach(node)
    while unvisited:
        node, module = unvisited.pop()
        edges = []
        for index, (earlier, _) in enumerate(node.next_functions):
            if earlier is not None:
                reached, owner = reach(earlier)
                if owner is not module:
                    leaf = getattr(reached, "variable", None) if owner is None else None
                    edges.append((index, _Edge(module, leaf, reached is not earlier)))
        if edges and type(module) not in SELECTING:
            node.register_hook(partial(backward.check, edges))
