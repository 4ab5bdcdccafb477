"""Makes data with a known cause, at a random size and share, for any op that can meet it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from pyguard_kernels.diagnosis.evidence import Rule
from tests.diagnosis.helpers import BCE_INPUT, BCE_TARGET, classes, indices, labels, rows

GENERATORS = {}
IGNORED = -100  # in `truth`, a position that the loss must skip


@dataclass
class Made:
    values: torch.Tensor
    rule: Rule
    right: tuple[str, ...]  # words, of which a hint that names the cause holds one
    truth: torch.Tensor | None = None


def generator(make: Callable):
    GENERATORS[make.__name__] = make
    return make


def any_op(rng, n):
    return rng.choice([classes(n), classes(n, 255), labels(n), indices(n), indices(n, "scatter_")])


def draw(rng, values, is_mask=None):
    """Masks of regions or a flat batch, with some values commoner than others."""
    values = torch.as_tensor(list(values))
    weights = torch.rand(len(values)) + rng.choice([0.2, 1, 10])
    if not (rng.random() < 0.5 if is_mask is None else is_mask):
        return values[weights.multinomial(rng.choice([16, 64, 512, 4096]), True)]
    batch, cells, cell = rng.choice([1, 2, 8]), rng.choice([2, 4, 8]), rng.choice([12, 16])
    coarse = values[weights.multinomial(batch * cells**2, True)].view(batch, cells, cells)
    return coarse.repeat_interleave(cell, 1).repeat_interleave(cell, 2)


def size(rng):
    return rng.choice([3, 4, 7, 11, 19, 21, 40, 150])


@generator
def counted_from_one(rng):
    n = size(rng)
    truth = draw(rng, range(n))
    return Made(truth + 1, any_op(rng, n), ("count from 1",), truth)


@generator
def zero_is_unlabelled(rng):
    n = size(rng)
    stored = draw(rng, range(n + 1), is_mask=True)
    truth = torch.where(stored == 0, IGNORED, stored - 1)
    return Made(stored, any_op(rng, n), ('"unlabelled"', "count from 1", "whole set"), truth)


@generator
def last_value_is_void(rng):
    n = size(rng)
    stored = draw(rng, range(n + 1))
    truth = stored.masked_fill(stored == n, IGNORED)
    return Made(stored, any_op(rng, n), ("void label", "padding", "otherwise"), truth)


@generator
def head_is_short(rng):
    n = size(rng)
    truth = draw(rng, range(n + rng.choice([1, 2, 5, n])))
    return Made(truth, any_op(rng, n), (" needs ", "must be", "more classes"), truth)


@generator
def a_class_is_skipped(rng):
    n = rng.choice([3, 4, 6])
    gap, truth = rng.randrange(1, n), torch.arange(n).repeat_interleave(rng.choice([9, 200]))
    truth = truth[torch.randperm(len(truth))].view(rng.choice([(-1,), (1, n, -1)]))
    return Made(truth + (truth >= gap), any_op(rng, n), (f"{gap} is absent",), truth)


@generator
def a_marker(rng):
    n, marker = size(rng), rng.choice([255, -1, -100, 65535])
    stored = draw(rng, [*range(n), *[marker] * rng.choice([1, n])])
    rule = rng.choice([classes(n), labels(n), indices(n)])
    truth = stored.masked_fill(stored == marker, IGNORED)
    return Made(stored, rule, (f"{marker} is ", f"{marker} usually"), truth)


@generator
def binary_bytes(rng):
    truth = draw(rng, [0, 0, 1], is_mask=True)
    truth[0, 0, 0] = 0
    return Made(truth * 255, rng.choice([classes(2), labels(2), indices(2)]), ("> 127",), truth)


@generator
def grey_levels(rng):
    n = rng.choice([3, 4, 6])
    truth = torch.arange(n).repeat(64).view(2, 8, -1)
    return Made((truth * 255 / (n - 1)).round().long(), classes(n), ("evenly spaced",), truth)


@generator
def smoothed_masks(rng):
    n = size(rng)
    mask = draw(rng, [*range(n), *[255] * n], is_mask=True).float()
    mask[0, :6, :6], mask[0, 6:12, :6] = 255, 0
    smooth = F.interpolate(mask[None], scale_factor=rng.choice([1.7, 2, 3]), mode="bilinear")
    return Made(smooth[0].round().long(), classes(n, 255), ("nearest",))


@generator
def cityscapes_ids(rng):
    stored = draw(rng, [7, 7, 7, 8, 11, 11, 21, 21, 23, 24, 26, 26, 0, 4, 17], is_mask=True)
    stored[0, :12, :12], stored[-1, -12:, -12:] = 21, 26
    return Made(stored, any_op(rng, 19), ("Cityscapes",))


@generator
def coco_ids(rng):
    used = [i for i in range(1, 91) if i not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
    stored = draw(rng, [*used, *[0] * rng.choice([0, 400])], is_mask=False)
    stored[0] = rng.choice([84, 88, 90])
    return Made(stored, any_op(rng, rng.choice([80, 81])), ("gaps",))


@generator
def an_image_for_a_mask(rng):
    low, high = rng.choice([(0, 256), (-1100, 1208), (0, 4096)])
    image = torch.randint(low, high, (2, 96, 96))
    return Made(image, rng.choice([classes, labels])(rng.choice([2, 4, 14])), ("an image",))


@generator
def stray_pixels(rng):
    n = size(rng)
    truth = torch.randint(n, (8, 64, 64))
    stored, bad = truth.clone(), rng.choice([n, n + 1, n + 7, 156, 192, 254, 1000])
    stored[rng.randrange(8), 30, : rng.choice([1, 6, 20])] = bad
    return Made(stored, any_op(rng, n), ("one bad annotation",), truth)


@generator
def one_bad_label(rng):
    n = rng.choice([3, 10, 24])
    truth = torch.randint(n, (rng.choice([384, 4096]),))
    stored = truth.clone()
    stored[rng.randrange(384)] = rng.choice([n, n + 1, 77])
    return Made(stored, any_op(rng, n), ("one bad annotation",), truth)


@generator
def a_special_token(rng):
    n = rng.choice([32000, 50257, 128256])
    ids = torch.randint(n, (rng.choice([1, 4]), rng.choice([24, 512])))
    ids[:, 5 : rng.choice([6, 20])] = n + rng.choice([0, 1, 7])
    ids = ids.view(rng.choice([(-1,), ids.shape]))
    return Made(ids, rng.choice([classes(n), indices(n), rows(n)]), ("added",))


@generator
def a_long_sequence(rng):
    n = rng.choice([16, 77, 512, 2048])
    positions = torch.arange(n + rng.choice([1, 3, n - 1]))
    positions = rng.choice([positions, positions[None], positions.expand(4, -1)])
    rule = rng.choice([rows(n), indices(n, "index"), indices(n, "index_copy_")])
    return Made(positions, rule, ("count up",))


@generator
def one_step_too_far(rng):
    n = rng.choice([16, 216, 4096])
    rule = rng.choice([rows(n), indices(n, "index"), indices(n)])
    return Made(torch.full(rng.choice([(1,), (1, 1), (4, 1)]), n), rule, ("outgrown",))


@generator
def pixels_for_cells(rng):
    n = rng.choice([13, 15, 52])
    cells = torch.randint(40, 440, (rng.choice([3, 12, 200]),)) * n
    return Made(cells, rng.choice([indices(n, "index"), rows(n)]), ("another scale",))


@generator
def an_unseen_category(rng):
    n = size(rng)
    ids = torch.randint(n, (1024,))
    ids[torch.randperm(1024)[: rng.choice([1, 2, 30])]] = n
    return Made(ids, rows(n), ("unseen",))


@generator
def another_tokenizer(rng):
    ids = torch.randint(rng.choice([50257, 128256]), (rng.choice([1, 8]), 64))
    return Made(ids, rows(30522), ("tokenizer belongs",))


@generator
def ids_in_a_narrow_dtype(rng):
    n, dtype = rng.choice([(200, torch.int8), (50257, torch.int16)])
    stored = torch.randint(n, (rng.choice([32, 512]),)).to(dtype).long()
    return Made(stored, rng.choice([rows(n), classes(n, None)]), ("turn negative",))


@generator
def labels_on_a_coarse_scale(rng):
    top = rng.choice([4, 12, 40])
    truth = torch.arange(top + 1).repeat(64).view(2, 8, -1)
    stored = (truth * 255 / top + 0.5).floor() * top / 255
    return Made(stored, classes(top + 1), ("Round them",), truth)


@generator
def no_sigmoid(rng):
    logits = torch.randn(rng.choice([16, 4096])) * rng.choice([0.1, 1, 10])
    return Made(logits, BCE_INPUT, ("logits",))


@generator
def targets_as_bytes(rng):
    truth = draw(rng, [0, 1], is_mask=True).float()
    return Made(truth * 255, BCE_TARGET, ("divide by 255",), truth)
