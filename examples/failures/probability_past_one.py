"""An epsilon, meant to keep log(0) away, pushes a saturated sigmoid just past 1.

pyguard run examples/failures/probability_past_one.py
"""

import torch
import torch.nn.functional as F

device = "cuda" if torch.cuda.is_available() else "cpu"

scores = torch.tensor([-2.0, 0.5, 30.0], device=device)
labels = torch.tensor([0.0, 1.0, 1.0], device=device)

probabilities = torch.sigmoid(scores) + 1e-7
loss = F.binary_cross_entropy(probabilities, labels)
print(loss.item())
