"""A small model with its batches, and how the tests of compiled code compare runs."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers import report_of

MARKS = [
    pytest.mark.slow,
    pytest.mark.usefixtures("fresh_compiler"),
    pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning"),
]
BACKENDS = ["eager", "aot_eager", "inductor"]
GOOD, BAD = torch.tensor([0, 3, 1]), torch.tensor([0, 4, 1])


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4))])

    def forward(self, ids, labels):
        scores = self.blocks[0](ids + 1)
        return F.cross_entropy(scores.transpose(1, 2), labels, ignore_index=255)


def batch(device, length=5, bad=""):
    ids = torch.arange(2 * length, device=device).view(2, -1) % 8
    labels = ids % 4
    ids[1, 2] += 8 * (bad == "id")
    labels[1, 3] = 4 if bad == "label" else 255
    return ids, labels


def step(run, model, *arguments):
    loss = run(*arguments)
    return loss, torch.autograd.grad(loss, list(model.parameters()))


def message(run, *arguments):
    return str(report_of(run, *arguments))


def assert_identical(results, expected):
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
