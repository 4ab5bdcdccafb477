"""To add a valid program, write a function under `@program` in one of this folder's modules.

It takes no argument and returns what must not change, nested in any way:

- tensors and plain values, which are compared exactly;
- `Later(function)`, which is called once the mode has ended, to use what the program saved.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch

PROGRAMS = {}


@dataclass(frozen=True)
class Later:
    function: Callable


def program(function):
    assert function.__name__ not in PROGRAMS
    PROGRAMS[function.__name__] = function
    return function


def with_gradients(output, *sources):
    """`output`, and a gradient for each tensor or module's parameter. A lost one is None."""
    leaves = [
        t for s in sources for t in (s.parameters() if isinstance(s, torch.nn.Module) else [s])
    ]
    loss = output if output.dim() == 0 else output.sin().sum()
    return output, torch.autograd.grad(loss, leaves, allow_unused=True)


class Tagger(torch.nn.Module):
    """A small model that runs several guarded ops."""

    def __init__(self):
        super().__init__()
        self.table, self.head = torch.nn.Embedding(9, 4), torch.nn.Linear(4, 5)

    def forward(self, ids, labels):
        logits = self.head(self.table(ids).tanh())
        last = logits.gather(1, labels.clamp(min=0)[:, None])[ids % 3].sigmoid()
        return torch.nn.functional.cross_entropy(logits, labels) + last.mean()


def batch(size=6):
    labels = torch.randint(5, (size,))
    labels[1] = -100
    return torch.randint(9, (size,)), labels
