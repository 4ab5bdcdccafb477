"""Checks and safe ops under every tracer."""

import contextlib

import pytest
import torch
import torch._dynamo
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import pyguard_kernels as pg
from tests.conftest import GPU
from tests.helpers import FLOATS, INTEGERS, report_of

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning"),
]

USES = {
    "check_index": lambda x, ids: x[pg.check_index(ids, x.shape[0], ignore_index=-1)],
    "check_finite": lambda x, ids: pg.check_finite(x / (ids[:, None] - 99)),
    "check_finite, list": lambda x, ids: pg.check_finite([x, x / (ids[:, None] - 99)])[1],
    "check_finite, dict": lambda x, ids: pg.check_finite({"a": x / (ids[:, None] - 99)})["a"],
    "check_probability": lambda x, ids: x * pg.check_probability(ids[:, None] / 2),
    "check_range": lambda x, ids: x * pg.check_range(ids[:, None], -0.5, 2),
    "check_dtype, safe_cast": lambda x, ids: (
        pg.check_dtype(x, torch.float32) * pg.safe_cast(ids[:, None] * 3, torch.uint8)
    ),
    "unused result": lambda x, ids: (pg.check_index(ids, 3), x + 1)[1],
    "cross_entropy": lambda x, ids: pg.safe_cross_entropy(x, ids, label_smoothing=0.1),
    "module": lambda x, ids, loss=pg.nn.CrossEntropyLoss(reduction="none"): loss(x, ids),  # noqa: B008
    "soft cross_entropy": lambda x, ids: pg.safe_cross_entropy(x, ids[:, None].expand_as(x) / 2),
    "nll_loss": lambda x, ids: pg.safe_nll_loss(x, ids),
    "bce": lambda x, ids: pg.safe_binary_cross_entropy(x[:, 0].sigmoid(), ids / 2),
    "bce with logits": lambda x, ids: pg.safe_binary_cross_entropy_with_logits(
        x[:, 0], ids / 2, pos_weight=ids[:1] + 2.0
    ),
    "embedding": lambda x, ids: pg.safe_embedding(ids, x),
    "upsample": lambda x, ids: pg.safe_cross_entropy(
        torch.stack([x, x.sin()], 2), ids[:, None].expand(-1, 5), upsample=True
    ),
    "dice": lambda x, ids, loss=pg.nn.DiceLoss(cross_entropy=1, batch=True): loss(x, ids),  # noqa: B008
    "overlap_sums": lambda x, ids: pg.overlap_sums(x, ids, activation="sigmoid").intersection,
    "focal": lambda x, ids: pg.safe_sigmoid_focal_loss(x, ids),
    "confusion_matrix": lambda x, ids: x * pg.iou(pg.confusion_matrix(x, ids)).nan_to_num(),
    "one_hot": lambda x, ids: x * pg.safe_one_hot(ids, x.shape[1], ignore_index=1),
}


def inputs(device, rows, classes, bad=False):
    ids = torch.arange(rows, device=device) % 3
    ids[2] = 99 if bad else 2
    return torch.randn(rows, classes, device=device, requires_grad=True), ids


def outcome(function, x, ids):
    result = function(x, ids)
    return result, torch.autograd.grad(result.sum(), x)


@pytest.fixture(params=["cpu", *GPU])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def torch_specialises_on_soft_targets():
    loss = torch.compile(lambda x, y: F.cross_entropy(x, y), dynamic=True, backend="aot_eager")
    try:
        for shape in (5, 4), (7, 6):
            loss(torch.rand(shape, requires_grad=True), torch.rand(shape))
    except torch._dynamo.exc.RecompileError:
        return True
    return False


@pytest.mark.parametrize("name", USES)
@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_graph_for_all_shapes(name, device):
    if name == "soft cross_entropy" and torch_specialises_on_soft_targets():
        pytest.skip("this torch recompiles its own op for each shape, as 2.10 does")
    compiled = torch.compile(USES[name], fullgraph=True, dynamic=True, backend="aot_eager")
    for shape in (5, 4), (7, 6):
        arguments = inputs(device, *shape)
        torch.testing.assert_close(outcome(compiled, *arguments), outcome(USES[name], *arguments))
        bad = inputs(device, *shape, bad=True)
        traced, eager = report_of(compiled, *bad), report_of(USES[name], *bad)
        assert (traced.op, traced.name, traced.positions) == (eager.op, eager.name, eager.positions)


def everything(x, ids):
    return sum(use(x, ids).sum() for use in USES.values())


def test_inductor_inside_checkpoint(device):
    compiled = torch.compile(
        lambda x, ids: checkpoint(everything, x, ids, use_reentrant=False), fullgraph=True
    )
    arguments = inputs(device, 5, 4)
    torch.testing.assert_close(outcome(compiled, *arguments), outcome(everything, *arguments))
    assert report_of(compiled, *inputs(device, 5, 4, bad=True)).positions[0][0] == 2


def test_the_check_comes_before_inductors_own_assert(device):
    compiled = torch.compile(
        lambda x, ids: x[pg.check_index(ids * 2 + 1, x.shape[0])].sin(), fullgraph=True
    )
    assert report_of(compiled, *inputs(device, 7, 4, bad=True)).values == [199]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_check_gives_back_every_dtype_as_it_was(backend, device):
    tensors = [torch.arange(6, device=device).view(2, 3).to(dtype).T for dtype in INTEGERS + FLOATS]
    tensors.append(torch.tensor([-0.0, 1e-45], device=device))
    check = torch.compile(lambda ts: [pg.check_range(t, 0, 5) for t in ts], backend=backend)
    for t, same in zip(tensors, check(tensors), strict=True):
        assert (same.dtype, same.stride(), str(same.tolist())) == (
            t.dtype,
            t.stride(),
            str(t.tolist()),
        )


