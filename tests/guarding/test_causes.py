"""Mistakes from real bug reports, in plain torch, and what the guard must and must not say."""

import pytest
import torch
import torch.nn.functional as F
from torch import tensor

import pyguard_kernels as pg

CASES = []


def case(op, name, says, never=(), first=None):
    def add(mistake):
        CASES.append(pytest.param(mistake, op, name, says, never, first, id=mistake.__name__))

    return add


def _segment(classes, mask, **options):
    return F.cross_entropy(torch.zeros(len(mask), classes, *mask.shape[1:]), mask, **options)


@case("cross_entropy", "target", ["one past the last class", "unlabelled", "subtract 1"])
def zero_means_unlabelled():
    _segment(150, torch.arange(151).repeat(4).view(1, 4, 151), ignore_index=255)


@case("embedding", "input", ["equals the table size", "last valid id is 2746"], first=(0, 2))
def padding_id():
    F.embedding(tensor([[5, 9, 2747, 2747]]), torch.zeros(2747, 2))


@case("binary_cross_entropy", "input", ["1.0000001", "clamp", "with_logits"], ["no sigmoid"])
def rounded_past_one():
    F.binary_cross_entropy(tensor([0.5, 1.0000001]), torch.ones(2))


@case("binary_cross_entropy", "input", ["-1e-07", "clamp"], ["no sigmoid"], first=(1,))
def epsilon_subtracted():
    F.binary_cross_entropy(tensor([0.5, 0.0]) - 1e-7, torch.ones(2))


@case("index", "index", ["-4..3", "uninitialised"], first=(1,))
def garbage_index():
    torch.zeros(4, 2)[tensor([0, 4 * 10**18, 4 * 10**18 + 77])]


@case("cross_entropy", "target", ["int32", "int64", "lossless", ".long()"])
def int32_labels():
    F.cross_entropy(torch.zeros(3, 4), tensor([0, 3, 1], dtype=torch.int32))


@case("cross_entropy", "target", ["float32", "whole", ".long()"])
def whole_float_labels():
    F.cross_entropy(torch.zeros(3, 4), tensor([0.0, 3.0, 1.0]))


@case("cross_entropy", "target", ["float32", "would change"], ["use .long()"], first=(1,))
def fractional_labels():
    F.cross_entropy(torch.zeros(3, 4), tensor([0.0, 2.5, 1.0]))


@case("cross_entropy", "input", ["int64", "float32"])
def integer_logits():
    F.cross_entropy(torch.zeros(3, 4, dtype=torch.int64), tensor([0, 3, 1]))


@case("cross_entropy", "target", ["2 of 6", "0..3", "ignore_index=255"], first=(0, 0, 2))
def void_label():
    _segment(4, tensor([[[0, 1, 255], [3, 2, 255]]]))


@case("cross_entropy", "target", ["3 of 6", "> 127"], ["ignore_index=255"], first=(0, 0, 1))
def binary_mask_as_bytes():
    _segment(2, tensor([[[0, 255, 255], [0, 0, 255]]]))


@case("cross_entropy", "target", ["21, 23, 26, 33", "labelTrainIds"], first=(0, 0, 2))
def cityscapes_label_ids():
    _segment(19, tensor([[[7, 8, 26], [21, 23, 33]]]), ignore_index=255)


@case("cross_entropy", "target", ["38, 75, 113", "palette"], first=(0, 0, 1))
def palette_as_grey():
    _segment(4, tensor([[[0, 38], [75, 113]]]))


@case("cross_entropy", "target", ["86, 170, 171", "nearest"], first=(0, 0, 2))
def smoothed_mask():
    smooth = F.interpolate(tensor([[[[1.0, 255.0], [2.0, 255.0]]]]), size=(2, 6), mode="bilinear")
    _segment(3, smooth[:, 0].round().long(), ignore_index=255)


@case("cross_entropy", "target", ["8 of 20", "0 never occurs", "subtract 1"], first=(1,))
def labels_from_one():
    _segment(4, tensor([1, 4, 2, 3, 4] * 4))


