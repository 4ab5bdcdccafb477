"""Rules as the ops build them, and the causes that the native scan's facts lead to."""

import torch

from pyguard_kernels.diagnosis.evidence import RANGE, WHOLE, Rule
from pyguard_kernels.diagnosis.hints import causes_of, hints_for
from pyguard_kernels.runtime.reading import find_offenders


def classes(n, ignore_index=-100):
    return Rule(WHOLE, 0, n - 1, ignore_index, "cross_entropy", "target", "class")


def rows(n):
    return Rule(WHOLE, 0, n - 1, None, "embedding", "input", "row")


def labels(n, op="one_hot", name="input"):
    return Rule(WHOLE, 0, n - 1, None, op, name, "label")


def indices(n, op="gather"):
    return Rule(WHOLE, -n if op == "index" else 0, n - 1, None, op, "index", "index")


BCE_INPUT = Rule(RANGE, 0, 1, None, "binary_cross_entropy", "input", "probability")
BCE_TARGET = Rule(RANGE, 0, 1, None, "binary_cross_entropy", "target", "target")


def _facts(values, rule):
    facts = find_offenders(torch.as_tensor(values), rule)
    assert facts is not None, "these values break no rule"
    return facts


def causes(values, rule):
    return list(causes_of(rule, _facts(values, rule)))


def advice(values, rule):
    return "\n".join(hints_for(rule, _facts(values, rule)))


def enlarged(values, factor=40):
    """A batch of the same tensor, with each element repeated along the last dimension."""
    t = torch.as_tensor(values).repeat_interleave(factor, -1)
    return torch.cat([t] * 7)


def regions(values, size=128, cell=16):
    """A (2, size, size) mask of square regions, in which each of `values` occurs."""
    values = torch.as_tensor(list(values))
    cells = 2 * (size // cell) ** 2
    picks = torch.randperm(max(cells, len(values)))[:cells] % len(values)
    coarse = values[picks].view(2, size // cell, size // cell)
    return coarse.repeat_interleave(cell, 1).repeat_interleave(cell, 2)
