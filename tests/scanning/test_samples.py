"""What a data set's scan sees besides the labels of a pair."""

import math
import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, WeightedRandomSampler

import pyguard_kernels as pg
from tests.scanning.masks import causes, finding, stripes, with_pixel

MASK = stripes([0, 1, 2], (16, 24))
LOADS = [
    lambda data: data,
    lambda data: DataLoader(data, 3, shuffle=True),
    lambda data: DataLoader(data, 3, collate_fn=lambda batch: tuple(zip(*batch, strict=True))),
]


class Augmented(Dataset):
    def __init__(self, transform):
        self.transform, self.masks = transform, torch.randint(19, (20, 32, 64))

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return 0.5, self.transform(self.masks[index])


def crop(mask):
    return mask[:, (left := random.randint(0, 48)) : left + 16]


def flip(mask):
    return mask.flip(random.randrange(2))


@pytest.mark.parametrize(
    "load",
    [*LOADS, pytest.param(lambda d: DataLoader(d, 4, num_workers=1), marks=pytest.mark.slow)],
)
def test_random_crops_are_not_called_clean(load):
    random.seed(0)
    result = pg.scan(load(Augmented(crop)), 19)
    assert not result.ok and causes(result) == ["random_samples"] and result.scanned == 20
    assert "not every label was seen" in str(result)
    assert pg.scan(load(Augmented(crop)), 19, limit=20).ok
    assert pg.scan(load(Augmented(flip)), 19).ok


@pytest.mark.parametrize(
    "options",
    [{"drop_last": True}, {"sampler": WeightedRandomSampler([1] * 6 + [1e-9], 7)}],
)
def test_samples_that_this_epoch_would_leave_out_are_read(options):
    samples = [(0.5, MASK)] * 6 + [(0.5, MASK + 1)]
    assert [entry.source for entry in pg.scan(DataLoader(samples, 3, **options), 3).bad] == [6]


@pytest.mark.parametrize("load", LOADS)
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_nan_or_inf_in_an_input(load, value):
    samples = [(torch.rand(3, 16, 24), MASK) for _ in range(7)]
    assert pg.scan(load(samples), 3).ok
    samples[4][0][1, 2, 3] = value
    result = pg.scan(load(samples), 3)
    assert not result.ok and finding(result, "nonfinite_inputs").sources == [4]
    assert "sample 4: sample[0][1, 2, 3] = " in str(result)


def test_masks_of_minus_inf_and_headers_are_no_bad_inputs():
    sample = {"attention_mask": torch.tensor([0, -math.inf]), "meta": {"slope": math.nan}}
    assert pg.scan([{**sample, "labels": [0, 1]}], 2).ok
    assert not pg.scan([{"features": [1, math.nan], "labels": [0, 1]}], 2).ok


@pytest.mark.parametrize(
    ("image", "mask", "ok"),
    [
        (torch.zeros(3, 16, 24), MASK, True),
        (np.zeros((16, 24, 3)), MASK[None], True),
        (Image.new("RGB", (24, 16)), Image.fromarray(MASK), True),
        (torch.zeros(13, 16, 24), MASK, True),
        (torch.zeros(3, 16, 24), np.stack([MASK] * 9), True),
        (torch.zeros(13, 16, 24), np.stack([MASK] * 5), True),
        (torch.zeros(1, 9, 16, 24), np.stack([MASK] * 9), True),
        (torch.zeros(3, 16, 24), np.arange(30) % 3, True),
        (torch.zeros(3, 24, 16), MASK, False),
        (Image.new("RGB", (24, 17)), MASK, False),
        (torch.zeros(1, 10, 16, 24), np.stack([MASK] * 9), False),
        (torch.zeros(3, 32, 48), MASK, False),
    ],
)
@pytest.mark.parametrize(
    "pack", [lambda *pair: pair, lambda a, b: {"pixel_values": a, "labels": b}]
)
def test_an_image_and_its_mask_have_one_size(image, mask, ok, pack):
    result = pg.scan([pack(torch.zeros(3, 16, 24), MASK), pack(image, mask)], 3)
    assert [(f.cause, f.sources) for f in result.findings] == [("different_sizes", [1])] * (not ok)


def test_masks_that_are_all_scaled_down_alike_only_warn():
    result = pg.scan([(torch.zeros(3, 64, 96), MASK)] * 3, 3)
    assert result.ok and causes(result) == ["scaled_masks"]


@pytest.mark.parametrize(
    "target",
    [
        lambda ids: {"boxes": torch.rand(3, 4) * 99, "labels": torch.tensor(ids)},
        lambda ids: {"boxes": torch.rand(3, 4), "masks": torch.ones(3, 8, 8), "labels": ids},
        lambda ids: [{"bbox": [1.5, 2, 30, 40], "category_id": each, "id": 99} for each in ids],
        lambda ids: torch.tensor([[each, 0.5, 0.5, 0.1, 0.2] for each in ids]),
    ],
)
@pytest.mark.parametrize("load", LOADS[::2])
def test_the_labels_of_detection_samples_are_found(target, load):
    samples = [(torch.rand(3, 16, 16), target([0, 1, 9 if n == 4 else 2])) for n in range(6)]
    result = pg.scan(load(samples), 3)
    assert [(entry.source, entry.values) for entry in result.bad] == [(4, {9: 1})]
    assert not result.unreadable


@pytest.mark.slow
def test_each_split_of_a_dataset_dict():
    datasets = pytest.importorskip("datasets")

    def split(*masks):
        images = [Image.new("RGB", (24, 16))] * len(masks)
        columns = {"image": images, "annotation": [*map(Image.fromarray, masks)]}
        return datasets.Dataset.from_dict({**columns, "scene_category": [77] * len(masks)})

    splits = {"train": split(MASK, MASK), "test": split(MASK, with_pixel(MASK, (1, 2), 9))}
    result = pg.scan(datasets.DatasetDict(splits), 3)
    assert [entry.source for entry in result.bad] == ["test[1]"]
    assert result.scanned == result.total == 4


def test_a_dict_of_columns_is_no_dict_of_splits():
    with pytest.raises(TypeError, match="source"):
        pg.scan({"input_ids": [[1, 2]], "labels": [0]}, 3)
