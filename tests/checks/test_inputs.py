"""Every kind of thing that a check may be handed: it is checked, or refused by name."""

import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import pyguard_kernels as pg
from pyguard_kernels.runtime import kinds
from tests.helpers import report_of

T = torch.zeros(3)


@pytest.mark.parametrize(
    ("call", "error", "named"),
    [
        (lambda: pg.check_index(T, -1), ValueError, "n must not be negative"),
        (lambda: pg.check_index(T, 2.0), TypeError, "n must be an integer"),
        (lambda: pg.check_index(T, True), TypeError, "n must be an integer"),
        (lambda: pg.check_index(T, 2, ignore_index="x"), TypeError, "ignore_index"),
        (lambda: pg.check_index([1], 2, name="labels"), TypeError, "labels must be a tensor"),
        (lambda: pg.check_index(b"ab", 2), TypeError, "not bytes"),
        (lambda: pg.check_range(T, 2, 1), ValueError, "low"),
        (lambda: pg.check_range(T, 0, math.nan), ValueError, "high"),
        (lambda: pg.check_range(T, None, 1), TypeError, "low"),
        (lambda: pg.check_finite(T.to_sparse()), TypeError, "sparse"),
        (lambda: pg.check_finite(T.to(torch.complex64)), TypeError, "complex64"),
        (lambda: pg.check_finite(T.to(torch.float8_e4m3fn)), TypeError, "float8"),
        (
            lambda: pg.check_finite(torch.nested.nested_tensor([T], layout=torch.jagged)),
            TypeError,
            "nested",
        ),
        (lambda: pg.check_finite(np.array(["a"])), TypeError, "dtype"),
        (lambda: pg.check_finite(np.array([1j])), TypeError, "complex"),
        (lambda: pg.check_finite([T, 1.0]), TypeError, r"tensor\[1\]"),
        (lambda: pg.check_finite(1.0), TypeError, "float"),
        (lambda: pg.check_finite(None), TypeError, "NoneType"),
        (lambda: pg.check_dtype(T), TypeError, "dtypes"),
        (lambda: pg.check_dtype(T, "float32"), TypeError, "dtypes"),
        (lambda: pg.safe_cast(T, torch.complex64), TypeError, "dtype"),
        (lambda: pg.safe_cast(T.numpy(), torch.bfloat16), TypeError, "bfloat16"),
    ],
)
def test_a_wrong_argument_is_named(call, error, named):
    with pytest.raises(error, match=named):
        call()


def test_checks_return_their_argument():
    for t in T, T.numpy(), T.to("meta"), torch.nn.Parameter(T):
        assert pg.check_index(t, np.int64(1)) is t
        assert (
            pg.check_finite(t)
            is pg.check_probability(t)
            is pg.check_range(t, np.float32(0), 0)
            is t
        )
        assert pg.check_dtype(t, torch.int8, np.float32) is t


def numpy_layouts():
    values = np.arange(24, dtype=np.int32).reshape(4, 6)
    records = np.zeros((4, 6), dtype=[("pad", "u1"), ("value", "i4")])
    records["value"] = values
    frozen = values.copy()
    frozen.flags.writeable = False
    yield from (
        values[::-1, ::-2],
        values.T,
        values.astype(">i2"),
        values.astype("f2"),
        records["value"],
        frozen,
    )
    yield from (np.broadcast_to(values, (2, 4, 6)), np.array(23), np.uint64(23))


@pytest.mark.parametrize("array", list(numpy_layouts()))
def test_numpy_arrays_of_any_layout(array):
    pg.check_index(array, 24)
    report = report_of(pg.check_index, array, 11)
    assert report.positions == [tuple(p) for p in np.argwhere(array >= 11)[:8]]
    assert report.count == (array >= 11).sum()


def test_a_bool_stored_as_255_is_one():
    array = np.array([0, 255] * 50, dtype=np.uint8).view(bool)
    pg.check_index(array, 1, ignore_index=1)
    assert report_of(pg.check_index, array, 1).values == [1] * 8


def test_safe_cast_casts():
    assert pg.safe_cast(np.array([3.0]), np.uint8).dtype == np.uint8
    t = torch.tensor([3.0], requires_grad=True)
    pg.safe_cast(t, torch.float16).sum().backward()
    assert t.grad == 1
    assert report_of(pg.safe_cast, torch.tensor([300]), torch.uint8).kind == "dtype"


