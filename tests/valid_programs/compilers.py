"""Programs that compile, by their own choice or inside torch, and programs that are saved."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import associative_scan, scan
from torch._higher_order_ops.map import map as map_rows
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

import pyguard_kernels as pg
from tests.valid_programs.registry import Later, Tagger, batch, program, with_gradients


@program
def cond():
    body, x = nn.Linear(3, 3), torch.ones(3)
    return with_gradients(torch.cond(x.sum() > 0, lambda x: body(x), torch.cos, (x,)), body)


@program
def cond_with_an_id_that_only_the_other_branch_may_use():
    table, ids = torch.randn(3, 2, requires_grad=True), torch.tensor([7, 1])
    branches = (lambda ids: F.embedding(ids, table)), (lambda ids: F.embedding(ids % 3, table))
    return with_gradients(torch.cond(ids.max() < 3, *branches, (ids,)), table)


@program
def while_loop():
    body = nn.Linear(3, 3)
    state = torch.tensor(0), torch.ones(3)
    _, h = torch.while_loop(lambda i, h: i < 3, lambda i, h: (i + 1, body(h)), state)
    return with_gradients(h, body)


@program
def scans_and_map():
    body, xs = nn.Linear(3, 3), torch.rand(4, 3)
    last, _ = scan(lambda h, x: (body(h + x), h.clone()), torch.ones(3), xs)
    sums = associative_scan(torch.add, xs, 0, combine_mode="generic")
    return with_gradients(last, body), sums, map_rows(lambda x: x.flip(0), xs)


@program
def flex_attention_uncompiled():
    q, bias = torch.randn(1, 2, 16, 16), torch.randn(31)
    return flex_attention(q, q, q, lambda score, b, h, i, j: score + bias[i - j + 15])


@program
def flex_attention_compiled():
    qkv, document = [torch.randn(1, 2, 128, 16) for _ in range(3)], torch.arange(128) // 48
    mask = create_block_mask(lambda b, h, i, j: document[i] == document[j], 1, 1, 128, 128, "cpu")
    attend = torch.compile(
        lambda *qkv: (flex_attention(*qkv, block_mask=mask), torch.compiler.is_compiling())
    )
    return attend(*qkv)


@program
def a_compiled_step_stays_compiled():
    model = Tagger()
    step = torch.compile(
        lambda *batch: (model(*batch), torch.compiler.is_compiling()), fullgraph=True
    )
    loss, was_compiled = step(*batch())
    return with_gradients(loss, model), was_compiled, Later(lambda: step(*batch()))


@program
def dynamic_shapes_make_one_graph():
    model, graphs = Tagger(), []
    compiled = torch.compile(
        model, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=True
    )
    return [with_gradients(compiled(*batch(size)), model) for size in (6, 7, 11)], len(graphs)


@program
def graph_breaks_and_compiled_checkpoints():
    model = Tagger()

    def step(ids, labels):
        loss = checkpoint(model, ids, labels, use_reentrant=False)
        return loss * 2 if loss > 0 else loss

    return with_gradients(torch.compile(step, backend="aot_eager")(*batch()), model)


@program
def compiled_safe_functions():
    table, (ids, labels) = torch.randn(9, 5, requires_grad=True), batch()

    @torch.compile(backend="aot_eager", fullgraph=True)
    def step(table):
        logits = pg.safe_embedding(pg.check_index(ids, 9), table)
        return pg.safe_cross_entropy(logits, labels) + pg.safe_nll_loss(logits, labels)

    return with_gradients(step(table), table)


def _reloaded(saved, save, load):
    file = io.BytesIO()
    save(saved, file)
    file.seek(0)
    return load(file)


def _exported(module, arguments, **options):
    exported = torch.export.export(module, arguments, **options)
    reloaded = _reloaded(exported, torch.export.save, torch.export.load)
    ops = [str(node.target) for node in exported.run_decompositions().graph.nodes]
    return exported.graph_module.code, ops, Later(lambda: reloaded.module()(*arguments))


@program
def export():
    return _exported(Tagger(), batch())


@program
def strict_export():
    return _exported(Tagger(), batch(), strict=True)


@program
def export_of_cond():
    class Branching(nn.Linear):
        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda x: F.linear(x, self.weight), torch.cos, (x,))

    return _exported(Branching(3, 3), (torch.ones(3),))


@program
def fx_tracers():
    model, arguments = Tagger(), batch()
    return make_fx(model)(*arguments).code, torch.fx.symbolic_trace(model).code


@program
def torchscript():
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no jit.trace")
    model, arguments = Tagger(), batch()
    saved = [torch.jit.trace(model, arguments), torch.jit.script(model)]
    ops = [[node.kind() for node in module.inlined_graph.nodes()] for module in saved]
    loaded = [_reloaded(module, torch.jit.save, torch.jit.load) for module in saved]
    return ops, saved[1](*arguments), Later(lambda: [module(*arguments) for module in loaded])


@program
def pickles_and_copies():
    model, arguments = Tagger(), batch()
    model(*arguments).backward()
    loaded = _reloaded(model, torch.save, lambda file: torch.load(file, weights_only=False))
    attributes = [sorted(vars(module)) for module in loaded.modules()]
    twin = copy.deepcopy(model)
    return attributes, Later(lambda: (loaded(*arguments), twin(*arguments)))
