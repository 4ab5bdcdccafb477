"""Checks what goes into and comes out of each module, during one call of the outermost."""

import math
import sys
import weakref
from collections import Counter
from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from pyguard_kernels.diagnosis.evidence import FINITE, RANGE, Facts, Rule, Where
from pyguard_kernels.diagnosis.origins import Held, Sighting, explain_output
from pyguard_kernels.diagnosis.report import Report
from pyguard_kernels.guarding.readable import is_readable
from pyguard_kernels.runtime import kinds, torch_private
from pyguard_kernels.runtime.dispatch import enforce
from pyguard_kernels.runtime.failures import Explained
from pyguard_kernels.runtime.pending import holds_failure_of
from pyguard_kernels.runtime.reading import examine
from pyguard_kernels.runtime.site import module_path

IS_FINITE = Rule(FINITE, 0, 0, None, "watch", "output")
_IS_FINITE_OR_MASKED = IS_FINITE._replace(test=RANGE, low=-math.inf, high=sys.float_info.max)

# Describing a tensor is far slower than passing it, so a -Inf that keeps coming is let through.
_MASK_AFTER = 3
_minus_infs: weakref.WeakKeyDictionary[Module, Counter[str]] = weakref.WeakKeyDictionary()
# These only select, forward and backward, so they cannot make a NaN and need no pass of their own.
SELECTING = (torch.nn.ReLU, torch.nn.ReLU6)
# Without this, a subclass such as MONAI's runs Python for every attribute that is read.
_as_plain_tensors = torch_private.no_torch_function


def floats_in(value: Any, name: str, found: list[tuple[str, Tensor]]) -> list[tuple[str, Tensor]]:
    """Appends the float tensors in `value`, each with a name such as "output[0]"."""
    if isinstance(value, Tensor):
        if value.dtype in kinds.FLOATS and is_readable(value):
            found.append((name, value))
    elif isinstance(value, (tuple, list)):
        for index, item in enumerate(value):
            floats_in(item, f"{name}[{index}]", found)
    elif value is None or isinstance(value, (int, float, str)):
        pass
    elif isinstance(value, Mapping):
        for key, item in value.items():
            floats_in(item, f"{name}[{key!r}]", found)
    elif is_dataclass(value) and not isinstance(value, type):
        for field in fields(value):
            floats_in(getattr(value, field.name, None), f"{name}.{field.name}", found)
    return found


class Pass:
    """What one forward or backward pass has shown. Verdicts arrive in the order of the checks."""

    def __init__(self, model: Module) -> None:
        self.model = model
        self.is_over = False  # the first NaN has been found, and the rest follow from it
        self.first_inf: Sighting | None = None
        self.compiled: set[int] = set()  # the ids of the modules that ran compiled code

    def follows_a_failure(self) -> bool:
        """A NaN spreads to later passes too, while its deferred report waits to be raised."""
        return self.is_over or holds_failure_of("watch")

    def note_inf(self, module: Module, name: str, facts: Facts) -> None:
        # A -Inf may be no more than a mask, so a later +Inf takes its place.
        if not self.first_inf or (facts.positive_inf and not self.first_inf.facts.positive_inf):
            self.first_inf = Sighting(module_path(self.model, module), name, facts)


class _Look(Explained):
    """One check of one tensor. It holds no tensor, so the verdict may come at any time."""

    forward: Pass
    module: Module
    label: str  # as in "output[0]"
    inputs: "list[tuple[str, _Look]] | None"  # for an output, the module's
    facts: Facts | None = None
    source: "_Look | None" = None  # the look that was taken instead, before a ReLU

    def explain(self, rule: Rule, facts: Facts, where: Where) -> Report | None:  # type: ignore[override]
        forward = self.forward
        self.facts = facts
        if forward.follows_a_failure():
            return None
        if not facts.nan:
            forward.note_inf(self.module, self.label, facts)
            if not facts.positive_inf:
                _minus_infs.setdefault(self.module, Counter())[self.label] += 1
        if not facts.nan or self.inputs is None:
            return None
        forward.is_over = True
        where = replace(where, module=module_path(forward.model, self.module))
        held = held_by(self.module, _bad(self.inputs), id(self.module) in forward.compiled)
        return explain_output(self.label, facts, held, forward.first_inf, where)


