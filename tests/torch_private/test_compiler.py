"""Torch's private names for the compiler."""

import contextlib
import sys

import pytest
import torch
from torch import nn
from torch._dynamo import eval_frame
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.output_graph import OutputGraph
from torch._functorch.aot_autograd import make_boxed_func

from pyguard_kernels.runtime import torch_private as private


def test_uncompiled():
    module = nn.Identity()
    assert private.uncompiled(torch.compile(module, backend="eager")) is module
    assert private.uncompiled(module) is module


def test_untraced():
    ask = private.untraced(lambda: torch.compiler.is_dynamo_compiling())
    assert torch.compile(lambda x: x + ask(), backend="eager")(torch.zeros(())) == 0


def test_never_compile():
    def adds_one_if_compiled(x):
        return x + torch.compiler.is_dynamo_compiling()

    private.never_compile(adds_one_if_compiled.__code__)
    assert torch.compile(adds_one_if_compiled, backend="eager")(torch.zeros(())) == 0


def test_never_compile_can_spare_the_callees():
    def callee(x):
        return x + torch.compiler.is_dynamo_compiling()

    def caller(x):
        return callee(x) + 2 * torch.compiler.is_dynamo_compiling()

    private.never_compile(caller.__code__, callees=False)
    assert torch.compile(caller, backend="eager")(torch.zeros(())) == 1


def test_compiler_callback():
    def program(x):
        return private.compiler_callback()

    private.never_compile(program.__code__, callees=False)
    assert torch.compile(program, backend="eager")(torch.ones(1)) and not program(None)


def test_is_running_compiled_code():
    answers, ask = [], private.is_running_compiled_code

    def compiler(graph, _):
        return make_boxed_func(lambda *inputs: answers.append(ask()) or graph(*inputs))

    program = torch.compile(lambda x: x.sin(), backend=aot_autograd(fw_compiler=compiler))
    program(torch.ones((), requires_grad=True)).backward()
    assert answers == [True, True] and not ask()


def test_may_be_the_compilers():
    graphs = []
    torch.compile(lambda x: x + 1, backend=lambda g, _: graphs.append(g) or g)(torch.ones(1))
    assert private.may_be_the_compilers(graphs[0]) and not private.may_be_the_compilers(nn.ReLU())


@pytest.fixture
def hooks_undone(monkeypatch):
    for owner, name in (eval_frame, "_callback_from_stance"), (OutputGraph, "call_user_compiler"):
        monkeypatch.setattr(owner, name, getattr(owner, name))


def test_on_entering_compiled_code(hooks_undone):
    program = torch.compile(lambda x: x + torch.compiler.is_dynamo_compiling(), backend="eager")
    assert program(torch.zeros(())) == 1
    private.on_entering_compiled_code(lambda callback: None)
    assert program(torch.zeros(())) == 0


def compiled_for_each_of(backends, around=lambda frame: contextlib.nullcontext()):
    """How many graphs one function gets, if its callback names each backend in turn."""
    graphs = []

    def choose(callback):
        def compile_frame(frame, *rest):
            with around(frame):
                return callback(frame, *rest)

        setattr(compile_frame, private.INNER_BACKEND, backend)
        return compile_frame

    torch.compiler.reset()
    private.on_entering_compiled_code(choose)
    program = torch.compile(lambda x: x + 1, backend=lambda g, _: graphs.append(g) or g)
    for backend in backends:  # noqa: B007 (`choose` reads it)
        program(torch.ones(1))
    return len(graphs)


def test_inner_backend(hooks_undone):
    assert compiled_for_each_of([abs, min, abs, min]) == 2


def test_with_room_beside(hooks_undone):
    def around(frame):
        return private.with_room_beside(frame, lambda backend: backend is max)

    with torch._dynamo.config.patch(recompile_limit=1):
        assert compiled_for_each_of([abs, min, max, any], around) == 3


def test_around_backends(hooks_undone):
    def negating(graph, backend):
        compiled = backend()
        return lambda *inputs: [-t for t in compiled(*inputs)]

    private.around_backends(negating)
    assert torch.compile(lambda x: x + 1, backend="eager")(torch.ones(())) == -2
    exported = torch._dynamo.export(lambda x: x + 1)(torch.ones(())).graph_module
    assert exported(torch.ones(())) == 2


def test_nodes_by_line():
    graph = torch.fx.symbolic_trace(lambda x: x.sin()[5].cos())
    with pytest.raises(IndexError) as caught:
        graph.forward(torch.ones(2))
    assert private.nodes_by_line(graph)[caught.tb.tb_next.tb_lineno].name == "getitem"


def inputs_named(marker):
    model, found = nn.Sequential(nn.BatchNorm1d(2)), []

    def backend(graph, inputs):
        nodes = graph.graph.find_nodes(op="placeholder")
        found.extend(id(t) for node, t in zip(nodes, inputs, strict=True) if marker in node.target)
        return graph

    torch.compile(lambda x: model(x), backend=backend)(torch.ones(2, 2))
    return model, set(found)


def test_buffer_input():
    model, found = inputs_named(private.BUFFER_INPUT)
    assert found == {*map(id, model.buffers())}


def test_parameter_input():
    model, found = inputs_named(private.PARAMETER_INPUT)
    assert found == {*map(id, model.parameters())}


@pytest.mark.slow
def test_around_compiled_calls(monkeypatch):
    monkeypatch.setattr(eval_frame, "_maybe_set_eval_frame", eval_frame._maybe_set_eval_frame)
    seen = []
    private.around_compiled_calls(lambda *call: seen.append(call))
    torch.compile(lambda x: x.sin(), backend="eager")(torch.ones(1))
    assert [compiles for _, compiles in seen] == [True, False] and seen[0][0] is seen[1][0]


@pytest.fixture
def callers_of_a_graph():
    callers = []

    def backend(graph, _):
        return lambda *inputs: callers.extend(map(sys._getframe, (1, 2, 3))) or graph(*inputs)

    torch.compile(lambda x: x.tan(), backend=backend)(torch.ones(1))
    return callers


def test_graph_caller_code(callers_of_a_graph):
    assert callers_of_a_graph[0].f_code is private.graph_caller_code()


def test_is_compiled_frame(callers_of_a_graph):
    assert [*map(private.is_compiled_frame, callers_of_a_graph)] == [False, True, False]
