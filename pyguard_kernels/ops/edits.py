"""Logits that were edited between the loss and its backward pass, without autograd's knowledge.

The kernels compare a fingerprint. A mismatch counts only if backward reads the very memory that
forward did: a saved-tensor hook may hand back a rounded copy, and a compiler a recomputed one.
"""

import weakref
from typing import Any

from torch import Tensor, UntypedStorage

from pyguard_kernels.diagnosis.evidence import FINITE, Facts, Rule, RuleFields, Where
from pyguard_kernels.diagnosis.message import explain_edited_logits
from pyguard_kernels.diagnosis.report import Report
from pyguard_kernels.runtime.failures import explained
from pyguard_kernels.runtime.pending import Result, settle_without_waiting

_originals: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()


def note_originals(*tensors: Tensor) -> None:
    _originals.update(t.untyped_storage() for t in tensors)


def are_originals(*tensors: Tensor) -> bool:
    return all(t.untyped_storage() in _originals for t in tensors)


def _disregard(rule: Rule, facts: Facts, where: Where) -> Report | None:
    return None


_FIELDS: RuleFields = FINITE, 0, 0, None, "cross_entropy", "input", "logit", ""
_RULES: dict[bool, Any] = {
    counts: (explained(_FIELDS, explain),) * 4
    for counts, explain in {True: explain_edited_logits, False: _disregard}.items()
}


def settle_fingerprint(result: Result, of_originals: bool) -> None:
    settle_without_waiting(result, _RULES[of_originals])
