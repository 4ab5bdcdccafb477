"""Compiled code under the guard: still compiled, with eager code's reports."""

import contextlib
import io
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

import pyguard_kernels as pg
from pyguard_kernels.guarding import suspicions
from tests.helpers import report_of

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("fresh_compiler"),
    pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning"),
]
BACKENDS = ["eager", "aot_eager", "inductor"]
GOOD, BAD = torch.tensor([0, 3, 1]), torch.tensor([0, 4, 1])


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4))])

    def forward(self, ids, labels):
        scores = self.blocks[0](ids + 1)
        return F.cross_entropy(scores.transpose(1, 2), labels, ignore_index=255)


def batch(device, length=5, bad=""):
    ids = torch.arange(2 * length, device=device).view(2, -1) % 8
    labels = ids % 4
    ids[1, 2] += 8 * (bad == "id")
    labels[1, 3] = 4 if bad == "label" else 255
    return ids, labels


def step(run, model, *arguments):
    loss = run(*arguments)
    return loss, torch.autograd.grad(loss, list(model.parameters()))


def message(run, *arguments):
    return str(report_of(run, *arguments))


def assert_identical(results, expected):
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_model_compiled_before_the_guard_came_on(backend, device):
    model, counter = Tagger().to(device), CompileCounterWithBackend(backend)
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    expected = [step(compiled, model, *batch(device, length)) for length in (5, 7)]
    unchecked = counter.frame_count
    for _ in range(2):
        with pg.guard():
            results = [step(compiled, model, *batch(device, length)) for length in (5, 7)]
            for bad in "id", "label":
                arguments = batch(device, 6, bad)
                assert message(compiled, *arguments) == message(model, *arguments)
        if device == "cpu":  # CUDA adds a table's gradient with atomics
            assert_identical(results, expected)
            with pytest.raises((IndexError, RuntimeError)) as caught:
                compiled(*batch(device, bad="label"))
            assert not isinstance(caught.value, pg.GuardError)
    assert counter.frame_count == unchecked + 1


def test_the_report_has_the_users_op_coordinates_line_and_module():
    model = Tagger()
    with pg.guard():
        compiled = torch.compile(lambda *arguments: model(*arguments), backend="aot_eager")
        of_label, of_id = (message(compiled, *batch("cpu", bad=bad)) for bad in ("label", "id"))
    assert of_label.startswith("cross_entropy: 1 of 10") and "target[1, 3] = 4" in of_label
    assert "in forward\n      return F.cross_entropy(scores.transpose(1, 2)" in of_label
    assert "blocks.0.0 (Embedding in Tagger)" in of_id and "input[1, 2] = 16" in of_id


def test_layers_that_share_a_graph_are_told_apart():
    layers = nn.ModuleList([Tagger(), Tagger()])
    for layer in layers:
        layer.compile(backend="aot_eager")
    layers.forward = lambda bad: [layers[0](*batch("cpu")), layers[1](*batch("cpu", bad=bad))]
    with pg.guard():
        assert "1.blocks.0.0 (Embedding in ModuleList)" in message(layers, "id")


@pytest.mark.parametrize("backend", BACKENDS)
def test_deferred(backend, gpu, monkeypatch):
    monkeypatch.setattr(suspicions, "FIRST_CALLS", 0)
    model = Tagger().to(gpu)
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for bad in "id", "label":
        outcomes = []
        for run in compiled, model:
            with pytest.raises(pg.GuardError) as caught, pg.guard(), pg.deferred(all_ranks=True):
                result = step(run, model, *batch(gpu, bad=bad))
            outcomes.append((result, str(caught.value)))
        torch.testing.assert_close(outcomes[0][0], outcomes[1][0], equal_nan=True)
        assert outcomes[0][1] == outcomes[1][1] and result[0].isnan() == (bad == "label")


def test_a_deferred_check_does_not_wait(emulator, monkeypatch):
    monkeypatch.setattr(suspicions, "FIRST_CALLS", 0)
    model = Tagger()
    compiled = torch.compile(model, backend="aot_eager")
    with pg.guard(deferred=True):
        waits = emulator.calls("wait")
        assert compiled(*batch("cpu", bad="label")).isnan() and emulator.calls("wait") == waits
        assert report_of(pg.flush).positions == [(1, 3)]


