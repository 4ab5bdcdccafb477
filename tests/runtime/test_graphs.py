"""Checks captured in a CUDA graph, in the emulator. tests/gpu/ does the same on a card."""

import contextlib

import pytest
import torch

import pyguard_kernels as pg
from pyguard_kernels.runtime import backend
from pyguard_kernels.runtime.ledger import ledger
from tests.helpers import flush_until_graphs_are_released, report_of


@pytest.fixture
def capture(emulator, monkeypatch):
    graphs, pool = [], []
    # A real graph's memory pool keeps the buffers that its replays write to.
    forward = backend.native.cross_entropy_forward

    def keeping_forward(*args):
        pool.append(args)
        return forward(*args[:-1], lambda count: pool.append(args[-1](count)) or pool[-1])

    monkeypatch.setattr(backend.native, "cross_entropy_forward", keeping_forward)

    @contextlib.contextmanager
    def capturing():
        graphs.append(emulator.begin_capture())
        yield lambda graph=graphs[-1]: emulator.replay(graph)
        emulator.end_capture()

    yield capturing
    for graph in graphs:
        emulator.destroy_graph(graph)
    flush_until_graphs_are_released()  # the autouse fixture then sees that no slot is in use


def test_a_failed_replay_is_kept_until_it_is_read(capture):
    labels = torch.zeros(9000, dtype=torch.int64)
    with capture() as replay:
        pg.check_index(labels, 3)
    for value in 0, 7, 0, 8, 0:
        labels[5] = value
        replay()
    report = report_of(pg.flush)
    assert report.values == [7] and "in 2 CUDA graph replay" in str(report)
    replay()
    pg.flush()
    labels[6] = 9
    replay()
    assert report_of(pg.flush).positions == [(6,)]


def test_a_warning_does_not_hide_a_later_failure_and_the_step_is_held(capture):
    x, labels = torch.zeros(2, 3), torch.tensor([-100, -100])
    weight = torch.nn.Parameter(torch.ones(1))
    weight.grad = torch.ones(1)
    with capture() as replay:
        loss = pg.safe_cross_entropy(x, labels)
    replay()
    labels[0] = 3
    replay()
    assert loss.isnan()
    assert report_of(torch.optim.SGD([weight], 1).step).values == [3]
    assert weight == 1


def test_nothing_waits_inside_a_capture(capture):
    labels, table = torch.tensor([1]), torch.full((2, 1), 9.0)
    with pg.deferred():
        pg.check_index(labels + 5, 2)
        with capture():
            assert pg.safe_embedding(labels, table, max_norm=1.0) <= 1
            with pytest.raises(RuntimeError, match=r"call step\(\) after each replay"):
                torch.optim.SGD([torch.nn.Parameter(table)], 1).step()
            pg.flush()
        assert report_of(pg.flush).values == [6]


def test_the_failure_of_a_graph_that_is_gone(emulator):
    labels = torch.tensor([4])
    graph = emulator.begin_capture()
    pg.check_index(labels, 3)
    emulator.end_capture()
    emulator.replay(graph)
    emulator.destroy_graph(graph)
    assert report_of(pg.flush).values == [4]
    assert not ledger.is_idle()  # the slot is in use until CUDA says otherwise
    flush_until_graphs_are_released()
