"""Trains with a hand-written Dice loss that weights each class by the inverse of its area."""

import torch
import torch.nn.functional as F

CLASSES = 3


def dice_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    predicted, truth = logits.softmax(1), F.one_hot(labels, CLASSES).float()
    areas = truth.sum(0)
    weights = 1 / areas
    overlap = weights * (predicted * truth).sum(0)
    total = weights * (predicted + truth).sum(0)
    return 1 - 2 * overlap.sum() / total.sum()


device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
model = torch.nn.Linear(CLASSES, CLASSES).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=2)
batches = torch.tensor([[0, 1, 2, 0], [2, 1, 0, 1], [0, 1, 1, 0], [1, 2, 0, 2]], device=device)

for step, labels in enumerate(batches, 1):
    optimizer.zero_grad()
    features = torch.eye(CLASSES, device=device)[labels]
    loss = dice_loss(model(features), labels)
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.2f}", flush=True)