@pytest.mark.parametrize("held", [False, True])
def test_a_bad_write_changes_nothing(held, device):
    @torch.compile(fullgraph=True)
    def store(cache, places):
        cache[places] = cache.new_ones(3, 2)

    cache = torch.zeros(4, 2, device=device)
    with pg.guard():
        with pytest.raises(pg.GuardError, match=r"^index_put_: "), pg.deferred(all_ranks=held):
            store(cache, BAD.to(device))
        assert not cache.any()
        with pg.deferred(all_ranks=held):
            store(cache, GOOD.to(device))
    assert cache[:, 0].tolist() == [1, 1, 0, 1]


def test_a_warm_cache_gives_neither_unchecked_code_nor_another_programs_line(tmp_path):
    def program(name, blank_lines):
        path = tmp_path / f"{name}.py"
        path.write_text("\n" * blank_lines + "def lookup(table, ids):\n    return table[ids]\n")
        scope = {}
        exec(compile(path.read_text(), path, "exec"), scope)
        torch.compiler.reset()
        return torch.compile(scope["lookup"])

    table = torch.arange(4.0)
    program("first", 0)(table, GOOD)
    with pg.guard():
        assert "first.py:2 in lookup" in message(program("first", 0), table, BAD)
        hits = counters["aot_autograd"]["autograd_cache_hit"]
        assert "first.py:2 in lookup" in message(program("first", 0), table, BAD)
        assert counters["aot_autograd"]["autograd_cache_hit"] == hits + 1
        assert "second.py:5 in lookup" in message(program("second", 3), table, BAD)


class Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, ids):
        ctx.save_for_backward(ids)
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        ids = ctx.saved_tensors[0] + (0 * gradient.sum()).long()  # so it cannot run in forward
        return gradient * gradient.index_select(0, ids).sum(), None


def after_a_graph_break(x, ids):
    x = x * 2
    torch._dynamo.graph_break()
    return x[ids]


def under_autocast(x, ids):
    with torch.autocast("cpu"):
        return F.binary_cross_entropy((x @ x)[0, :3].sigmoid(), ids / 3)


def into_a_tensor(x, ids):
    return x[0, :3] * torch.gather(x.detach()[0], 0, ids, out=torch.empty(3))


def scattered(x, ids):
    return x[:3] * torch.zeros_like(x[:3]).scatter_(1, ids[:, None], 1)


# Each takes a (4, 4) float tensor and three ids, which must be in 0..3.
PROGRAMS = {
    "graph break": after_a_graph_break,
    "checkpoint": lambda x, ids: checkpoint(lambda t: t.sin()[ids], x, use_reentrant=False),
    "cond": lambda x, ids: torch.cond(
        x.sum() > -99,
        lambda t: t.gather(0, ids[:, None]),
        lambda t: t[:3, :1].clone(),
        (x,),
    ),
    "expanded index": lambda x, ids: x.gather(0, ids[:, None].expand(3, 4)),
    "2-D bag": lambda x, ids: F.embedding_bag(ids[None], x),
    "max_norm": lambda x, ids: F.embedding(ids, x.detach().clone(), max_norm=1.0) * x[0],
    "unpool": lambda x, ids: F.max_unpool1d(x[:1, :3], ids[None], 2, 1),
    "one_hot": lambda x, ids: F.one_hot(ids, 4) * x[0],
    "in place": scattered,
    "out": into_a_tensor,
    "probabilities": lambda x, ids: F.binary_cross_entropy(x[0, :3].sigmoid(), ids / 3),
    "autocast": under_autocast,
    "custom backward": Lookup.apply,
    "per-sample gradients": lambda x, ids: torch.vmap(torch.func.grad(F.cross_entropy))(x[:3], ids),
}


def differentiated(program, ids):
    x = torch.linspace(-1, 1, 16).view(4, 4).requires_grad_()
    result = program(x, ids)
    return result, torch.autograd.grad(result.sum(), x)


# With the backend "eager", any error in one of these leaves torch's context open.
OPEN_A_CONTEXT = {"autocast", "per-sample gradients"}


@pytest.mark.parametrize(
    ("name", "backend"),
    [(name, "aot_eager") for name in PROGRAMS]
    + [(name, "eager") for name in PROGRAMS if name not in OPEN_A_CONTEXT],
)
def test_each_program_keeps_its_graphs_and_results_and_is_checked(name, backend):
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(PROGRAMS[name], backend=counter)
    expected, graphs = differentiated(compiled, GOOD), counter.frame_count
    with pg.guard():
        assert_identical(differentiated(compiled, GOOD), expected)
        assert counter.frame_count == 2 * graphs > 0
        traced, eager = (message(differentiated, run, BAD) for run in (compiled, PROGRAMS[name]))
    assert traced == eager


