"""A permutation is only half written. On CUDA the error would come at some later line.

pyguard run examples/failures/uninitialised_index.py
"""

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

gallery = torch.randn(16, 8, device=device)
# What torch.empty may hand back: memory that last held floats.
perm = torch.rand(32, device=device).view(torch.int64)
perm[:8] = torch.randperm(8, device=device)

shuffled = gallery[perm]
distances = torch.cdist(shuffled, gallery)
print(distances.mean().item())
