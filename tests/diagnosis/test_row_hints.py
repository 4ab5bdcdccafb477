import pytest
import torch

from tests.diagnosis.helpers import advice, causes, rows


def test_an_added_pad_token():
    text = advice([[1, 5, 7, 2], [1, 3, 8, 8]], rows(8))
    assert "equals the table size" in text and "pad token" in text and "len(tokenizer)" in text


@pytest.mark.parametrize("padded", [slice(100, None), slice(-1, None), slice(None, 20)])
def test_a_pad_token_on_either_side_of_long_rows(padded):
    ids = torch.randint(2747, (16, 128))
    ids[3:, padded] = 2747
    text = advice(ids, rows(2747))
    assert "last valid id is 2746" in text and "pad token" in text and "positions" not in text


def test_an_id_within_a_row_is_not_called_padding():
    assert "row's end" not in advice([[1, 8, 7, 2]], rows(8))


@pytest.mark.parametrize(
    ("n", "length", "start"), [(6, 6, 2), (512, 513, 0), (514, 600, 2), (77, 4096, 0)]
)
@pytest.mark.parametrize("layout", [lambda t: t, lambda t: t[None], lambda t: t.expand(9, -1).T])
def test_position_ids(n, length, start, layout):
    text = advice(layout(torch.arange(length) + start), rows(n))
    assert f"count up from {start}" in text
    assert f"to {n - start} or" in text and f"to {length + start} rows" in text
    assert "resize_token_embeddings" not in text and "tokenizer" not in text


def test_position_ids_with_padding():
    mask = torch.ones(3, 20, dtype=torch.long)
    mask[0, 9:] = 0
    assert "count up from 2" in advice(mask.cumsum(1) * mask + 1, rows(16))
    mask = (torch.arange(20) >= torch.tensor([[1], [2], [3]])).long()
    assert causes((mask.cumsum(1) - 1).clamp(min=0), rows(16)) == ["position_ids"]


def test_one_decoding_step_could_be_a_position_or_a_token():
    text = advice([[1024]], rows(1024))
    assert "position" in text and "token" in text


def test_tokens_beyond_the_table():
    assert "added" in advice([[5, 30524, 9, 30522]], rows(30522))
    assert "tokenizer belongs" in advice(torch.randint(50257, (4, 128)), rows(30522))
    assert "positions" not in advice(torch.randint(12, (4, 128)), rows(8))


def test_markers_fed_as_ids():
    assert "labels only" in advice([[4, 2, -100, -100]], rows(8))
    assert causes([[4, 2, -1]], rows(8)) == ["minus_one"]
    assert "void" not in advice([[4, 2, 255]], rows(8))


def with_id(value, size=32000, shape=(8, 512)):
    ids = torch.randint(size, shape)
    ids[3, 7] = value
    return ids


@pytest.mark.parametrize(("size", "value"), [(32000, 40000), (32000, 10**7), (50, 77), (50, -9)])
def test_one_stray_id_among_many_is_a_corrupt_sample(size, value):
    ids = with_id(value, size)
    text = advice(ids, rows(size))
    assert causes(ids, rows(size)) == ["few_bad_ids"]
    assert "1 of 4,096, all in row 3" in text and "corrupt sample" in text
    assert "renumber" not in text and "carry on" not in text


@pytest.mark.parametrize(("value", "length"), [(32000, 512), (32005, 512), (40000, 10)])
def test_one_id_that_has_another_reading_may_still_be_corrupt(value, length):
    text = advice(with_id(value, shape=(4, length)), rows(32000))
    assert "may be corrupt" in text and "carry on" not in text


def test_many_ids_past_the_table_are_no_corrupt_sample():
    text = advice(torch.randint(50257, (8, 512)), rows(32000))
    assert "carry on" in text and "corrupt" not in text
