"""When and on what a check ran in a skipping loop, which tells whose failure it is."""

import weakref
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import Module

from pyguard_kernels.diagnosis.evidence import FINITE, Facts, Frame, Rule
from pyguard_kernels.diagnosis.message import wrap
from pyguard_kernels.diagnosis.report import Report
from pyguard_kernels.runtime import torch_private
from pyguard_kernels.runtime.failures import Failures
from pyguard_kernels.runtime.site import Site, locate

Place: TypeAlias = tuple[str, tuple[Frame, ...]]  # an op, and the lines that called it

_MOST_OFFENDERS = 64  # of one step


def place_of(rule: Rule, site: Site) -> Place:
    return rule.op, locate([*site]).frames


def with_note(report: Report, note: str) -> Report:
    return replace(report, message="\n".join([report.message, *wrap(f"note: {note}", 2)]))


@dataclass
class Offender:
    """The labels or ids that failed a check."""

    place: Place
    tensor: Tensor  # kept, so that no other tensor gets its address
    values: Tensor  # a flat float64 copy, which equals that of a converted or reshaped tensor
    ignore_index: int | None

    def has_values_of(self, earlier: "Offender") -> bool:
        """A metric may have left out those that the loss ignored."""
        values, ignored = earlier.values, earlier.ignore_index
        if ignored is not None and len(self.values) < len(values):
            values = values.masked_select(values != ignored)
        return torch.equal(self.values, values)

    def has_memory_of(self, earlier: "Offender") -> bool:
        return self.tensor.data_ptr() == earlier.tensor.data_ptr()


@dataclass
class Aftermath:
    """From a dropped step to the next backward pass."""

    offenders: list[Offender]  # of that step
    batches_loaded: int  # by the time of that step
    first_node: int
    last_node: int | None = None  # None until a model is called with gradients
    echoes: dict[Place, Report] = field(default_factory=dict)  # by where its tensor first failed
    checked: set[Place] = field(default_factory=set)


@dataclass
class Evaluation:
    """Calls of models in eval mode with gradients on, which no backward pass has followed yet."""

    first_node: int
    last_node: int | None = None  # None until one of them is called in training mode
    models: weakref.WeakSet[Module] = field(default_factory=weakref.WeakSet)
    failures: Failures | None = field(default_factory=Failures)  # None once it is over
    has_checks: bool = False


@dataclass
class Abandoned:
    """A failed step that another exception cut short, together with its skipping block."""

    failures: Failures
    nodes: range
    parameters: list[weakref.ref[Tensor]]  # whose gradients it may have touched
    models: weakref.WeakSet[Any]  # that may yet be trained on a stand-in of its batch


@dataclass
class Surroundings:
    """What `attribution` knows of a skipping loop."""

    offenders: list[Offender] = field(default_factory=list)  # of this step
    has_called_model: bool = False  # with gradients, in this step
    is_between_steps: bool = False
    aftermath: Aftermath | None = None
    evaluation: Evaluation | None = None
    # The models that stay in eval mode during training, and whether each has a weight to train.
    in_eval_mode: weakref.WeakKeyDictionary[Module, bool] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    abandoned: Abandoned | None = None  # by an earlier block

    def remember(self, offender: Offender) -> None:
        """Only where it failed first: with accumulation, a metric fails inside the step too."""
        is_known = any(map(offender.has_values_of, self.offenders))
        if not is_known and len(self.offenders) < _MOST_OFFENDERS:
            self.offenders.append(offender)

    def set_aside(self, report: Report, offender: Offender, batches_loaded: int) -> bool:
        """Keeps the failure as an echo, if its tensor is one that failed in the dropped step.

        The place where it failed then is a part of each step, and so now of the next.
        """
        aftermath = self.aftermath
        if not aftermath or any(each.place == offender.place for each in aftermath.offenders):
            return False
        is_same_batch = batches_loaded == aftermath.batches_loaded
        for earlier in aftermath.offenders:
            if offender.has_values_of(earlier) and (
                is_same_batch or offender.has_memory_of(earlier)
            ):
                aftermath.echoes.setdefault(earlier.place, report)
                return True
        return False


class Circumstances:
    """Those of one check, kept until its verdict is read."""

    __slots__ = ("_tensor", "_version", "evaluation", "is_between_steps")

    def __init__(self, tensor: Any, is_between_steps: bool, evaluation: Evaluation | None) -> None:
        self.is_between_steps, self.evaluation = is_between_steps, evaluation
        self._tensor: Tensor | None = None
        if isinstance(tensor, Tensor) and not torch_private.are_transforms_active():
            with torch_private.no_torch_function():
                if not tensor.requires_grad and not tensor.is_inference():
                    self._tensor, self._version = tensor, torch_private.version_of(tensor)

    def offender(self, rule: Rule, facts: Facts, site: Site) -> Offender | None:
        """None if the tensor is not what failed, or has been written to since."""
        tensor = self._tensor
        if tensor is None or rule.test == FINITE or rule.role == "probability":
            return None
        with torch_private.no_torch_function():
            is_dense = tensor.layout is torch.strided and not tensor.is_nested
            is_same = is_dense and torch_private.version_of(tensor) == self._version
            if not is_same or tensor.numel() != facts.numel:
                return None
            plain = tensor.as_subclass(Tensor)
            values = plain.to("cpu", torch.float64, copy=True).reshape(-1)
        return Offender(place_of(rule, site), plain, values, rule.ignore_index)
