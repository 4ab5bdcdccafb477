"""Class ids come out of a data file as int32, and the loss wants int64.

pyguard run examples/failures/wrong_label_dtype.py
"""

import torch
import torch.nn.functional as F

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

logits = torch.randn(6, 4, device=device)
labels = torch.tensor([0, 3, 1, 2, 2, 0], dtype=torch.int32, device=device)

loss = F.cross_entropy(logits, labels)
print(loss.item())
