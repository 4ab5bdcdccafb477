"""Every check against a reference that looks at one Python number at a time."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pyguard_kernels as pg
from pyguard_kernels.diagnosis.evidence import RANGE, Rule
from pyguard_kernels.runtime.reading import describe_values, find_offenders
from tests.conftest import GPU
from tests.helpers import DTYPES, FLOATS, embedded, expect, report_of, strided

SHAPES = st.lists(st.sampled_from([0, 1, 2, 3, 5, 7, 16, 33, 67]), max_size=4).filter(
    lambda s: math.prod(s) < 5000
)
EDGES = [
    0,
    1,
    2,
    100,
    127,
    128,
    156,
    255,
    256,
    257,
    2049,
    65519,
    65520,
    2**24 + 1,
    2**31,
    2**53 + 1,
    2**63,
    2**64,
    10**400,
]
WHOLE_BOUNDS = st.sampled_from(EDGES).flatmap(lambda n: st.sampled_from([n, n - 1, -n, -n - 1]))
BOUNDS = WHOLE_BOUNDS | st.floats(allow_nan=False) | st.sampled_from([0.1, 0.5, -0.0, 1e-45, 6e-8])


def is_index(n, ignore=None, negative=False):
    return lambda v: v == ignore or ((-n if negative else 0) <= v < n and v == int(v))


@st.composite
def tensors(draw, near=()):
    """Mostly one value, with a few planted from the dtype's extremes and the edges in `near`."""
    dtype = draw(st.sampled_from(DTYPES))
    candidates = [0, 1, 2, 3, -1, -100, 255, *(edge + step for edge in near for step in (-1, 0, 1))]
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        extremes = [
            math.nan,
            math.inf,
            info.max,
            info.tiny * info.eps,
            1 + info.eps,
            0.5,
            0.0,
            65520.0,
        ]
        numbers = (
            [float(v) for v in candidates if abs(v) < 1e300] + extremes + [-v for v in extremes]
        )
    else:
        low, high = (
            (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        )
        numbers = [int(v) for v in candidates if low <= v <= high] + [low, high]
    shape = draw(SHAPES)
    values = [draw(st.sampled_from(numbers[:2]) | st.sampled_from(numbers))] * math.prod(shape)
    for _ in range(draw(st.sampled_from([0, 1, 1, 2, 12])) if values else 0):
        values[draw(st.integers(0, len(values) - 1))] = draw(st.sampled_from(numbers))
    poison = math.nan if dtype.is_floating_point else numbers[-1]
    return draw(strided(torch.tensor(values, dtype=dtype).reshape(shape), poison))


@given(
    data=st.data(), n=WHOLE_BOUNDS.map(abs), ignore=st.none() | WHOLE_BOUNDS, negative=st.booleans()
)
def test_check_index(backend, data, n, ignore, negative):
    t = backend.put(data.draw(tensors([n, -n, ignore or 0])))
    expect(
        lambda t: pg.check_index(t, n, ignore_index=ignore, allow_negative=negative),
        t,
        is_index(n, ignore, negative),
    )


@given(data=st.data(), bounds=st.tuples(BOUNDS, BOUNDS).map(sorted))
def test_check_range(backend, data, bounds):
    t = backend.put(data.draw(tensors(bounds)))
    expect(lambda t: pg.check_range(t, *bounds), t, lambda v: bounds[0] <= v <= bounds[1])


@given(t=tensors())
def test_check_finite_and_probability(backend, t):
    expect(pg.check_finite, backend.put(t), math.isfinite)
    expect(pg.check_probability, backend.put(t), lambda v: 0 <= v <= 1)


def survives(dtype):
    # Torch rounds a double to 16 bits by way of float32 on x86 and CUDA, and directly on ARM.
    # The verdict is the stricter one everywhere.
    way = torch.float32 if dtype.itemsize == 2 else dtype
    if dtype.is_floating_point:
        return lambda v: (
            not math.isfinite(v)
            or bool(torch.tensor(float(v), dtype=torch.float64).to(way).to(dtype).isfinite())
        )
    low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return lambda v: low <= v <= high and v == int(v)


@given(
    t=tensors([127, -128, 2**15, 2**16, 65519, 2**31, 2**32, 2**63]), dtype=st.sampled_from(DTYPES)
)
def test_safe_cast(backend, t, dtype):
    verdicts = {}
    rule = survives(dtype)
    expect(
        lambda t: pg.safe_cast(t, dtype),
        backend.put(t),
        lambda v: verdicts[v] if v in verdicts else verdicts.setdefault(v, rule(v)),
    )


@pytest.mark.parametrize("dtype", FLOATS[:3])
def test_safe_cast_refuses_exactly_what_torch_rounds_to_inf(backend, dtype):
    top = torch.finfo(dtype).max
    halfway = top + (2.0 ** math.ceil(math.log2(top)) - top) / 2
    edges = [halfway, halfway - 2.0 ** (math.frexp(halfway)[1] - 25)]
    around = [math.nextafter(edge, to) for edge in edges for to in (0, edge, math.inf)]
    t = backend.put(torch.tensor(around + [-v for v in around], dtype=torch.float64))
    expect(lambda t: pg.safe_cast(t, dtype), t, survives(dtype))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.int8, torch.int16, torch.float16, torch.bfloat16]
)
def test_each_bit_pattern_of_a_narrow_type_is_judged_alone(backend, dtype):
    """The hot loop yields one bit, so a value that it misses could hide among others that fail."""
    every = (
        torch.arange(256**dtype.itemsize)
        .to(torch.uint8 if dtype.itemsize == 1 else torch.int16)
        .view(dtype)
    )
    numbers = every.tolist()
    for check, is_valid in [
        (lambda t: pg.check_index(t, 19, ignore_index=255), is_index(19, 255)),
        (
            lambda t: pg.check_index(t, 130, ignore_index=-128, allow_negative=True),
            is_index(130, -128, True),
        ),
        (lambda t: pg.check_range(t, -3.3, 100), lambda v: -3.3 <= v <= 100),
        (lambda t: pg.check_range(t, -100, 100), lambda v: -100 <= v <= 100),
        (pg.check_probability, lambda v: 0 <= v <= 1),
    ]:
        valid = torch.tensor([is_valid(v) for v in numbers])
        check(backend.put(every[valid]))
        beside_valid = (valid.roll(1) | valid.roll(-1)) & ~valid
        sample = torch.rand(len(valid)) < 100 / len(valid)
        for lane, value in enumerate(
            every[
                beside_valid & (torch.rand(len(valid)) < 0.3 if beside_valid.sum() > 50 else True)
                | sample & ~valid
            ]
        ):
            t = every[valid][:1].repeat(128)
            t[32 + lane % 8] = value
            assert report_of(check, backend.put(t)).count == 1


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.int32, torch.int64])
def test_the_first_and_last_element_count_at_every_length_and_alignment(backend, dtype):
    tile = 16384 // dtype.itemsize
    for length in [*range(1, 36), 63, 64, 65, 255, 256, 257, tile - 1, tile + 1, 9 * tile + 7]:
        for offset in (0, 1, 16 // dtype.itemsize - 1):
            t = backend.put(embedded(torch.zeros(length, dtype=dtype), offset=offset, poison=9))
            pg.check_index(t, 2)
            for place in {0, length // 3, length - 1}:
                t[place] = 2
                assert report_of(pg.check_index, t, 2).positions == [(place,)]
                t[place] = 0


def test_one_bad_value_is_found_anywhere_in_a_strided_or_flat_run(backend):
    for t in (
        backend.put(torch.zeros(700, dtype=torch.int64)),
        backend.put(torch.zeros(9, 11, 30))[:, 1:, ::4],
    ):
        for index in range(0, t.numel(), 1 if backend.name != "emulated" else 7):
            place = torch.unravel_index(torch.tensor(index), t.shape)
            t[place] = 5
            assert report_of(pg.check_index, t, 5).positions == [tuple(map(int, place))]
            t[place] = 0


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.int32, torch.int64])
@pytest.mark.parametrize(
    ("period", "columns"),
    [(2, slice(1)), (5, slice(1, 4)), (7, slice(0, 7, 3)), (31, slice(29)), (40, slice(2, 5))],
)
def test_rows_close_together_are_judged_without_their_gaps(backend, dtype, period, columns):
    t = backend.put(torch.full((2, 70, period), 9, dtype=dtype))[:, 1:-2, columns].fill_(1)
    for check in lambda t: pg.check_index(t, 2), lambda t: pg.check_range(t, 1, 2):
        check(t)
        for row in 0, 1, 32, 65, 66:
            for column in {0, t.shape[2] // 2, t.shape[2] - 1}:
                t[row % 2, row, column] = 3
                assert report_of(check, t).positions == [(row % 2, row, column)]
                t[row % 2, row, column] = 1


def test_bounds_compare_by_value_not_by_bits(backend):
    for value, ignore in (255, -1), (156, -100):
        t = backend.put(torch.tensor([0, value], dtype=torch.uint8))
        assert report_of(pg.check_index, t, 10, ignore_index=ignore).values == [value]
    assert report_of(pg.check_index, backend.put(torch.tensor([2**32 + 1])), 10).values == [
        2**32 + 1
    ]


@pytest.mark.parametrize("dtype", FLOATS)
def test_float_labels_where_the_fraction_bits_run_out(backend, dtype):
    last_exact = int(2 / torch.finfo(dtype).eps)
    for n in [*range(last_exact // 2 - 2, last_exact // 2 + 6), last_exact - 1, last_exact]:
        for value in n - 1.5, n - 1, n, n + 1:
            t = backend.put(torch.full((40,), value, dtype=dtype))
            expect(lambda t, n=n: pg.check_index(t, n), t, is_index(n))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_each_16_bit_float_is_a_label_only_if_it_is_whole(backend, dtype):
    step = 1 if backend.name != "emulated" else 61
    every = torch.arange(0, 2**15, step).to(torch.int16).view(dtype)
    fractions = every[(every != every.trunc()) & (every > 2**-5)]
    pg.check_index(backend.put(every[(every == every.trunc()) & (every < 2**15)]), 2**15)
    for place, value in enumerate(fractions[:: 1 + len(fractions) // 300]):
        t = torch.full((64,), 3.0, dtype=dtype)
        t[place % 64] = value
        assert report_of(pg.check_index, backend.put(t), 2**15).count == 1


def test_flushing_denormals_hides_no_negative_one(backend):
    t = backend.put(torch.tensor([-1e-45] * 40))
    torch.set_flush_denormal(True)
    try:
        assert report_of(pg.check_probability, t).count == 40
    finally:
        torch.set_flush_denormal(False)


def test_the_facts_behind_the_hints(backend):
    labels = torch.randint(0, 40, (3, 50, 70)).permute(2, 0, 1)
    labels[labels == 7] = 255
    for t in labels, labels.float():
        facts = describe_values(backend.put(t), ignore_index=255)
        kept = labels[labels != 255]
        assert (facts.lowest, facts.highest, facts.ignored) == (
            0,
            39,
            labels.numel() - kept.numel(),
        )
        assert facts.seen == set(range(40)) - {7}
        assert (facts.distinct, facts.more_distinct) == (kept.unique()[:16].tolist(), True)
        assert list(facts.last_position) == (labels != 255).nonzero()[-1].tolist()
    facts = describe_values(
        backend.put(torch.tensor([math.nan, math.inf, -math.inf, -math.inf, 0.5, 3.0]))
    )
    assert (facts.nan, facts.positive_inf, facts.negative_inf, facts.fractional, facts.seen) == (
        1,
        1,
        2,
        1,
        {3},
    )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("scale", [1e-6, 1, 40])
@pytest.mark.parametrize("bounds", [(-math.inf, math.inf), (-2.5, 2.75), (1e-7, 3), (-50, -1e-7)])
def test_the_facts_of_mostly_fractional_values(backend, dtype, scale, bounds):
    t = (torch.randn(3, 2600, dtype=torch.float64) * scale).to(dtype)[:, :2501]
    for value in math.nan, -math.inf, 0.0, -0.0, 2, 200:
        t[torch.randint(3, (4,)), torch.randint(2501, (4,))] = value
    t[1, 1000:2100] = 1
    facts = find_offenders(backend.put(t), Rule(RANGE, *bounds, None, "op", "t"))

    numbers = [v for v in t.flatten().tolist() if not math.isnan(v)]
    finite = [v for v in numbers if math.isfinite(v)]
    valid = [v for v in numbers if bounds[0] <= v <= bounds[1]]
    places = (~((t.double() >= bounds[0]) & (t.double() <= bounds[1]))).nonzero().tolist()
    assert (facts.count, facts.nan) == (len(places), t.numel() - len(numbers))
    assert [*facts.positions, facts.last_position] == [*map(tuple, places[:8] + places[-1:])]
    assert (facts.lowest, facts.highest) == (min(numbers), max(numbers))
    assert (facts.lowest_valid, facts.highest_valid) == (min(valid), max(valid))
    assert facts.fractional == sum(v != int(v) for v in finite)
    assert facts.seen == set(finite) & set(range(256))


def test_a_large_tensor_gives_one_report_on_any_number_of_threads(backend):
    t = torch.zeros(5, 301, 307).permute(1, 2, 0)
    t[torch.rand(t.shape) < 1e-4] = math.inf
    threads = torch.get_num_threads()
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            expect(pg.check_finite, backend.put(t), math.isfinite)
    finally:
        torch.set_num_threads(threads)


def test_more_dimensions_than_the_kernels_take(backend):
    t = torch.zeros([2] * 14).permute(*reversed(range(14)))
    t[(1, 0) * 7] = 2
    assert report_of(pg.check_probability, backend.put(t)).positions == [(1, 0) * 7]


def test_a_broadcast_tensor_is_counted_without_being_walked(backend):
    t = backend.put(torch.tensor([0, 5, 6])).view(1, 3, 1).expand(2**20, 3, 2**20)
    report = report_of(pg.check_index, t, 6)
    assert (report.count, report.positions) == (2**40, [(0, 2, i) for i in range(8)])


@pytest.mark.slow
def test_offsets_past_two_to_the_31(backend):
    t = torch.empty(2**32 + 9, dtype=torch.uint8, device=backend.device)[:: 2**31 + 4].zero_()
    t[2] = 7
    assert report_of(pg.check_index, t, 7).positions == [(2,)]


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", *GPU])
def test_more_than_two_to_the_31_elements(device):
    t = torch.zeros(2**31 + 77, dtype=torch.uint8, device=device)
    pg.check_index(t, 1)
    t[-1] = 1
    assert report_of(pg.check_index, t, 1).positions == [(2**31 + 76,)]