@case("nll_loss", "target", ["3 of 4", "ignore_index=-1"], first=(0,))
def minus_one_to_ignore():
    F.nll_loss(torch.zeros(4, 6), tensor([-1, 5, -1, -1]))


@case("cross_entropy", "target", ["3 of 5", "at least 5 outputs"], first=(2,))
def head_too_small():
    _segment(2, tensor([0, 1, 2, 4, 3]))


@case("embedding", "input", ["pad token", "len(tokenizer)"], first=(1, 2))
def added_pad_token():
    torch.nn.Embedding(8, 2)(tensor([[1, 5, 7, 2], [1, 3, 8, 8]]))


@case("embedding", "input", ["positions", "to 4"], ["resize_token_embeddings"], first=(0, 4))
def position_ids():
    torch.nn.Embedding(6, 2)(torch.arange(6)[None] + 2)


@case("embedding", "input", ["labels only"], ["ignore_index"], first=(0, 2))
def labels_as_input_ids():
    F.embedding(tensor([[4, 2, -100, -100]]), torch.zeros(8, 2))


@case("one_hot", "input", ["void", "mask those"], ["ignore_index", "> 127"], first=(1, 0))
def one_hot_of_void():
    F.one_hot(tensor([[0, 1], [255, 1]]), 2)


@case("one_hot", "input", ["0..2", "clamp(min=0)"], ["ignore_index"], first=(1,))
def one_hot_with_inferred_classes():
    F.one_hot(tensor([0, -100, 2]))


@case("scatter_", "index", ["void", "dim 1"], ["ignore_index"], first=(0, 0, 2))
def dice_loss_on_void():
    torch.zeros(1, 3, 4).scatter_(1, tensor([[[0, 1, 255, 2]]]), 1)


@case("gather", "index", ["dim 1", "no negative", "clamp(min=0)"], ["ignore_index"], first=(1, 0))
def gather_of_ignored():
    torch.zeros(3, 5).gather(1, tensor([[2], [-100], [4]]))


@case("index", "index", ["void"], ["ignore_index"], first=(0, 2))
def class_weights_by_label():
    torch.ones(3)[tensor([[0, 1, 255], [2, 2, 1]])]


@case("index", "indices[1]", ["2 of 3", "-3..2", "dim 1", "gather the batch"], first=(1,))
def index_into_a_shard():
    torch.ones(3, 3)[tensor([0, 1, -1]), tensor([2, 5, 4])]


@case("masked_scatter", "source", ["6 elements (3 rows of 2)", "4 (2 rows)"], first=(0, 3, 0))
def more_slots_than_features():
    slots = tensor([[False, True, True, True]])[..., None]
    torch.zeros(1, 4, 2).masked_scatter(slots, torch.ones(2, 2))


@case("multinomial", "input", ["3 of 6", "row 1", "finite and >= 0", "65504"], first=(1, 0))
def sampling_after_overflow():
    torch.multinomial(tensor([[1.0, 2, 3], [1, 7e4, 2]]).half().float().softmax(-1), 1)


@case("multinomial", "input", ["row 0", "sums to 0", "drop_last=True"], first=(0,))
def batch_of_one_masked_out():
    torch.multinomial(torch.ones(1, 1).fill_diagonal_(0), 1)


@case("multinomial", "input", ["row 2", "masked out"], ["drop_last"], first=(2,))
def row_masked_out():
    torch.multinomial(torch.eye(4, 2), 1)


@case("binary_cross_entropy", "input", ["-1.7", "2.4", "with_logits"], first=(1,))
def no_sigmoid():
    F.binary_cross_entropy(tensor([0.3, -1.7, 2.4]), tensor([1.0, 0, 1]))


@case("binary_cross_entropy", "input", ["NaN", "Find the op"], ["help: use clamp", "sigmoid"])
def nan_from_upstream():
    F.binary_cross_entropy(tensor([0.3, torch.nan]), torch.ones(2))


