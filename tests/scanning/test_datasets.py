import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler

import pyguard_kernels as pg
from tests.scanning.masks import stripes


def as_pair(mask):
    return torch.zeros(3), mask


class Segmentation(Dataset):
    """Sample 7 holds a 9. Each load draws random numbers, as augmentation does."""

    def __init__(self, wrap=as_pair, raises=()):
        self.wrap, self.raises, self.loaded = wrap, raises, 0

    def __len__(self):
        return 20

    def __getitem__(self, index):
        self.loaded += 1
        random.random(), np.random.rand(), torch.rand(1)
        if index in self.raises:
            raise IndexError(f"no mask for {index}")
        mask = torch.from_numpy(stripes([0, 1, 2])).long()
        mask[2, 3] = 9 if index == 7 else 0
        return self.wrap(mask)


class Stream(IterableDataset):
    def __iter__(self):
        return map(Segmentation().__getitem__, range(20))


def found(result):
    return [(entry.source, entry.report.positions) for entry in result.bad]


@pytest.mark.parametrize(
    ("wrap", "target"),
    [
        (lambda mask: (0.5, mask), None),
        (lambda mask: (0.5, mask, "name"), None),
        (lambda mask: mask, None),
        (lambda mask: {"image": 0.5, "mask": mask}, None),
        (lambda mask: {"mask": 0.5, "y": mask}, "y"),
        (lambda mask: (mask, 0.5), 0),
        (lambda mask: (0.5, {"sem": mask.bfloat16()}), lambda sample: sample[1]["sem"]),
    ],
)
@pytest.mark.parametrize("load", [lambda data: data, lambda data: DataLoader(data, 3)])
def test_target_picks_the_labels(wrap, target, load):
    result = pg.scan(load(Segmentation(wrap)), 3, target=target)
    assert found(result) == [(7, [(2, 3)])] and result.scanned == 20 and not result.ok


