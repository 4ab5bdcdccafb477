"""What the guard does not change about compiling: limits, control flow and exported programs."""

import contextlib
import io
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import pyguard_kernels as pg
from tests.guarding.compiled.tagging import (
    BAD,
    GOOD,
    MARKS,
    Tagger,
    assert_identical,
    batch,
    step,
)
from tests.helpers import report_of

pytestmark = MARKS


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
