import math

import pytest
import torch

import pyguard_kernels as pg
from tests.helpers import FLOATS, embedded, report_of

RING_SLOTS = 1024  # as in csrc/cuda/slots.h


def gradients(backend):
    tensors = [
        embedded(torch.ones(1 + 37 * i, dtype=FLOATS[i % 4]), offset=i % 5, poison=math.nan)
        for i in range(200)
    ]
    tensors[50] = torch.ones(3, 4, 5, 6).to(memory_format=torch.channels_last)
    tensors[60] = torch.ones(9, 9)[::2, 1:]
    tensors[70] = torch.ones(0)
    tensors[80] = torch.ones(4, dtype=torch.int64)
    tensors[90] = None
    return [backend.put(t) for t in tensors]


@pytest.mark.parametrize("index", [0, 50, 60, 61, 160, 199])
def test_the_first_bad_tensor_of_a_list_is_named(backend, index):
    tensors = gradients(backend)
    assert pg.check_finite(tensors) is tensors
    place = tuple(size // 2 for size in tensors[index].shape)
    tensors[index][place] = -math.inf
    if index < 198:
        tensors[index + 2][0] = math.nan
    report = report_of(pg.check_finite, tensors, name="grads")
    assert (report.name, report.count, report.positions, report.values) == (
        f"grads[{index}]",
        1,
        [place],
        [-math.inf],
    )


def test_dicts_pairs_and_iterators_give_their_names(backend):
    model = torch.nn.Linear(2, 2).to(backend.device)
    model.bias.data[1] = math.nan
    for collection in model.state_dict(), model.named_parameters(), list(model.named_parameters()):
        assert report_of(pg.check_finite, collection).name == "bias"
    assert report_of(pg.check_finite, model.parameters()).name == "tensor[1]"
    assert report_of(pg.check_finite, {7: model.bias}).name == "tensor[7]"


def test_a_list_may_mix_arrays_and_tensors():
    assert (
        report_of(pg.check_finite, [torch.ones(2), torch.tensor([math.inf]).numpy()]).name
        == "tensor[1]"
    )


def test_a_list_takes_few_launches(emulator):
    pg.check_finite([torch.ones(3, dtype=FLOATS[i % 4]) for i in range(161)])
    assert emulator.calls("launch") == 2


def test_a_failure_leaves_nothing_for_the_next_user_of_its_slot(gpu):
    good, bad = torch.zeros(5000, device=gpu), torch.full((5000,), math.nan, device=gpu)
    for _ in range(8):
        assert report_of(pg.check_finite, {"first": bad, "last": good}).name == "first"
    for _ in range(RING_SLOTS - 12):
        pg.check_finite(good[:1])
    for _ in range(8):
        assert report_of(pg.check_finite, {"first": good, "last": bad}).name == "last"