Looks = list[tuple[str, _Look]]


def _bad(inputs: Looks) -> list[tuple[str, Facts]]:
    taken = [
        (f"{name} before its ReLU", look.source) if look.source else (name, look)
        for name, look in inputs
    ]
    return [(name, look.facts) for name, look in taken if look.facts]


def held_by(module: Module, inputs: list[tuple[str, Facts]], is_compiled: bool) -> Held:
    """A failure is read before any optimizer step, so the parameters are still those used."""

    def bad(tensors: Any, rule: Any) -> list[tuple[str, Facts]]:
        readable = [(name, t) for name, t in tensors if floats_in(t, name, [])]
        return [(name, facts) for name, t in readable if (facts := examine(t, rule))]

    parameters = bad(module.named_parameters(), IS_FINITE)
    buffers = bad(module.named_buffers(), _IS_FINITE_OR_MASKED)
    updates_buffers = module.training and getattr(module, "track_running_stats", False)
    has_children = next(module.children(), None) is not None
    return Held(inputs, parameters, buffers, updates_buffers, has_children, is_compiled)


class Forward(Pass):
    def __init__(self, model: Module) -> None:
        super().__init__(model)
        self._looks: dict[int, tuple[weakref.ref[Tensor], int, _Look]] = {}
        self._inputs: dict[int, Looks] = {}  # of each module's last call
        # The autograd nodes from starts[i] up to starts[i + 1] were made by the code of owners[i].
        self.starts: list[int] = []
        self.owners: list[Module | None] = []

    def enter(
        self,
        module: Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        is_in_compiled_code: bool,
    ) -> tuple[Looks, Module | None]:
        """Returns the looks at the inputs, and the module to hand back to afterwards."""
        with _as_plain_tensors():
            is_single = len(args) == 1
            given = floats_in(args[0], "input", []) if is_single else floats_in(args, "args", [])
            for name, value in kwargs.items():
                floats_in(value, name, given)
            inputs = [(name, self._look(t, module, name, None)) for name, t in given]
        self._inputs[id(module)] = inputs
        caller = self.owners[-1] if self.owners else None
        self.hand_to(module)
        if is_in_compiled_code:
            self.note_compiled()
        return inputs, caller

    def look_at_output(self, module: Module, output: Any, inputs: Looks) -> None:
        with _as_plain_tensors():
            for name, t in floats_in(output, "output", []):
                self._look(t, module, name, inputs)

    def note_compiled(self) -> None:
        """The module that is running runs compiled code, whose calls of modules go unseen."""
        self.compiled.add(id(self.owners[-1]))

    def bad_inputs_of(self, module: Module) -> list[tuple[str, Facts]]:
        return _bad(self._inputs[id(module)])

    def hand_to(self, module: Module | None) -> None:
        self.starts.append(torch_private.next_node_number())
        self.owners.append(module)

    def _look(self, t: Tensor, module: Module, name: str, inputs: Looks | None) -> _Look:
        """Most tensors are one module's output and the next one's input, and are read once."""
        version = -1 if t.is_inference() else torch_private.version_of(t)
        if known := self._looks.get(id(t)):
            tensor, seen_version, look = known
            # An inference tensor has no version, so an op in place would go unnoticed.
            is_unchanged = tensor() is t and seen_version == version >= 0
            if is_unchanged and (inputs is None or look.inputs is not None):
                return look
        counts = _minus_infs.get(module)
        is_masked = counts and counts[name] >= _MASK_AFTER
        look = _Look._make(_IS_FINITE_OR_MASKED if is_masked else IS_FINITE)
        look.forward, look.module, look.label, look.inputs = self, module, name, inputs
        self._looks[id(t)] = weakref.ref(t), version, look
        if type(module) in SELECTING and inputs and inputs[0][1].inputs is not None:
            look.source = inputs[0][1].source or inputs[0][1]
        else:
            enforce(t, look)
        return look
