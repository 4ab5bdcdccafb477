"""Random draws from a tensor of parameters, and torch's own assertion op."""

import math
import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pyguard_kernels.diagnosis import structure
from pyguard_kernels.diagnosis.evidence import RANGE, RuleFields
from pyguard_kernels.guarding import suspicions
from pyguard_kernels.guarding.call import Call
from pyguard_kernels.runtime import kinds


def multinomial(
    call: Call, weights: Tensor, draws: int, replacement: bool = False, **options: Any
) -> Any:
    if weights.dtype in kinds.FLOATS and weights.dim() in (1, 2) and weights.numel():
        fields: RuleFields = RANGE, 0, sys.float_info.max, None, call.op, "input", "value", ""
        if not call.accepts_worded(weights, fields, structure.explain_weights):
            weights = weights.where((weights >= 0) & weights.isfinite(), 1)
        peaks = weights.amax(-1)
        explain = partial(structure.explain_zero_rows, weights.shape[-1])
        fields = RANGE, math.ulp(0), math.inf, None, call.op, "input", "value", ""
        if not call.accepts_worded(peaks, fields, explain):
            weights = weights.where(peaks.unsqueeze(-1) > 0, 1)
        if not replacement and 1 < draws <= weights.shape[-1]:
            suspicions.too_few_to_draw(call.op, weights, draws)
    return call.run(weights, draws, replacement, **options)


def _parameter(call: Call, t: Tensor, high: float, name: str) -> Tensor:
    if t.dtype not in kinds.FLOATS:
        return t
    return call.within(t, high, name, "probability" if high == 1 else "value")


def bernoulli(call: Call, p: Tensor, **options: Any) -> Any:
    return call.run(_parameter(call, p, 1, "input"), **options)


def bernoulli_into(call: Call, t: Tensor, p: Tensor, **options: Any) -> Any:
    return call.run(t, _parameter(call, p, 1, "p") if t.numel() else p, **options)


def poisson(call: Call, rates: Tensor, *rest: Any, **options: Any) -> Any:
    return call.run(_parameter(call, rates, math.inf, "input"), *rest, **options)


def normal(call: Call, mean: Any, std: Tensor, **options: Any) -> Any:
    return call.run(mean, _parameter(call, std, math.inf, "std"), **options)


def assert_async(call: Call, condition: Tensor, *message: str) -> Any:
    if condition.numel() == 1:
        explain = partial(structure.explain_assertion, "".join(message))
        fields: RuleFields = RANGE, 1, 1, None, call.op, "input", "value", ""
        if not call.accepts_worded(condition.bool(), fields, explain):
            condition = torch.ones_like(condition)
    return call.run(condition, *message)