@pytest.mark.parametrize("is_used", [False, True])
def test_inductor_makes_no_copy_for_a_check(is_used):
    def total(x):
        checked = pg.check_finite(x)
        return (checked if is_used else x).sum()

    compiled, x = torch.compile(total, fullgraph=True), torch.ones(1 << 20)
    assert compiled(x) == len(x)
    with torch.profiler.profile(profile_memory=True) as profile:
        compiled(x)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < x.nbytes
    x[5] = torch.inf
    assert report_of(compiled, x).positions == [(5,)]


def test_a_check_under_vmap_compiles(device):
    compiled = torch.compile(
        torch.vmap(lambda ids: pg.check_index(ids, 3) + 1, in_dims=1), backend="aot_eager"
    )
    ids = torch.tensor([[0, 1, 2], [2, 1, 0]], device=device)
    assert torch.equal(compiled(ids), ids.T + 1)
    assert report_of(compiled, ids * 2).count == 2


def test_compiled_code_defers(gpu):
    compiled = torch.compile(USES["embedding"], fullgraph=True, backend="aot_eager")
    x, ids = inputs(gpu, 5, 4, bad=True)
    with pg.deferred():
        compiled(x, ids)
        assert report_of(pg.flush).values == [99]


@pytest.mark.parametrize("device", GPU)
@pytest.mark.parametrize("guarded", [False, True])
def test_a_check_runs_between_inductors_cuda_graphs(device, guarded):
    lookup = F.embedding if guarded else pg.safe_embedding
    compiled = torch.compile(lambda x, ids: lookup(ids * 1, x.sin()).cos(), mode="reduce-overhead")
    (x, ids), (_, bad) = inputs(device, 5, 4), inputs(device, 5, 4, bad=True)
    with torch.no_grad(), pg.guard() if guarded else contextlib.nullcontext():
        for _ in range(4):  # it warms up, records, and then replays
            torch.testing.assert_close(compiled(x, ids), x.sin()[ids].cos())
        assert report_of(compiled, x, bad).values == [99]
    torch.cuda.synchronize()


class Wrapped(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, ids):
        return self.function(x, ids)


TRACERS = {
    "export": lambda f, args: torch.export.export(Wrapped(f), args).module(),
    "strict export, decomposed": lambda f, args: (
        torch.export.export(Wrapped(f), args, strict=True).run_decompositions().module()
    ),
    "make_fx": lambda f, args: make_fx(Wrapped(f))(*args),
    "make_fx, symbolic": lambda f, args: make_fx(Wrapped(f), tracing_mode="symbolic")(*args),
    "make_fx, pre-dispatch": lambda f, args: make_fx(Wrapped(f), pre_dispatch=True)(*args),
}


@pytest.mark.parametrize(
    "name",
    [
        "check_index",
        "cross_entropy",
        "bce",
        "upsample",
        "dice",
        "confusion_matrix",
        "check_finite, list",
        "unused result",
    ],
)
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_program_keeps_the_check(tracer, name, device):
    arguments = inputs(device, 5, 4)
    program = TRACERS[tracer](USES[name], arguments)
    torch.testing.assert_close(program(*arguments), USES[name](*arguments))
    assert report_of(program, *inputs(device, 5, 4, bad=True)).positions[0][0] == 2


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", ["check_index", "check_probability", "cross_entropy", "embedding"])
def test_jit_trace_keeps_the_check(name, device):
    program = torch.jit.trace(USES[name], inputs(device, 5, 4))
    with pytest.raises(RuntimeError, match="1 of 5"):
        program(*inputs(device, 5, 4, bad=True))


def test_opcheck(device):
    ops, (x, ids) = torch.ops.pyguard, inputs(device, 5, 4)
    p, one = torch.rand_like(x), torch.ones((), device=device)
    options = -100, 0.1, 1, False, torch.float32
    saved = ops.cross_entropy(x, ids, p[0], *options)[1]
    for op, arguments in [
        (
            ops.check,
            (x.T.detach().requires_grad_(), 1, -9.5, 9, None, "op", "name", "value", "", False),
        ),
        (ops.go_ahead, (p.T, 1, -9.5, 9, None, "op", "name", "value", "", False)),
        (ops.cross_entropy, (x, ids, p[0], *options)),
        (ops.cross_entropy, (x.detach()[:, :2], ids % 2, None, *options)),
        (ops.cross_entropy_backward, (one, x.detach(), ids, p[0], saved, *options)),
        (ops.binary_cross_entropy, (x, p, p, None, True, 0, False, torch.float32)),
        (
            ops.binary_cross_entropy_backward,
            (one, x.detach(), p, None, p, True, 1, False, torch.float32),
        ),
    ]:
        torch.library.opcheck(op.default, arguments)


@pytest.mark.parametrize("classes", [2, 3])
def test_a_registered_op_returns_no_stale_memory(device, classes):
    x, ids = torch.randn(5, classes, device=device), torch.arange(5, device=device) % classes
    torch.use_deterministic_algorithms(True)  # which fills fresh memory with NaN
    try:
        _, saved = torch.ops.pyguard.cross_entropy(x, ids, None, -100, 0.0, 1, False, torch.float32)
    finally:
        torch.use_deterministic_algorithms(False)
    assert saved[pg._native.saved_header_size :].isfinite().all()


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_check_points_at_the_call_of_its_compiled_function(backend):
    @torch.compile(fullgraph=True, backend=backend)
    def look(ids):
        return pg.check_index(ids + 1, 2)

    with pytest.raises(pg.GuardError) as caught:
        look(torch.tensor([5]))
    assert str(caught.value).splitlines()[2].strip() == "look(torch.tensor([5]))"
