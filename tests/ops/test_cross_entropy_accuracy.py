import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import pyguard_kernels as pg
from tests.conftest import Backend
from tests.helpers import FLOATS, INTEGERS, bits_of, embedded
from tests.ops.reference import (
    ENOUGH_TO_COMPARE,
    assert_as_accurate,
    assert_within_bound,
    exact_cross_entropy,
    loss_and_gradient,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*the mean is 0/0:pyguard_kernels.GuardWarning")


def compare(backend, logits, labels, weight=None, label_dtype=torch.int64, **options):
    upstream = (torch.rand(labels.shape if options.get("reduction") == "none" else ()) + 0.5).to(
        logits.dtype
    )
    on_device, before = backend.put(logits), logits.clone()
    stored = backend.put(
        embedded(labels.to(label_dtype), reversed(range(labels.dim())), poison=1)
        if label_dtype != torch.int64
        else labels
    )
    ours = loss_and_gradient(
        lambda x: pg.safe_cross_entropy(x, stored, backend.put(weight), **options),
        on_device,
        upstream,
    )

    def torchs(x):
        return F.cross_entropy(x, labels, weight if weight is None else weight.to(x), **options)

    exact, scales = exact_cross_entropy(logits, labels, upstream, weight, **options)
    torch.testing.assert_close(
        exact,
        loss_and_gradient(torchs, logits.double(), upstream),
        rtol=1e-11,
        atol=1e-13,
        equal_nan=True,
    )
    torch_result = loss_and_gradient(torchs, logits.contiguous(), upstream)
    assert [(t.shape, t.dtype) for t in ours] == [(t.shape, t.dtype) for t in torch_result]
    assert_within_bound(ours, exact, scales)
    if (labels != options.get("ignore_index", -100)).sum() >= ENOUGH_TO_COMPARE:
        assert_as_accurate(ours, torch_result, exact)
    assert torch.equal(bits_of(on_device.cpu()), bits_of(before))


@given(
    data=st.data(),
    dtype=st.sampled_from(FLOATS),
    classes=st.sampled_from([1, 2, 3, 4, 7, 8, 15, 16, 19, 33, 64, 150, 257, 600]),
    positions=st.lists(st.sampled_from([1, 2, 3, 8, 17, 40]), max_size=4).filter(
        lambda s: math.prod(s) <= 1400
    ),
    label_dtype=st.sampled_from(INTEGERS),
    weighted=st.booleans(),
    smoothing=st.sampled_from([0.0, 0.0, 0.1, 1.0]),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    seed=st.integers(0, 2**31),
)
def test_any_combination_of_options(
    backend, data, dtype, classes, positions, label_dtype, weighted, smoothing, reduction, seed
):
    torch.manual_seed(seed)
    shape = [*positions[:1], classes, *positions[1:]]
    values = (torch.randn(shape) * 3).to(dtype)
    dims = list(range(len(shape)))
    order = data.draw(
        st.sampled_from([dims, dims[:1] + dims[2:] + dims[1:2]]) | st.permutations(dims)
    )
    logits = embedded(
        values,
        order,
        data.draw(st.sampled_from([1, 1, 1, 2])),
        data.draw(st.sampled_from([0, 0, 1])),
        math.nan,
    )
    top = 1 if label_dtype == torch.bool else torch.iinfo(label_dtype).max
    ignore = data.draw(st.sampled_from([-100, 0, min(255, top)]))
    labels = torch.randint(0, min(classes, top + 1), positions)
    if ignore >= 0 or label_dtype.is_signed:
        labels[torch.rand(positions) < data.draw(st.sampled_from([0, 0.3, 0.95]))] = ignore
    weight = (torch.rand(classes) + 0.1).to(dtype) if weighted else None
    compare(
        backend,
        logits,
        labels,
        weight,
        label_dtype,
        ignore_index=ignore,
        label_smoothing=smoothing,
        reduction=reduction,
    )


LAYOUTS = {
    "planes": lambda: torch.randn(2, 19, 40, 56),
    "odd planes": lambda: torch.randn(2, 70, 33, 35),
    "cropped planes": lambda: torch.randn(2, 5, 20, 70)[..., 1:, :50],
    "two planes": lambda: torch.randn(2, 2, 70, 71),
    "transposed planes": lambda: torch.randn(2, 11, 43, 57).mT,
    "two transposed planes": lambda: torch.randn(2, 2, 43, 57).mT,
    "batch innermost": lambda: torch.randn(9, 5, 4, 70).permute(3, 1, 0, 2),
    "channels-last": lambda: torch.randn(2, 19, 40, 31).to(memory_format=torch.channels_last),
    "two channels last": lambda: torch.randn(2, 2, 70, 71).to(memory_format=torch.channels_last),
    "many channels last": lambda: torch.randn(2, 150, 9, 11).to(memory_format=torch.channels_last),
    "rows of whole packets": lambda: torch.randn(700, 24),
    "few positions": lambda: torch.randn(2, 700, 5),
    "rows": lambda: torch.randn(70, 1000),
    "long odd rows": lambda: torch.randn(5, 50257),
    "many long rows": lambda: torch.randn(520, 4100),
    "shifted language model": lambda: torch.randn(3, 6, 4099)[:, :-1].transpose(1, 2),
    "shifted, few classes": lambda: torch.randn(3, 9, 40)[:, :-1].transpose(1, 2),
    "expanded": lambda: torch.randn(1, 20, 1).expand(4, 20, 30),
}


def in_dtype(t, dtype):
    storage = torch.randn(t.untyped_storage().nbytes() // 4).to(dtype)
    return storage.as_strided(t.shape, t.stride(), t.storage_offset())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("dtype", "fancy"), [(torch.float32, True), (torch.bfloat16, False)])
def test_each_kernel_over_several_tiles(backend, layout, dtype, fancy):
    logits = in_dtype(LAYOUTS[layout](), dtype)
    labels = torch.randint(0, logits.shape[1], logits[:, 0].shape)
    labels.view(-1)[::3] = -100
    options = {"weight": torch.rand(logits.shape[1]), "label_smoothing": 0.2, "reduction": "none"}
    compare(backend, logits, labels, **(options if fancy else {}))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("transposed_in", ["forward", "backward"])
def test_a_hook_may_change_the_layout_of_what_is_saved(backend, transposed_in, dtype):
    values, labels = torch.randn(2, 5, 17, 19).half().float(), torch.randint(0, 5, (2, 17, 19))
    layouts = [lambda t: t.mT.contiguous().mT, torch.Tensor.contiguous]
    first, second = layouts if transposed_in == "forward" else layouts[::-1]

    def pack(t):
        return second(t) if t.dim() == 4 else t.to(dtype).float() if t.is_floating_point() else t

    def hooked(x):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t):
            return pg.safe_cross_entropy(x, backend.put(labels), reduction="sum")

    one = torch.tensor(1.0)
    ours = loss_and_gradient(hooked, backend.put(first(values)), one)
    torchs = loss_and_gradient(lambda x: F.cross_entropy(x, labels, reduction="sum"), values, one)
    torch.testing.assert_close(ours, torchs, rtol=1e-5, atol=8 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("label_dtype", INTEGERS)
def test_whole_packets_of_labels_at_any_address(gpu, label_dtype, offset):
    logits, labels = torch.randn(2, 2, 24).bfloat16(), torch.randint(0, 2, (2, 24))
    stored = Backend(gpu).put(embedded(labels.to(label_dtype), offset=offset, poison=1))
    loss = pg.safe_cross_entropy(logits.to(gpu), stored, reduction="none")
    torch.testing.assert_close(loss.cpu(), F.cross_entropy(logits, labels, reduction="none"))


@pytest.mark.exhaustive
@pytest.mark.parametrize("shape", [(2, 2, 600_000), (2_300_000, 2), (2_300_000, 3), (36_000, 160)])
def test_more_tiles_than_a_grid_has_blocks(gpu, shape):
    logits = torch.randn(shape, dtype=torch.float64)
    compare(Backend(gpu), logits, torch.randint(0, 2, logits[:, 0].shape), reduction="none")


SMALL = [(40, 2), (2, 2, 48), (40, 5), (9, 300), (3, 5000), (2, 21, 48), (2, 21, 7)]


@pytest.mark.parametrize("shape", SMALL)
@pytest.mark.parametrize("offset", [1e4, -1e4, -3e38, 3e38])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_logits_far_from_zero(backend, shape, offset, smoothing):
    logits = torch.randn(shape) + offset
    compare(
        backend, logits, torch.randint(0, shape[1], logits[:, 0].shape), label_smoothing=smoothing
    )


@pytest.mark.parametrize("shape", SMALL)
@pytest.mark.parametrize("mask", [-math.inf, torch.finfo(torch.float32).min])
def test_all_but_the_last_classes_masked(backend, shape, mask):
    logits = torch.randn(shape)
    logits[:, :-2] = mask
    compare(backend, logits, torch.full(logits[:, 0].shape, shape[1] - 1))


@pytest.mark.parametrize("shape", SMALL)
def test_the_true_class_gradient_of_a_confident_bfloat16_row(backend, shape):
    logits = torch.zeros(shape, dtype=torch.bfloat16)
    logits[:, 1] = math.log(999 * (shape[1] - 1))
    labels = backend.put(torch.ones(logits[:, 0].shape, dtype=torch.int64))
    _, gradient = loss_and_gradient(
        lambda x: pg.safe_cross_entropy(x, labels, reduction="sum"),
        backend.put(logits),
        torch.tensor(1.0),
    )
    torch.testing.assert_close(
        gradient[:, 1].double(), logits.double().softmax(1)[:, 1] - 1, rtol=0.01, atol=0
    )


@pytest.mark.parametrize("upstream", [0.7, 1.1, 1.3])
def test_a_single_class_has_no_gradient_under_smoothing(backend, upstream):
    labels = backend.put(torch.zeros(3, dtype=torch.int64))
    _, gradient = loss_and_gradient(
        lambda x: pg.safe_cross_entropy(x, labels, label_smoothing=0.1),
        backend.put(torch.randn(3, 1)),
        torch.tensor(upstream),
    )
    assert not gradient.any()


def test_every_gradient_element_at_262144_classes(backend):
    logits, labels = torch.randn(2, 262_144), torch.tensor([0, 262_143])
    _, gradient = loss_and_gradient(
        lambda x: pg.safe_cross_entropy(x, backend.put(labels)),
        backend.put(logits),
        torch.tensor(1.0),
    )
    exact = (logits.double().softmax(1) - F.one_hot(labels)) / 2
    torch.testing.assert_close(gradient.double(), exact, rtol=5e-6, atol=0)


def test_a_float16_mean_over_more_than_65504_rows(backend):
    logits, labels = (
        torch.zeros(70_000, 2, dtype=torch.float16),
        torch.zeros(70_000, dtype=torch.int64),
    )
    loss, gradient = loss_and_gradient(
        lambda x: pg.safe_cross_entropy(x, backend.put(labels)),
        backend.put(logits),
        torch.tensor(1024.0),
    )
    assert loss == torch.tensor(math.log(2)).half()
    assert torch.all(gradient[:, 1] == torch.tensor(512 / 70_000).half())


@pytest.mark.parametrize("ignore", [-100, -1, 5, 2**40])
def test_the_weight_is_not_read_at_the_ignored_label(backend, ignore):
    weight = embedded(torch.rand(5), poison=math.nan)
    compare(
        backend,
        torch.randn(4, 5),
        torch.tensor([0, ignore, 4, ignore]),
        weight,
        ignore_index=ignore,
    )


@pytest.mark.slow
@pytest.mark.parametrize("far_dim", [0, 1])
def test_offsets_past_two_to_the_31(backend, far_dim):
    strides = (2**31 + 8, 1) if far_dim == 0 else (1, 2**31 + 8)
    shape = (2, 40) if far_dim == 0 else (40, 2)
    logits = torch.empty(2**31 + 48, dtype=torch.bfloat16, device=backend.device).as_strided(
        shape, strides
    )
    logits.copy_(torch.randn(shape))
    labels, upstream = torch.ones(shape[0], dtype=torch.int64), torch.tensor(1.0)
    ours = loss_and_gradient(
        lambda x: pg.safe_cross_entropy(x, backend.put(labels)), logits, upstream
    )
    exact = loss_and_gradient(lambda x: F.cross_entropy(x, labels), logits.cpu().double(), upstream)
    assert_as_accurate(ours, [t.bfloat16() for t in exact], exact)


@pytest.mark.parametrize("shape", [(3, 7, 90, 91), (300, 700)])
def test_results_repeat_bit_for_bit(backend, shape):
    logits = backend.put(torch.randn(shape))
    labels = backend.put(torch.randint(0, 7, logits[:, 0].shape))
    threads, runs = torch.get_num_threads(), []
    torch.use_deterministic_algorithms(True)
    try:
        for count in 1, 2, 3:
            torch.set_num_threads(count)
            runs.append(
                loss_and_gradient(
                    lambda x: pg.safe_cross_entropy(x, labels), logits, torch.tensor(1.0)
                )
            )
    finally:
        torch.set_num_threads(threads)
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(a, b) for run in runs for a, b in zip(run, runs[0], strict=True))