def test_check_dtype_says_what_a_cast_would_lose():
    assert "lossless" in str(report_of(pg.check_dtype, torch.tensor([3.0]), torch.int64))
    report = report_of(pg.check_dtype, torch.tensor([3.0, 0.5]), torch.int64)
    assert (report.kind, report.positions, report.values) == ("dtype", [(1,)], [0.5])


def test_a_lazily_negated_tensor_is_read_as_its_values():
    t = torch.tensor([1 + 1j]).conj().imag
    assert report_of(pg.check_probability, t).values == [-1]
    assert report_of(pg.check_index, torch._neg_view(torch.tensor([1])), 5).values == [-1]


def test_a_subclass_is_checked_and_returned():
    class Mask(torch.Tensor):
        pass

    t = torch.tensor([0, 4]).as_subclass(Mask)
    assert pg.check_index(t, 5) is t
    assert report_of(pg.check_index, t, 4).positions == [(1,)]


def test_a_tensor_without_storage_of_its_own():
    assert report_of(pg.check_range, torch._efficientzerotensor(3), 1, 2).count == 3


def test_under_modes_and_transforms():
    t = torch.tensor([[0.0, 0.5, 1.0], [0.0, 2.0, 1.0]])
    with torch.device("meta"), torch.inference_mode():
        assert report_of(pg.check_probability, t).positions == [(1, 1)]
    with FlopCounterMode(display=False):
        assert pg.check_finite(t) is t
    assert report_of(torch.vmap(pg.check_probability, in_dims=1), t).positions == [(1, 1)]
    assert report_of(torch.func.grad(lambda x: pg.check_probability(x).sum()), t).values == [2]
    assert (
        report_of(
            torch.func.functionalize(lambda x: pg.check_probability(x.clone().add_(1))), t
        ).count
        == 4
    )


def test_a_card_without_kernels_is_checked_on_a_copy(emulator, monkeypatch):
    monkeypatch.setattr(kinds, "_warned_unserved", False)
    monkeypatch.setattr(
        kinds, "readable_copy", lambda t: t.numpy()
    )  # here every tensor is "on the card"
    emulator.lack_kernels()
    with pytest.warns(RuntimeWarning, match="no kernel image.*pip install") as caught:
        assert report_of(pg.check_index, torch.tensor([0, 9]), 5).positions == [(1,)]
        assert report_of(
            pg.safe_cross_entropy, torch.zeros(2, 5), torch.tensor([0, 9])
        ).positions == [(1,)]
    assert len(caught) == 1


def test_the_message_says_what_and_where():
    labels = torch.zeros(2, 3, dtype=torch.int64)
    labels[1, 2] = 150
    lines = str(
        report_of(pg.check_index, labels, 150, ignore_index=255, name="target")
    ).splitlines()
    assert lines[0] == "check_index: 1 of 6 target values is not a class in 0..149"
    assert "helpers.py" in lines[1]
    assert "target[1, 2] = 150" in "".join(lines) and "ignore_index=255" in "".join(lines)
    assert "= 1.0000001" in str(report_of(pg.check_probability, torch.tensor([1.0000001])))
    assert "= 0.100000001" in str(report_of(pg.check_range, torch.tensor([0.1]), 0, 0.1))


def test_the_error_pickles_and_is_no_index_error():
    with pytest.raises(RuntimeError) as caught:
        pg.check_index(torch.tensor([5]), 2)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert not isinstance(copy, IndexError)
    assert (str(copy), copy.report) == (str(caught.value), caught.value.report)


def test_threads_each_get_their_own_report(backend):
    def work(seed):
        t = torch.zeros(20_000, device=backend.device)
        for place in range(seed, 400, 40):
            t[place] = 2
            assert report_of(pg.check_probability, t).positions == [(place,)]
            t[place] = 0
            pg.check_probability(t)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(8)))


class Masks(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        torch.set_num_threads(2)  # the parent's pool did not survive the fork
        return pg.check_index(np.full(1 << 20, index * 9), 5)[:1]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_in_a_forked_worker():
    pg.check_finite(torch.zeros(1 << 22))
    with pg.deferred(all_ranks=True):
        batches = iter(
            torch.utils.data.DataLoader(
                Masks(), num_workers=1, timeout=60, multiprocessing_context="fork"
            )
        )
        assert next(batches) == 0
        with pytest.raises(pg.GuardError, match="1,048,576 of 1,048,576"):
            next(batches)
