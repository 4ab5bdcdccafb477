from math import inf, nan

import pytest
import torch
from torch import distributions as D
from torch import tensor

import pyguard_kernels as pg

MASKED = tensor([[0.0, -inf], [-inf, -inf], [1, 2]])
REFUSED = {
    "all masked": (lambda: D.Categorical(logits=MASKED), ["row 1 of logits is all -Inf"]),
    "inside another": (lambda: D.OneHotCategorical(logits=MASKED[None]), ["row [0, 1] of"]),
    "no weight": (lambda: D.Categorical(MASKED.exp()), ["row 1 of probs sums to 0"]),
    "NaN logit": (
        lambda: D.Categorical(logits=tensor([[0, 1], [2, nan]])),
        ["1 of 4 logits values is NaN", "logits[1, 1] = NaN", "pg.watch"],
    ),
    "Inf logit": (lambda: D.Categorical(logits=tensor([0, inf])), ["logits[1] = Inf", "by zero"]),
    "scores": (lambda: D.Categorical(tensor([-1.0, 3])), ["probs[0] = -1.0", "logits="]),
    "all NaN": (lambda: D.Normal(tensor([nan, nan]), 1), ["Normal:", "earlier step"]),
    "raw scale": (lambda: D.Normal(0, tensor([1, -0.5])), ["scale[1] = -0.5", "softplus"]),
    "zero scale": (lambda: D.Normal(0, tensor([1.0, 0])), ["not above 0", "underflow"]),
    "no sigmoid": (lambda: D.Bernoulli(tensor([-2.0, 3])), ["[0, 1]", "sigmoid"]),
    "singular": (
        lambda: D.MultivariateNormal(torch.zeros(2), torch.stack([torch.eye(2), torch.ones(2, 2)])),
        ["covariance_matrix[1]", "diagonal"],
    ),
    "ignored label": (
        lambda: D.Categorical(torch.ones(3)).log_prob(tensor([1, -100])),
        ["value[1] = -100", "clamp(min=0)"],
    ),
    "soft target": (lambda: D.Bernoulli(0.5).log_prob(tensor([0.25])), ["not 0 or 1"]),
    "edge": (lambda: D.LogNormal(0, 1).log_prob(tensor([1.0, 0])), ["value[1] = 0.0", "edge"]),
    "off the simplex": (
        lambda: D.Dirichlet(torch.ones(2)).log_prob(tensor([[0.5, 0.5], [0.5, 0.6]])),
        ["value[1] does not", "sum to 1"],
    ),
    "bounds": (lambda: D.Uniform(0, tensor([1.0, 3])).log_prob(tensor([2.0, 2])), ["[0] = 2.0"]),
    "one value for all": (
        lambda: D.Uniform(0, tensor([1.0, 3])).log_prob(tensor(2.0)),
        ["value[0] = 2.0"],
    ),
}


@pytest.fixture(autouse=True)
def validating(monkeypatch):
    """Once anything has been compiled, torch stops validating."""
    monkeypatch.setattr(D.Distribution, "_validate_args", True)


@pytest.mark.parametrize("case", REFUSED)
def test_a_refusal_is_a_report_and_still_a_value_error(case):
    refused, words = REFUSED[case]
    with pytest.raises(ValueError) as plain:
        refused()
    with pg.guard(), pytest.raises(ValueError) as caught:
        refused()
    assert type(plain.value) is ValueError and isinstance(caught.value, pg.GuardError)
    assert RuntimeError not in type(caught.value).__mro__
    text = " ".join(str(caught.value).split())
    assert [each for each in words if each not in text] == []
    assert f"--> {__file__}:" in text and "tensor([" not in text.split("help:")[-1]
    assert caught.value.report.count and caught.value.report.hints


def test_torch_still_decides_what_is_refused():
    with pg.guard():
        assert D.Normal(0, -1.0, validate_args=False).scale == -1
        assert D.Categorical(logits=MASKED[0]).sample() == 0
        with pytest.raises(ValueError, match="not broadcastable") as caught:
            D.Normal(torch.zeros(2), 1).log_prob(torch.zeros(3))
    assert type(caught.value) is ValueError
