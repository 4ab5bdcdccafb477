"""Never an innocent sample."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, default_collate

import pyguard_kernels as pg
from tests.provenance.data import first_report, loss_of, masks, named, read_ahead


def pairs(pixels):
    return [(0.5, torch.from_numpy(mask).long()) for mask in pixels]


def backwards(samples):
    return default_collate(samples[::-1])


@pytest.mark.parametrize("collate", [None, backwards])
@pytest.mark.parametrize(
    "prepare",
    [
        lambda labels: labels,
        lambda labels: labels.flatten(),
        lambda labels: labels[:, 1:].flatten(),
        lambda labels: labels.transpose(0, 1),
        lambda labels: labels[labels > 0],
        lambda labels: labels.flip(0),
        lambda labels: labels.roll(1, 0),
    ],
)
def test_labels_in_any_arrangement(prepare, collate):
    loader = read_ahead(DataLoader(pairs(masks()), 4, shuffle=True, collate_fn=collate))
    assert named(first_report(loader, lambda batch: loss_of(prepare(batch[1])))) == [13]


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float32])
def test_masks_that_are_cast_after_the_loader(dtype, size):
    loader = read_ahead(DataLoader(masks().astype(dtype), size))
    assert named(first_report(loader, lambda batch: loss_of(batch.long()))) == [13]


def test_the_same_number_in_another_field_is_no_evidence():
    samples = [
        {"id": n + 30, "grey": torch.arange(256), "age": 33.0, "y": mask}
        for n, (_, mask) in enumerate(pairs(masks()))
    ]
    loader = read_ahead(DataLoader(samples, 4))
    assert named(first_report(loader, lambda batch: loss_of(batch["y"]))) == [13]


@pytest.mark.parametrize("bad", [torch.tensor([33]), torch.arange(40), torch.tensor([7, 8, 1])])
def test_a_failure_that_is_not_the_datas_names_nobody(bad):
    report = first_report(read_ahead(DataLoader(pairs(masks()), 4)), lambda batch: loss_of(bad))
    assert not report.samples and "sample:" not in report.message


def test_batches_that_fit_alike_are_candidates():
    same = np.stack([masks()[13]] * 2)
    report = first_report(read_ahead(DataLoader(pairs(same), 1)))
    assert {(s.index, s.is_certain) for s in report.samples} == {(0, False), (1, False)}
    assert "candidates" in report.message


@given(
    st.sets(st.integers(0, 23), min_size=1, max_size=6),
    st.integers(1, 8),
    st.booleans(),
    st.sampled_from([None, backwards]),
    st.sampled_from([(), (3,), (40, 40)]),
)
def test_every_error_lists_the_guilty_and_is_certain_of_no_other(bad, size, ahead, collate, shape):
    labels = torch.randint(5, (24, *shape))
    labels.view(24, -1)[list(bad), -1] = 33
    loader = DataLoader([(str(n), y) for n, y in enumerate(labels)], size, True, collate_fn=collate)
    with pg.guard():
        for names, batch in read_ahead(loader) if ahead else loader:
            if guilty := bad.intersection(map(int, names)):
                with pytest.raises(pg.GuardError) as raised:
                    loss_of(batch)
                samples = raised.value.report.samples
                assert guilty <= {sample.index for sample in samples} <= bad
                assert {sample.index for sample in samples if sample.is_certain} <= guilty


def test_labels_that_were_shifted_on_the_way():
    pixels = masks(bad=()) + 1
    pixels[13, 5, 5] = 0
    loader = read_ahead(DataLoader(pairs(pixels), 4))
    assert named(first_report(loader, lambda batch: loss_of(batch[1] - 1))) == [13]


@pytest.mark.parametrize("length", [12, 3000])
def test_token_ids_that_a_collation_sorts_and_pads(length):
    def pad(texts):
        rows = sorted((torch.tensor(text["input_ids"]) for text in texts), key=len)
        return nn.utils.rnn.pad_sequence(rows, batch_first=True)

    texts = [{"input_ids": torch.randint(1, 50_000, (length - n % 5,)).tolist()} for n in range(20)]
    texts[6]["input_ids"][2] = 50_001
    loader, table = read_ahead(DataLoader(texts, 4, collate_fn=pad)), torch.zeros(50_000, 1)
    assert named(first_report(loader, lambda ids: F.embedding(ids, table))) == [6]


def test_a_value_that_the_collation_adds_is_no_samples():
    loader = DataLoader(
        pairs(masks(bad=())), 4, collate_fn=lambda s: F.pad(s[0][1], (0, 1), value=9)
    )
    assert not first_report(loader, loss_of).samples


def test_a_class_in_a_table_of_boxes():
    tables = torch.rand(16, 6, 5)
    tables[:, :, 0] = torch.randint(5, (16, 6))
    tables[9, 2, 0] = 5
    loader = DataLoader(list(tables), 4, collate_fn=torch.cat)
    assert named(first_report(loader, lambda rows: loss_of(rows[:, 0].long().repeat(3)))) == [9]


def images(bad=(6,), value=math.nan):
    pixels = torch.rand(12, 3, 24, 24)
    pixels[list(bad), 1, 5, 5] = value
    return list(pixels)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_an_input_that_is_not_finite(value):
    loader = read_ahead(DataLoader(images(value=value), 4))
    assert named(first_report(loader, pg.check_finite)) == [6]


def watched(model, loader):
    with pytest.raises(pg.GuardError) as raised, pg.watch(model):
        for batch in read_ahead(loader):
            model(batch)
    return raised.value.report


def test_watch_traces_a_nan_through_the_first_layer():
    assert named(watched(nn.Conv2d(3, 2, 3), DataLoader(images(bad=(6, 11)), 4))) == [6]


def test_a_nan_that_has_reached_every_row_gives_only_a_candidate():
    norm = nn.BatchNorm2d(3)
    (sample,) = first_report(DataLoader(images(), 4), lambda x: pg.check_finite(norm(x))).samples
    assert (sample.index, sample.is_certain) == (6, False)


def test_watch_sees_the_input_before_the_rows_are_mixed():
    (sample,) = watched(nn.BatchNorm2d(3), DataLoader(images(), 4)).samples
    assert (sample.index, sample.is_certain) == (6, True)


def test_a_nan_that_the_model_made_is_not_blamed_on_missing_values():
    samples = [
        (image, torch.tensor([1, math.nan if n % 4 == 0 else 2]))
        for n, image in enumerate(images(()))
    ]

    def step(batch):
        batch[0][0] = math.nan
        pg.check_finite(batch[0])

    assert not first_report(read_ahead(DataLoader(samples, 4)), step).samples


@pytest.mark.filterwarnings("ignore::pyguard_kernels.GuardWarning")
@pytest.mark.parametrize("workers", [0, 1])
def test_each_dropped_step_names_its_own_sample_in_every_epoch(workers):
    model = nn.Conv2d(3, 5, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    samples = zip(images(bad=(9,)), masks(12, bad=(2, 5), side=24).astype(int), strict=True)
    loader = DataLoader(list(samples), 2, num_workers=workers)
    with pg.skip_bad_batches() as skipped:
        for _ in range(2):
            for pixels, labels in loader:
                optimizer.zero_grad()
                F.cross_entropy(model(pixels), labels).backward()
                optimizer.step()
    found = [[(s.index, s.is_certain) for s in report.samples] for report in skipped.reports]
    assert found == [[(2, True)], [(5, True)], [(9, False)]] * 2
