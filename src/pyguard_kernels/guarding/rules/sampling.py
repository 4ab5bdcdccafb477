"""Random draws from a tensor of parameters, and torch's own assertion op."""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pyguard_kernels.diagnosis import structure
from pyguard_kernels.diagnosis.evidence import RANGE, Rule
from pyguard_kernels.guarding import suspicions
from pyguard_kernels.guarding.call import Call, as_computed_with
from pyguard_kernels.guarding.rules.forms import Numbers, StandIns, changed, reads
from pyguard_kernels.runtime import kinds

bernoulli = Numbers(0, "input", high=1)
bernoulli_into = Numbers(1, "p", high=1)
poisson = Numbers(0, "input")
normal = Numbers(1, "std")


@reads(0)
def multinomial(
    call: Call, given: Tensor, draws: int, replacement: bool = False, **options: Any
) -> StandIns:
    if given.dtype not in kinds.FLOATS or given.dim() not in (1, 2) or not given.numel():
        return None
    weights = given
    rule = Rule(RANGE, 0, sys.float_info.max, None, call.op, "input")
    if not call.accepts_worded(as_computed_with(weights), rule, structure.explain_weights):
        weights = weights.where((weights >= 0) & weights.isfinite(), 1)
    # Torch compares, because only it knows whether a denormal counts as positive.
    can_draw = weights.amax(-1) > 0
    explain = partial(structure.explain_zero_rows, weights.shape[-1])
    rule = Rule(RANGE, 1, 1, None, call.op, "input")
    if not call.accepts_worded(can_draw.to(weights.dtype), rule, explain):
        weights = weights.where(can_draw.unsqueeze(-1), 1)
    if not replacement and 1 < draws <= weights.shape[-1]:
        suspicions.too_few_to_draw(call.op, weights, draws)
    return changed((0, given, weights))


@reads(0)
def assert_async(call: Call, condition: Tensor, *message: str) -> StandIns:
    explain = partial(structure.explain_assertion, "".join(message))
    rule = Rule(RANGE, 1, 1, None, call.op, "input")
    if condition.numel() != 1 or call.accepts_worded(condition.bool(), rule, explain):
        return None
    return {0: torch.ones_like(condition)}
