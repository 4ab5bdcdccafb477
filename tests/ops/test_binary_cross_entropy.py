import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import pyguard_kernels as pg
from tests.helpers import FLOATS, embedded, report_of, strided
from tests.ops.reference import (
    ENOUGH_TO_COMPARE,
    assert_as_accurate,
    assert_within_bound,
    loss_and_gradient,
)

PLAIN = pg.safe_binary_cross_entropy, F.binary_cross_entropy
LOGITS = pg.safe_binary_cross_entropy_with_logits, F.binary_cross_entropy_with_logits


@given(
    data=st.data(),
    functions=st.sampled_from([PLAIN, LOGITS]),
    dtype=st.sampled_from(FLOATS),
    shape=st.lists(st.sampled_from([1, 2, 7, 16, 67]), max_size=3).filter(
        lambda s: math.prod(s) < 9000
    ),
    target_dtype=st.sampled_from([None, None, torch.bool, torch.uint8, torch.int64]),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    seed=st.integers(0, 2**31),
)
def test_any_combination_of_options(
    backend, data, functions, dtype, shape, target_dtype, reduction, seed
):
    torch.manual_seed(seed)
    values = torch.randn(shape) * 4 if functions is LOGITS else torch.rand(shape) * 0.98 + 0.01
    x = data.draw(strided(values.to(dtype), math.nan))
    target = (
        torch.rand(x.shape).to(dtype)
        if target_dtype is None
        else torch.rand(x.shape).round().to(target_dtype)
    )
    target = embedded(target, data.draw(st.permutations(range(x.dim()))), poison=9)
    weights = {
        name: (torch.rand(x.shape[data.draw(st.integers(0, x.dim())) :]) + 0.5).to(dtype)
        for name in ["weight", "pos_weight"][: 1 + (functions is LOGITS)]
        if data.draw(st.booleans())
    }
    upstream = (torch.rand(x.shape if reduction == "none" else ()) + 0.5).to(dtype)

    def ours(x):
        return functions[0](
            x,
            backend.put(target),
            reduction=reduction,
            **{k: backend.put(w) for k, w in weights.items()},
        )

    def torchs(x):
        return functions[1](
            x, target.to(x), reduction=reduction, **{k: w.to(x) for k, w in weights.items()}
        )

    t, weight, pos_weight = (
        torch.as_tensor(v).double()
        for v in (target, weights.get("weight", 1), weights.get("pos_weight", 1))
    )

    def reduced(terms):
        return terms if reduction == "none" else getattr(terms, reduction)()

    def sides(x):
        """Torch's own gradient is sigmoid(x) - t, which loses digits even in float64."""
        return -weight * pos_weight * t * F.logsigmoid(x), -weight * (1 - t) * F.logsigmoid(-x)

    def exactly(terms):
        return loss_and_gradient(lambda x: reduced(terms(x)), x.double(), upstream)

    if functions is PLAIN:
        exact = loss_and_gradient(torchs, x.double(), upstream)
        scales = [value.abs() for value in exact]
    else:
        exact = exactly(lambda x: sum(sides(x)))
        growth = 1 + x.double().abs() / 8  # exp errs by a rounding of its argument
        scales = (
            exactly(lambda x: sum(sides(x)) * growth)[0],
            exactly(lambda x: (sides(x)[1] - sides(x)[0]) * growth)[1],
        )
    result, torch_result = (
        loss_and_gradient(ours, backend.put(x), upstream),
        loss_and_gradient(torchs, x, upstream),
    )
    assert [(t.shape, t.dtype) for t in result] == [(t.shape, t.dtype) for t in torch_result]
    assert_within_bound(result, exact, scales)
    if values.numel() >= ENOUGH_TO_COMPARE:
        assert_as_accurate(result, torch_result, exact)


def test_a_float64_sum_is_as_exact_as_its_terms(backend):
    p = backend.put(torch.full((30_000,), 0.3, dtype=torch.float64))
    term = PLAIN[0](p[:1], p[:1]).item()
    assert PLAIN[0](p, p, reduction="sum").item() == pytest.approx(30_000 * term, rel=1e-15, abs=0)


