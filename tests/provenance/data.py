"""Data sets and loops for the tests. Spawned workers import this."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import Dataset

import pyguard_kernels as pg

CLASSES = 5


def masks(count=24, bad=(13,), side=48):
    """Blocks of every class. A bad mask has six pixels of 33 in its middle, which crops keep."""
    blocks = np.random.default_rng(0).integers(0, CLASSES, (count, side // 4, side // 4), np.uint8)
    pixels = blocks.repeat(4, 1).repeat(4, 2)
    pixels[list(bad), side // 2, side // 2 - 3 : side // 2 + 3] = 33
    return pixels


def read_png(path):
    return np.array(Image.open(path))


class Crops(Dataset):
    def __init__(self, folder, pixels=None, suffix="png", write=None, read=read_png):
        pixels = masks() if pixels is None else pixels
        self.paths = [str(folder / f"f{number}.{suffix}") for number in range(len(pixels))]
        self.read, self.rng = read, random.Random(0)
        for path, mask in zip(self.paths, pixels, strict=True):
            write(path, mask) if write else Image.fromarray(mask).save(path)

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        top, left = self.rng.randrange(8), random.randrange(4) + np.random.randint(4)
        mask = self.read(self.paths[index])[top : top + 40, left : left + 40]
        return torch.rand(3, 40, 40), torch.from_numpy(mask).long()


def loss_of(labels):
    return F.cross_entropy(torch.zeros(len(labels), CLASSES, *labels.shape[1:]), labels)


def first_report(loader, step=lambda batch: loss_of(batch[1]), **options):
    with pytest.raises(pg.GuardError) as raised, pg.guard(**options):
        for batch in loader:
            step(batch)
    return raised.value.report


def named(report):
    assert all(sample.is_certain for sample in report.samples)
    return [sample.index for sample in report.samples]


def read_ahead(loader):
    yield from list(loader)