def test_inductor_checks_each_program_before_its_own_assert():
    def everything(x, ids):
        return sum(program(x, own).sum() for program, own in zip(programs, ids, strict=True))

    # A gradient alone does not need the forward pass's lookup, so the compiler drops that.
    left_out = "graph break", "per-sample gradients"
    programs = [program for name, program in PROGRAMS.items() if name not in left_out]
    compiled, good = torch.compile(everything, fullgraph=True), [GOOD.clone() for _ in programs]
    with pg.guard():
        results = [differentiated(run, good) for run in (compiled, everything)]
        torch.testing.assert_close(*results, rtol=0, atol=0.02)  # one program is in bfloat16
        for place in range(len(programs)):
            ids = [*good[:place], BAD, *good[place + 1 :]]
            assert message(differentiated, compiled, ids) == message(
                differentiated, everything, ids
            )


@pytest.mark.parametrize("name", PROGRAMS)
def test_backward_gets_the_stand_ins(name):
    compiled = torch.compile(PROGRAMS[name], backend="aot_eager")
    with pytest.raises(pg.GuardError), pg.guard(), pg.deferred(all_ranks=True):
        result = differentiated(compiled, BAD)
    assert result


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True)
def test_sizes_that_depend_on_the_data():
    def program(x, ids):
        kept = ids[ids > 0]
        return F.nll_loss(x[kept % 4], kept) + x[:3][ids > 0, ids[:1]].sum()

    compiled = torch.compile(program, backend="aot_eager", fullgraph=True)
    with pg.guard():
        assert_identical(differentiated(compiled, GOOD), differentiated(program, GOOD))
        assert message(differentiated, compiled, BAD) == message(differentiated, program, BAD)


def test_an_op_inside_another_under_inference_mode():
    def program(x, counts):
        return x.repeat_interleave(counts, output_size=4)

    compiled = torch.compile(program, fullgraph=True)
    with pg.guard(), torch.inference_mode():
        assert torch.equal(compiled(BAD, GOOD), program(BAD, GOOD))
        assert message(compiled, BAD, BAD) == message(program, BAD, BAD)


def test_a_backward_graph_checks_nothing_once_the_block_has_ended():
    with pg.guard():
        compiled = torch.compile(PROGRAMS["custom backward"], backend="aot_eager")
        result = compiled(torch.ones(4, 4, requires_grad=True), BAD)
    with pytest.raises(IndexError) as caught:
        result.sum().backward()
    assert not isinstance(caught.value, pg.GuardError)


def test_inductors_cpp_wrapper():
    compiled = torch.compile(lambda x, ids: x[ids], options={"cpp_wrapper": True})
    with pg.guard():
        assert compiled(torch.arange(4), GOOD).tolist() == GOOD.tolist()
        assert report_of(compiled, torch.arange(4), BAD).values == [4]


def test_a_constant_index_fails_when_the_graph_runs():
    compiled = torch.compile(lambda x: x[torch.tensor([4])], backend="aot_eager")
    with pg.guard():
        assert report_of(compiled, torch.ones(4)).values == [4]


def test_fuse():
    graphs = []

    def backend(graph, inputs):
        keep = lambda forward, _: graphs.append(forward.code) or forward  # noqa: E731
        return torch._dynamo.backends.common.aot_autograd(fw_compiler=keep)(graph, inputs)

    model = Tagger()
    compiled, expected = torch.compile(model, backend=backend), step(model, model, *batch("cpu"))
    with pg.guard(fuse=True):
        torch.testing.assert_close(step(compiled, model, *batch("cpu")), expected)
        bad = batch("cpu", bad="label")
        assert message(compiled, *bad) == message(model, *bad)
    assert "pyguard.cross_entropy" in graphs[0]


