"""Sentences are padded with the id 2747, and the table's 2,747 rows end at 2746.

pyguard run examples/failures/padding_id_past_table.py
"""

import torch
from torch.nn.utils.rnn import pad_sequence

VOCABULARY = 2747
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


class Tagger(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = torch.nn.Embedding(VOCABULARY, 16)
        self.head = torch.nn.Linear(16, 5)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.words(ids))


sentences = [torch.randint(VOCABULARY, (length,)) for length in (9, 6, 4)]
batch = pad_sequence(sentences, batch_first=True, padding_value=VOCABULARY).to(device)
print(Tagger().to(device)(batch).sum().item())
