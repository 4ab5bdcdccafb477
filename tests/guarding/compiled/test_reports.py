"""A failure in compiled code gives eager code's report, in every mode."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters

import pyguard_kernels as pg
from pyguard_kernels.guarding import suspicions
from tests.guarding.compiled.tagging import (
    BACKENDS,
    BAD,
    GOOD,
    MARKS,
    Tagger,
    assert_identical,
    batch,
    message,
    step,
)
from tests.helpers import report_of

pytestmark = MARKS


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


def cpp_wrapper_keeps_an_errors_class():
    @torch.library.custom_op("tests::refuse", mutates_args=())
    def refuse(tensors: list[torch.Tensor], reason: str) -> torch.Tensor:
        raise KeyError(reason)

    refuse.register_fake(lambda tensors, reason: torch.empty_like(tensors[0]))
    with pytest.raises((KeyError, RuntimeError), match="'refused'") as caught:
        torch.compile(lambda x: refuse([x], "refused"), options={"cpp_wrapper": True})(GOOD)
    return caught.type is KeyError


def test_inductors_cpp_wrapper():
    compiled = torch.compile(lambda x, ids: x[ids], options={"cpp_wrapper": True})
    with pg.guard():
        assert compiled(torch.arange(4), GOOD).tolist() == GOOD.tolist()
        with pytest.raises(RuntimeError, match=r"found: +index\[1\] = 4") as caught:
            compiled(torch.arange(4), BAD)
    if not isinstance(caught.value, pg.GuardError) and not cpp_wrapper_keeps_an_errors_class():
        pytest.skip("this torch's C++ wrapper keeps only the text of any op's error")
    assert caught.value.report.values == [4]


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