def test_a_mistake_that_the_labels_show_is_warned_of_at_its_line():
    masks = torch.zeros(1, 2, 2, dtype=torch.int64).index_fill(1, torch.tensor([0]), 255)
    loss = torch.compile(lambda x: F.cross_entropy(x, masks, ignore_index=255), backend="aot_eager")
    with pg.guard(), pytest.warns(pg.GuardWarning, match="loss = torch.compile") as seen:
        for _ in range(2):
            loss(torch.randn(1, 2, 2, 2, requires_grad=True))
    assert len(seen) == 1


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("all_ranks", [False, True])
def test_keep_compiled_leaves_a_region_as_it_is(backend, all_ranks):
    model, counter = Tagger(), CompileCounterWithBackend(backend)
    compiled = torch.compile(model, backend=counter)
    expected = step(compiled, model, *batch("cpu"))
    with pg.guard(keep_compiled=True):
        with pytest.raises(IndexError) as caught, pg.deferred(all_ranks):
            assert_identical(step(compiled, model, *batch("cpu")), expected)
            compiled(*batch("cpu", bad="label"))
        assert report_of(model, *batch("cpu", bad="label")).values == [4]
    assert counter.frame_count == 1 and not isinstance(caught.value, pg.GuardError)


@pytest.mark.parametrize("order", [1, -1])
@torch._dynamo.config.patch(recompile_limit=2)
def test_each_variant_has_the_limit_on_recompiles_to_itself(order):
    compiled = torch.compile(lambda x: x[GOOD], backend="eager", fullgraph=True, dynamic=False)
    for block in [contextlib.nullcontext(), pg.guard()][::order]:
        with block:
            assert [len(compiled(torch.ones(size))) for size in (4, 5)] == [3, 3]


def test_a_block_inside_a_compiled_function_is_refused():
    @torch.compile(backend="aot_eager")
    def program(x):
        with pg.guard():
            return x[BAD]

    with pytest.raises(RuntimeError, match="around the compiled function"):
        program(torch.ones(4))


def control_flow(name, body, x):
    if name == "cond":
        return torch.cond(x.sum() > 0, lambda t: body(t)[GOOD % 3], lambda t: t.cos(), (x,))
    if name == "while_loop":
        start = torch.tensor(0), x
        return torch.while_loop(lambda i, h: i < 3, lambda i, h: (i + 1, body(h)), start)[1]
    scan = torch._higher_order_ops.scan
    return scan(lambda h, u: (body(h + u), h.clone()), x, torch.ones(4, 3))[0]


@pytest.mark.parametrize("name", ["cond", "while_loop", "scan"])
def test_control_flow_keeps_its_gradients(name):
    body = nn.Linear(3, 3)

    def run():
        return step(lambda: control_flow(name, body, torch.ones(3)).sum(), body)

    expected = run()
    for block in pg.guard(), pg.watch(body):
        with block:
            assert_identical(run(), expected)


def test_flex_attention_with_lookups_stays_one_kernel():
    q, k, v = (torch.randn(1, 2, 128, 16) for _ in range(3))
    bias, documents = torch.randn(2), torch.arange(128) // 50
    mask = create_block_mask(lambda b, h, i, j: documents[i] == documents[j], 1, 1, 128, 128, "cpu")
    counter = CompileCounterWithBackend("inductor")

    def attend():
        return flex_attention(q, k, v, lambda score, b, h, i, j: score + bias[h], mask)

    with pg.guard():
        result = torch.compile(attend, backend=counter, fullgraph=True)()
    allowed = documents[:, None] == documents
    torch.testing.assert_close(result, F.scaled_dot_product_attention(q, k, v, allowed))
    assert counter.frame_count == 1


class Branching(Tagger):
    def forward(self, ids, labels):
        loss = super().forward(ids, labels)
        return torch.cond(loss > 0, lambda t: t[ids[:, 0] % 2], lambda t: t + 1, (labels,)) * loss


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_the_same(strict):
    model = Branching()

    def exported():
        program, saved = torch.export.export(model, batch("cpu"), strict=strict), io.BytesIO()
        torch.export.save(program, saved)
        program = torch.export.load(saved)
        text = f"{program}{program.run_decompositions()}"
        return re.sub(r"<eval_with_key>\.\d+", "", text), program.module()

    expected, plain = exported()
    with pg.guard(fuse=True):
        text, guarded = exported()
    assert text == expected and torch.equal(guarded(*batch("cpu")), plain(*batch("cpu")))
    with pg.watch(model):  # its frame is in the stack traces, which print as comments
        text, _ = exported()
    assert re.sub("#.*", "", text).split() == re.sub("#.*", "", expected).split()
