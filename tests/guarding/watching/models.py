"""Small models for `watch` to look at."""

from collections import OrderedDict

from torch import nn


class Apply(nn.Module):
    """`function(x, child)`, as a module."""

    def __init__(self, function, child=None):
        super().__init__()
        self.function, self.child = function, child

    def forward(self, x):
        return self.function(x, self.child)


def chain(**modules):
    return nn.Sequential(OrderedDict(modules))
