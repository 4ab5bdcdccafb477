import pytest
import torch
import torch.nn.functional as F

import pyguard_kernels as pg
from tests.helpers import INTEGERS, report_of


@pytest.mark.parametrize("dtype", INTEGERS)
def test_ids_of_any_integer_dtype(backend, dtype):
    ids, table = backend.put(torch.tensor([[0, 1], [1, 1]])), backend.put(torch.randn(2, 3))
    assert torch.equal(pg.safe_embedding(ids.to(dtype), table), F.embedding(ids, table))
    assert torch.equal(pg.safe_one_hot(ids.to(dtype)), F.one_hot(ids))
    assert pg.safe_nll_loss(table, ids[0].to(dtype)) == F.nll_loss(table, ids[0])


def test_an_id_beyond_the_table(backend):
    table = backend.put(torch.full((8, 2), 9.0))
    report = report_of(pg.safe_embedding, backend.put(torch.tensor([[1, 8]])), table, max_norm=1.0)
    assert (report.op, report.name, report.positions, report.values) == (
        "embedding",
        "input",
        [(0, 1)],
        [8],
    )
    assert torch.all(table == 9)
    assert report_of(pg.safe_embedding, backend.put(torch.tensor([1.0])), table).kind == "dtype"


@pytest.mark.parametrize("ignore", [255, 0])
def test_one_hot_for_a_dice_loss(backend, ignore):
    labels = backend.put(torch.tensor([[[0, 2], [ignore, 1]]], dtype=torch.uint8))
    encoded = pg.safe_one_hot(labels, 3, ignore_index=ignore, dim=1, dtype=torch.float16)
    expected = torch.stack([(labels == c) & (labels != ignore) for c in range(3)], 1).half()
    assert (
        torch.equal(encoded, expected)
        and encoded.dtype == torch.float16
        and encoded.is_contiguous()
    )
    assert pg.safe_one_hot(labels, ignore_index=ignore).shape == (1, 2, 2, 3)


def test_one_hot_refuses():
    labels = torch.tensor([0, -1, 3])
    assert report_of(pg.safe_one_hot, labels, 3).values == [-1, 3]
    assert report_of(pg.safe_one_hot, labels).values == [-1]
    for options in {"num_classes": 0}, {"dim": 2}:
        with pytest.raises(ValueError, match=next(iter(options))):
            pg.safe_one_hot(labels, **options)


WEIGHT, LABELS, SOFT = (
    torch.tensor([0.5, 1.0, 2.0]),
    torch.tensor([0, 1, 2, 2]),
    torch.linspace(0, 1, 12).view(4, 3),
)


@pytest.mark.parametrize(
    ("name", "options", "good", "bad"),
    [
        (
            "CrossEntropyLoss",
            {"weight": WEIGHT, "ignore_index": 1, "label_smoothing": 0.1, "reduction": "sum"},
            (SOFT, LABELS),
            (SOFT, LABELS + 1),
        ),
        (
            "NLLLoss",
            {"weight": WEIGHT, "ignore_index": 1, "reduction": "none"},
            (SOFT, LABELS),
            (SOFT, LABELS + 1),
        ),
        ("BCELoss", {"weight": WEIGHT, "reduction": "sum"}, (SOFT, SOFT), (SOFT + 1, SOFT)),
        (
            "BCEWithLogitsLoss",
            {"weight": WEIGHT, "pos_weight": WEIGHT + 1, "reduction": "none"},
            (SOFT, SOFT),
            (SOFT, SOFT + 1),
        ),
        (
            "Embedding",
            {"num_embeddings": 3, "embedding_dim": 2, "padding_idx": 1, "max_norm": 0.5},
            (LABELS,),
            (LABELS + 1,),
        ),
    ],
)
def test_modules_stand_in_for_torchs(name, options, good, bad):
    ours, torchs = getattr(pg.nn, name)(**options), getattr(torch.nn, name)(**options)
    assert isinstance(ours, type(torchs))
    ours.load_state_dict(torchs.state_dict())
    torch.testing.assert_close(ours(*good), torchs(*good))
    assert report_of(ours, *bad).count > 0


def test_a_module_can_allow_a_nan_loss():
    assert pg.nn.CrossEntropyLoss(allow_nonfinite=True)(SOFT * torch.nan, LABELS).isnan()
