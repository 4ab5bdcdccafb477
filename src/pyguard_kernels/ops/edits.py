"""Logits that were edited between the loss and its backward pass, without autograd's knowledge.

The kernels compare a fingerprint. A mismatch counts only if backward reads the very memory that
forward did: a saved-tensor hook may hand back a rounded copy, and a compiler a recomputed one.
"""

import functools
import weakref
from typing import Any

from torch import Tensor, UntypedStorage

from pyguard_kernels.diagnosis.evidence import FINITE, Facts, Rule, Where
from pyguard_kernels.diagnosis.message import explain_edited_logits
from pyguard_kernels.diagnosis.report import Report
from pyguard_kernels.runtime import torch_private
from pyguard_kernels.runtime.accounts import Account
from pyguard_kernels.runtime.failures import explained
from pyguard_kernels.runtime.ledger import ledger
from pyguard_kernels.runtime.pending import settle_in_backward
from pyguard_kernels.runtime.verdicts import Result

# Each with its owner: the account of the thread that ran the forward pass.
_originals: weakref.WeakKeyDictionary[UntypedStorage, Account] = weakref.WeakKeyDictionary()


def note_originals(*tensors: Tensor, owner: Account | None = None) -> None:
    owner = owner or ledger.current()
    _originals.update((t.untyped_storage(), owner) for t in tensors)


def owner_if_unhooked(*saved: Tensor) -> Account | None:
    """In a forward pass. None if backward may get copies, and so must ask `owner_of`."""
    if not torch_private.has_saved_tensor_hooks():
        return ledger.current()
    note_originals(*saved)
    return None


def owner_of(*tensors: Tensor) -> Account | None:
    """None unless all are the originals."""
    owners = [_originals.get(t.untyped_storage()) for t in tensors]
    return owners[-1] if all(owners) else None


def _disregard(rule: Rule, facts: Facts, where: Where) -> Report | None:
    return None


@functools.cache
def _rules(op: str, counts: bool) -> Any:
    of_logits = Rule(FINITE, 0, 0, None, op, "input", "logit")
    return (explained(of_logits, explain_edited_logits if counts else _disregard),) * 4


def settle_fingerprint(result: Result, op: str, owner: Account | None) -> None:
    settle_in_backward(result, _rules(op, owner is not None), owner)