@pytest.mark.parametrize("shape", [(211, 223), (3, 13, 4099), (2, 5, 9, 1000)])
@pytest.mark.parametrize("crossed", ["input", "target"])
def test_an_input_and_a_target_in_different_orders(backend, shape, crossed):
    x, target, upstream = torch.randn(shape), torch.rand(shape), torch.rand(shape)
    dims = range(len(shape))
    order = [1, 0] if len(shape) == 2 else [0, *dims[2:], 1]
    if crossed == "input":
        x = embedded(x, order, poison=math.nan)
    else:
        target = embedded(target, order, poison=9)
    ours = loss_and_gradient(
        lambda x: LOGITS[0](x, backend.put(target), reduction="none"), backend.put(x), upstream
    )
    torchs = loss_and_gradient(lambda x: LOGITS[1](x, target, reduction="none"), x, upstream)
    torch.testing.assert_close(ours, torchs)
    place = tuple(size - 1 - dim for dim, size in enumerate(shape))
    target[place] = 2
    assert report_of(LOGITS[0], backend.put(x), backend.put(target)).positions == [place]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("label", [0.0, 1.0])
def test_each_term_from_the_smallest_probability_to_the_largest(backend, dtype, label):
    p = torch.logspace(-44, 0, 500, dtype=dtype)
    p = torch.cat([p, 1 - p, torch.tensor([0.0, -0.0, 1.0])])
    target, upstream = torch.full_like(p, label), torch.ones_like(p)
    ours = loss_and_gradient(
        lambda x: PLAIN[0](x, backend.put(target), reduction="none"), backend.put(p), upstream
    )
    exact = loss_and_gradient(
        lambda x: PLAIN[1](x, target.double(), reduction="none"), p.double(), upstream
    )
    info = torch.finfo(dtype)
    torch.testing.assert_close(ours, exact, rtol=4 * info.eps, atol=info.tiny, check_dtype=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_each_term_of_confident_logits(backend, dtype):
    x = torch.linspace(-80, 80, 641, dtype=dtype)
    ours = loss_and_gradient(
        lambda x: LOGITS[0](x, torch.ones_like(x), reduction="none"),
        backend.put(x),
        torch.ones_like(x),
    )
    exact = -F.logsigmoid(x.double()), -torch.sigmoid(-x.double())
    # A GPU's exp errs by a rounding of its argument.
    roundings = 4 + x.abs() / 2 * (backend.name in ("cuda", "emulated"))
    for mine, truth in zip(ours, exact, strict=True):
        assert ((mine - truth).abs() <= roundings * torch.finfo(dtype).eps * truth.abs()).all()


@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_every_16_bit_value_is_read_and_rounded_as_torch_does(backend, dtype):
    every = torch.arange(2**16).to(torch.int16).view(dtype)
    x = torch.full(every.shape, -200.0, dtype=dtype)  # each term is exactly 200 * weight
    loss = LOGITS[0](
        backend.put(x),
        backend.put(torch.ones_like(x)),
        backend.put(every),
        reduction="none",
        allow_nonfinite=True,
    )
    torch.testing.assert_close(
        loss.cpu(), (every.float() * 200).to(dtype), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize(
    ("function", "name", "value"),
    [
        *((PLAIN[0], name, value) for name in ("input", "target") for value in (1.0000001, -1e-45)),
        *((PLAIN[0], name, value) for name in ("input", "target") for value in (math.nan, 255)),
        # The first values past what rounding explains.
        *(
            (LOGITS[0], "target", value)
            for value in (1 + 5 * 2**-23, -4.001 * 2**-23, math.nan, 255)
        ),
    ],
)
def test_a_value_outside_zero_to_one(backend, value, function, name):
    tensors = {key: torch.full((70, 61), 0.5).T for key in ("input", "target")}
    tensors[name][60, 0] = tensors[name][1, 69] = value
    report = report_of(
        function, **{key: backend.put(t) for key, t in tensors.items()}, allow_nonfinite=True
    )
    assert (report.kind, report.name, report.count, report.positions) == (
        "range",
        name,
        2,
        [(1, 69), (60, 0)],
    )


@pytest.mark.exhaustive
def test_more_tiles_than_a_grid_has_blocks(backend):
    x, target = torch.randn(2, 2_200_001, dtype=torch.float64).sigmoid()
    torch.testing.assert_close(
        PLAIN[0](backend.put(x), backend.put(target)).cpu(), PLAIN[1](x, target)
    )


def test_a_target_is_judged_in_its_own_dtype(backend):
    for target in (
        torch.tensor([1 + 1e-12], dtype=torch.float64),
        torch.tensor([255], dtype=torch.uint8),
    ):
        assert (
            report_of(LOGITS[0], backend.put(torch.zeros(1)), backend.put(target)).values
            == target.tolist()
        )


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_logit_that_is_not_finite(backend, value):
    x, target = torch.tensor([0.0, value, value]), torch.tensor([0.0, 0.0, 1.0])
    report = report_of(LOGITS[0], backend.put(x), backend.put(target))
    assert (report.kind, report.name, report.positions) == ("finite", "input", [(1,), (2,)])
    loss = LOGITS[0](backend.put(x), backend.put(target), reduction="none", allow_nonfinite=True)
    torch.testing.assert_close(loss.cpu(), LOGITS[1](x, target, reduction="none"), equal_nan=True)


@pytest.mark.parametrize("name", ["weight", "pos_weight"])
def test_a_weight_that_is_not_finite_or_does_not_fit(backend, name):
    x = backend.put(torch.ones(3))
    report = report_of(LOGITS[0], x, x, **{name: backend.put(torch.tensor([1, math.inf, 1]))})
    assert (report.name, report.positions) == (name, [(1,)])
    report = report_of(LOGITS[0], x, x, **{name: x[:2]})
    assert (report.kind, report.name) == ("shape", name)


def test_shapes_and_dtypes_that_do_not_fit():
    assert report_of(PLAIN[0], torch.zeros(3, 1), torch.zeros(3)).kind == "shape"
    assert report_of(LOGITS[0], torch.zeros(3).long(), torch.zeros(3)).kind == "dtype"
    assert PLAIN[0](torch.zeros(0), torch.zeros(0)).isnan()


@pytest.mark.parametrize("functions", [PLAIN, LOGITS])
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("target_dtype", [None, torch.float32, torch.uint8, torch.bool])
@pytest.mark.parametrize("dtype", FLOATS[:3])
def test_flat_operands_over_several_tiles_and_a_tail(
    gpu, functions, reduction, target_dtype, dtype
):
    count = 2 * 4096 + 300 * 8 + 3
    x = (torch.rand(count) * 0.98 + 0.01).to(dtype)
    target = torch.rand(count).round().to(target_dtype or dtype)
    if target_dtype == torch.bool:
        target.view(torch.uint8).mul_(255)  # as Pillow's are
    upstream = (torch.rand(count if reduction == "none" else ()) + 0.5).to(dtype)
    weights = {"weight": 3.0, "pos_weight": 0.5} if functions is LOGITS else {"weight": 3.0}

    def loss(function, x, target):
        given = {name: torch.tensor(value).to(x) for name, value in weights.items()}
        return function(x, target, reduction=reduction, **given).to(x.dtype)

    def ours(x):
        return loss(functions[0], x, target.to(gpu))

    def torchs(x):
        return loss(
            functions[1],
            x,
            (target.view(torch.uint8) > 0 if target_dtype == torch.bool else target).to(x),
        )

    assert_as_accurate(
        loss_and_gradient(ours, x.to(gpu), upstream),
        loss_and_gradient(torchs, x, upstream),
        loss_and_gradient(torchs, x.double(), upstream),
    )
    places = [5, 4096 + 7, count - 1]
    x[places] = math.nan
    report = report_of(ours, x.to(gpu))
    assert (report.name, report.positions) == ("input", [(place,) for place in places])
