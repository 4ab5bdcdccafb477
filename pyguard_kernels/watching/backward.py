"""Checks each gradient where it leaves the code of one module.

The hooks are on the nodes of the autograd graph, and go with it. A hook on a tensor would see only
the sum of what its users send back, and could not say which of them sent the NaN.
"""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import Module

from pyguard_kernels.diagnosis.evidence import Facts, Rule, Where
from pyguard_kernels.diagnosis.origins import explain_arriving_gradient, explain_gradient
from pyguard_kernels.diagnosis.report import Report
from pyguard_kernels.runtime.dispatch import verify
from pyguard_kernels.runtime.failures import explained
from pyguard_kernels.runtime.site import module_path
from pyguard_kernels.watching.forward import IS_FINITE, SELECTING, Forward, Pass, floats_in, held_by
from pyguard_kernels.watching.scalers import overflow_is_expected

_Edges = list[tuple[int, Tensor | None]]  # which of a node's gradients, and the leaf it is for


class _Backward(Pass):
    def __init__(self, forward: Forward, is_watched: Callable[[], bool]) -> None:
        super().__init__(forward.model)
        self._is_watched = is_watched
        self._forward = forward

    def leaving(self, module: Module, edges: _Edges, gradients: Any, _: Any) -> None:
        for index, leaf in edges:
            self._check(gradients[index], partial(self._explain, module, leaf, None))

    def arriving(self, module: Module, name: str, index: int, gradients: Any) -> None:
        self._check(gradients[index], partial(self._explain, module, None, name))

    def _check(self, gradient: Tensor | None, explain: Any) -> None:
        if not self.is_over and self._is_watched() and floats_in(gradient, "", []):
            verify(gradient, explained(IS_FINITE, explain))

    def _explain(
        self,
        module: Module,
        leaf: Tensor | None,
        output: str | None,
        rule: Rule,
        facts: Facts,
        where: Where,
    ) -> Report | None:
        if self.follows_a_failure() or self._forward.is_over or overflow_is_expected():
            self.is_over = True
            return None
        parameter = next((name for name, p in module.named_parameters() if p is leaf), None)
        name = f"{output or parameter or 'input'}.grad"
        if not facts.nan:
            self.note_inf(module, name, facts)
            return None
        self.is_over = True
        where = replace(where, module=module_path(self.model, module))
        earlier_inf = self.first_inf or self._forward.first_inf
        if output:
            return explain_arriving_gradient(name, facts, earlier_inf, where)
        held = held_by(module, self._forward.bad_inputs_of(module))
        return explain_gradient(name, facts, held, earlier_inf, where)


def watch_gradients(
    forward: Forward, outermost: Module, output: Any, is_watched: Callable[[], bool]
) -> None:
    starts, owners = forward.starts, forward.owners

    def owner_of(node: Any) -> Module | None:
        # A node from before the pass gets index -1, and so the last owner, which is None too.
        return owners[bisect_right(starts, node._sequence_nr()) - 1]

    backward = _Backward(forward, is_watched)
    seen, unvisited = set(), []
    for name, t in floats_in(output, "output", []):
        if (node := t.grad_fn) is not None and (owner := owner_of(node)) is not None:
            node.register_prehook(partial(backward.arriving, outermost, name, t.output_nr))
            if node not in seen:
                seen.add(node)
                unvisited.append((node, owner))
    while unvisited:
        node, module = unvisited.pop()
        edges: _Edges = []
        for index, (earlier, _) in enumerate(node.next_functions):
            if earlier is None:
                continue
            owner = owner_of(earlier)
            if owner is not module:
                edges.append(
                    (index, None if owner is not None else getattr(earlier, "variable", None))
                )
            if owner is not None and earlier not in seen:
                seen.add(earlier)
                unvisited.append((earlier, owner))
        if edges and type(module) not in SELECTING:
            node.register_hook(partial(backward.leaving, module, edges))