@case("binary_cross_entropy", "target", ["2 of 4", "divide by 255"], first=(0, 1))
def target_as_bytes():
    F.binary_cross_entropy(torch.full((2, 2), 0.5), tensor([[0.0, 255], [255, 0]]))


@case("binary_cross_entropy_with_logits", "target", ["int64", ".float()"])
def integer_binary_target():
    F.binary_cross_entropy_with_logits(torch.zeros(2), tensor([0, 1]))


@case("embedding_bag", "offsets", ["= 3 must be 0", "= 5 exceeds the 3 ids", "each shard"])
def offsets_of_a_shard():
    F.embedding_bag(tensor([3, 4, 5]), torch.ones(6, 2), tensor([3, 5]))


@case("embedding_bag", "offsets", ["= 1 is less than the one before"], ["shard"], first=(2,))
def falling_offsets():
    F.embedding_bag(tensor([3, 4, 5]), torch.ones(6, 2), tensor([0, 2, 1]))


@case("embedding_bag", "input", ["0..5"], first=(1, 0))
def bags_in_rows():
    F.embedding_bag(tensor([[3, 4], [6, 0]]), torch.ones(6, 2))


@case("ctc_loss", "targets", ["1..2 (3 classes, blank=0)", "alphabet size + 1"], first=(0, 1))
def label_outside_the_alphabet():
    F.ctc_loss(torch.full((4, 1, 3), -1.0), tensor([[1, 3, 99]]), [4], [2])


@case("cross_entropy", "target", ["(2, 1, 2, 2)", "(2, 2, 2)", "squeeze(1)"])
def mask_with_a_channel():
    F.cross_entropy(torch.zeros(2, 3, 2, 2), torch.zeros(2, 1, 2, 2, dtype=torch.int64))


@case("cross_entropy", "target", ["(1, 2, 2, 3)", "RGB", "channels are equal"])
def colour_mask():
    F.cross_entropy(torch.zeros(1, 2, 2, 2), torch.full((1, 2, 2, 3), 128))


@case("cross_entropy", "weight", ["(3,)", "(4,)"])
def too_few_class_weights():
    F.cross_entropy(torch.zeros(2, 4), tensor([0, 1]), torch.ones(3))


@case("cross_entropy", "target", ["0..2"], first=(1, 0, 1, 1))
def volume_keeps_its_coordinates():
    volume = torch.ones(2, 2, 2, 2, dtype=torch.int64)
    volume[1, 0, 1, 1] = 3
    _segment(3, volume)


@case("max_unpool1d", "indices", ["0..3"], first=(0, 0, 1))
def unpooling_in_one_dimension():
    F.max_unpool1d(torch.ones(1, 1, 2), tensor([[[0, 4]]]), 2)


@case("repeat_interleave", "repeats", ["sum to 3", "output_size=4"])
def repeats_and_output_size():
    torch.ones(2).repeat_interleave(tensor([1, 2]), output_size=4)


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize(("mistake", "op", "name", "says", "never", "first"), CASES)
def test_the_diagnosis(mistake, op, name, says, never, first, device, fuse):
    with torch.device(device), pg.guard(fuse=fuse), pytest.raises(pg.GuardError) as caught:
        mistake()
    report, text = caught.value.report, " ".join(str(caught.value).split())
    assert (report.op, report.name) == (op, name)
    assert first is None or report.positions[0] == first
    assert f"--> {__file__}:" in text
    assert [words for words in says if words not in text] == []
    assert [words for words in never if words in text] == []


def test_the_line_is_the_users_and_not_that_of_a_subclass():
    class Passing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return super().__torch_function__(function, types, args, kwargs)

    with pg.guard(), pytest.raises(pg.GuardError) as caught:
        torch.zeros(2).as_subclass(Passing)[tensor([2])]
    assert "as_subclass(Passing)[" in str(caught.value)
    assert "__torch_function__" not in str(caught.value)
