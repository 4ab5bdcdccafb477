"""Each kind of program that the compiler traces keeps its results, and is checked."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import pyguard_kernels as pg
from tests.guarding.compiled.tagging import BAD, GOOD, MARKS, assert_identical, message

pytestmark = MARKS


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