def test_pillow_images_and_plain_numbers_are_labels_too():
    images = Segmentation(lambda mask: (0, Image.fromarray(mask.byte().numpy())))
    assert found(pg.scan(images, 3)) == [(7, [(2, 3)])]
    assert found(pg.scan([("a.jpg", 0), ("b.jpg", 5), ("c.jpg", 1)], 3)) == [(1, [()])]


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 6, "shuffle": True},
        {"batch_size": None, "shuffle": True},
        {"batch_size": 4, "shuffle": True, "collate_fn": list},
        pytest.param(
            {"batch_size": 3, "shuffle": True, "num_workers": 2, "persistent_workers": True},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_shuffled_loader_gives_the_data_sets_own_index(options):
    loader = DataLoader(Segmentation(raises=[4, 8]), **options)
    result = pg.scan(loader, 3)
    assert found(result) == [(7, [(2, 3)])] and result.scanned == 20
    assert result.unreadable == [(i, f"IndexError: no mask for {i}") for i in (4, 8)]
    assert loader._iterator is None


@pytest.mark.parametrize(
    "source", [Stream, lambda: DataLoader(Stream(), 3), lambda: iter(Stream())]
)
def test_streams_are_numbered_as_they_come(source):
    assert found(pg.scan(source(), 3)) == [(7, [(2, 3)])]


def test_a_sample_that_raises_is_listed_and_the_scan_goes_on():
    result = pg.scan(Segmentation(raises=[0]), 3)
    assert result.unreadable == [(0, "IndexError: no mask for 0")] and len(result.bad) == 1


def test_an_iterator_that_always_raises_is_given_up():
    assert len(pg.scan(iter(lambda: 1 / 0, None), 3).unreadable) == 100


def test_a_loader_over_samples_that_all_raise_is_read_to_its_end():
    loader = DataLoader(Segmentation(raises=range(20)), sampler=list(range(20)) * 8)
    assert len(pg.scan(loader, 3).unreadable) == 160


def test_a_loader_that_delegates_to_another():
    class Adapter(DataLoader):
        def __iter__(self):
            return iter(DataLoader(self.dataset, 3))

    assert found(pg.scan(Adapter(Segmentation(), 3), 3)) == [(7, [(2, 3)])]


def test_what_collate_adds_is_seen():
    def pad(samples):
        rows = [torch.tensor(sample) for sample in samples]
        return {"input_ids": torch.nn.utils.rnn.pad_sequence(rows, True, padding_value=8)}

    loader = DataLoader([[1, 2, 3], [4], [5, 6]], 2, collate_fn=pad)
    assert found(pg.scan(loader, 8, target="input_ids")) == [(1, [(1,), (2,)])]


def test_a_batch_that_cannot_be_taken_apart_is_named_by_its_samples():
    loader = DataLoader([torch.tensor([0, 1]), torch.tensor([1, 9])], 2, collate_fn=torch.cat)
    assert found(pg.scan(loader, 3)) == [((0, 1), [(3,)])]
    ragged = DataLoader([torch.tensor([0, 1]), torch.tensor([1])], 2)
    assert pg.scan(ragged, 3).unreadable[0].source == (0, 1)


def test_ragged_token_lists():
    texts = [{"input_ids": ids, "labels": ids} for ids in ([5, 1, 3], [], [2, 8], [7])]
    result = pg.scan(texts, 8, target="input_ids")
    assert found(result) == [(2, [(1,)])] and "table size" in result.findings[0].text
    assert found(pg.scan([[5, 1, 3], [], [8, 2]], 8)) == [(2, [(0,)])]
    assert found(pg.scan([[[1, 8], [2, 3]]], 8)) == [(0, [(0, 1)])]
    assert pg.scan([{"ids": [[1, 2], [], [8]]}], 8).bad[0].values == {8: 1}


def test_lists_that_the_default_collate_transposes():
    texts = [{"input_ids": [1, 2]}, {"input_ids": [8, 3]}]
    assert found(pg.scan(DataLoader(texts, 2), 8)) == [(1, [(0,)])]


def test_limit_loads_no_more_than_it_needs():
    data = Segmentation()
    result = pg.scan(data, 3, limit=5)
    assert result.ok and data.loaded == 5 and "out of 20" in str(result)


def test_the_random_state_is_restored():
    def draws(scan_first):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        data = Segmentation()
        sampler = RandomSampler(data, generator=torch.Generator().manual_seed(2))
        if scan_first:
            pg.scan(DataLoader(data, 4, sampler=sampler), 3)
        return random.random(), np.random.rand(), torch.rand(1).item(), list(sampler)

    assert draws(True) == draws(False)


def test_ctrl_c_prints_what_was_found_and_still_stops_the_program(capsys):
    def samples():
        yield from [stripes([0, 1]), stripes([0, 9])]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pg.scan(samples(), 3)
    assert "interrupted after 2" in (printed := capsys.readouterr().err) and "sample 1" in printed


@pytest.mark.parametrize(
    ("source", "options", "error", "words"),
    [
        (3, {}, TypeError, "source"),
        ([], {}, ValueError, "no samples"),
        ([[1]], {"num_classes": 0}, ValueError, "num_classes"),
        ([[1]], {"num_classes": 2.5}, TypeError, "num_classes"),
        ([[1]], {"ignore_index": "void"}, TypeError, "ignore_index"),
        ([[1]], {"mapping": "255:1"}, TypeError, "mapping"),
        ([[1]], {"limit": 0}, ValueError, "limit"),
        ([[1]], {"glob": "*"}, TypeError, "glob"),
        (".", {"target": "mask"}, TypeError, "target"),
        ([{"a": 1, "b": 2}], {}, ValueError, r"target=.*\['a', 'b'\]"),
        ([tuple(torch.ones(3, 4))], {}, ValueError, "target=.*3 items"),
        ([{"a": 1}], {"target": "mask"}, ValueError, "target='mask'"),
    ],
)
def test_a_wrong_argument_is_named(source, options, error, words):
    with pytest.raises(error, match=words):
        pg.scan(source, **options)
