"""The one-line swap gives the same loss curve."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pyguard_kernels as pg


def segmentation():
    masks = torch.randint(5, (4, 24, 24))
    images = F.one_hot(masks).permute(0, 3, 1, 2) + 0.5 * torch.randn(4, 5, 24, 24)
    masks[:, :2] = -100
    return (
        nn.Sequential(nn.Conv2d(5, 8, 3, padding=1), nn.Tanh(), nn.Conv2d(8, 5, 1)),
        images,
        masks,
    )


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.rnn, self.head = (
            nn.Embedding(101, 16),
            nn.GRU(16, 16, batch_first=True),
            nn.Linear(16, 101),
        )

    def forward(self, tokens):
        return self.head(self.rnn(self.embedding(tokens))[0])[:, :-1].transpose(1, 2)


def language():
    tokens = (torch.arange(12) * 7 + torch.arange(4)[:, None]) % 101
    return LanguageModel(), tokens, tokens[:, 1:]


@pytest.mark.parametrize("task", [segmentation, language])
def test_the_same_loss_curve(backend, task):
    def curve(criterion):
        torch.manual_seed(0)
        model, inputs, targets = (part.to(backend.device) for part in task())
        optimizer, losses = torch.optim.Adam(model.parameters(), 0.03), []
        for _ in range(40):
            optimizer.zero_grad()
            loss = criterion(model(inputs), targets)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    ours = curve(pg.safe_cross_entropy)
    assert ours == pytest.approx(curve(F.cross_entropy), rel=1e-3)
    assert ours[-1] < ours[0] / 2
