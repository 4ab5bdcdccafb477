"""Trains a small segmentation model on the files that make_data.py wrote, in plain PyTorch."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import DataLoader, Dataset

CLASSES = 4


class Tiles(Dataset):
    def __init__(self) -> None:
        self.names = sorted(path.name for path in Path("data/masks").iterdir())

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        image = np.array(Image.open(f"data/images/{self.names[index]}"))
        mask = np.array(Image.open(f"data/masks/{self.names[index]}"))
        return torch.from_numpy(image).permute(2, 0, 1) / 255, torch.from_numpy(mask).long()


device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
model = torch.nn.Conv2d(3, CLASSES, 1).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=2)
loader = DataLoader(Tiles(), batch_size=8, shuffle=True)

for epoch in range(1, 4):
    for images, masks in loader:
        optimizer.zero_grad()
        logits = model(images.to(device))
        loss = F.cross_entropy(logits, masks.to(device))
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.2f}", flush=True)
