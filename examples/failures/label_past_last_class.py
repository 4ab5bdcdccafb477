"""A segmentation mask holds 0..150, where 0 means "unlabelled", and the model has 150 outputs.

pyguard run examples/failures/label_past_last_class.py
pyguard run torchrun --nproc-per-node 2 examples/failures/label_past_last_class.py
"""

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

model = torch.nn.Conv2d(3, 150, 1).to(device)
criterion = torch.nn.CrossEntropyLoss(ignore_index=255)
images = torch.randn(2, 3, 64, 64, device=device)
masks = torch.randint(0, 151, (2, 64, 64), device=device)

loss = criterion(model(images), masks)
loss.backward()
print(loss.item())
