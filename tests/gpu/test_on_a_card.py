"""What only a real card can show. `make gpu` runs these."""

import gc

import pytest
import torch

import pyguard_kernels as pg
from tests.conftest import HAS_GPU
from tests.helpers import flush_until_graphs_are_released, report_of, run_script

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not HAS_GPU, reason="needs a CUDA device")]


@pytest.fixture(autouse=True)
def _graphs_are_released():
    yield
    torch.compiler.reset()
    gc.collect()
    flush_until_graphs_are_released()


@pytest.mark.slow
def test_the_report_is_read_after_a_device_assert(tmp_path):
    source = """
        import torch, pyguard_kernels as pg
        table, ids = torch.zeros(3, 2, device="cuda"), torch.tensor([0, 41], device="cuda")
        with pg.deferred():
            table[pg.check_index(ids, 3)].sum().item()
    """
    done = run_script(tmp_path, source)
    assert done.returncode != 0 and "tensor[1] = 41" in done.stderr


@pytest.mark.slow
def test_the_very_first_check_may_be_captured(tmp_path):
    source = """
        import torch, pyguard_kernels as pg
        ids, graph = torch.tensor([0, 41], device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            pg.check_index(ids, 3)
        graph.replay()
        pg.flush()
    """
    assert "tensor[1] = 41" in run_script(tmp_path, source).stderr


@pytest.mark.slow
def test_100000_checks_over_four_streams_lose_none_and_invent_none():
    streams = [torch.cuda.Stream() for _ in range(4)]
    tensors = [torch.zeros(300_000, dtype=torch.int32, device="cuda") for _ in streams]
    torch.cuda.synchronize()
    for first in range(0, 100_000, 2000):
        planted = {first + offset for offset in torch.randperm(2000)[:7].tolist()}
        with pytest.raises(pg.GuardError) as caught, pg.deferred(all_ranks=True):
            for i in range(first, first + 2000):
                with torch.cuda.stream(streams[i % 4]):
                    t = tensors[i % 4]
                    if i in planted:
                        t[i].fill_(i + 3)
                    pg.check_index(t, 3, name=f"<{i}>")
                    if i in planted:
                        t.zero_()
        lines = [line for line in str(caught.value).splitlines() if "of 300,000" in line]
        assert [int(line.split("<")[1].split(">")[0]) for line in lines] == sorted(planted)
        assert all(": 1 of" in line for line in lines)
        assert (caught.value.report.positions, caught.value.report.values) == (
            [(min(planted),)],
            [min(planted) + 3],
        )


def test_a_deferred_check_does_not_wait_for_the_queue():
    labels = torch.zeros(100, dtype=torch.int64, device="cuda")
    pg.check_index(labels, 3)
    with pg.deferred():
        torch.cuda._sleep(1_000_000_000)
        pg.check_index(labels, 3)
        assert not torch.cuda.current_stream().query()


def test_graph_replay():
    x = torch.randn(64, 10, device="cuda")
    labels, graph = torch.zeros(64, dtype=torch.int64, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = pg.safe_cross_entropy(x, labels)
    for value in 0, 10, 11, 1:
        labels[5] = value
        graph.replay()
    assert report_of(pg.flush).values == [10]
    torch.testing.assert_close(loss, torch.nn.functional.cross_entropy(x, labels))
    graph.replay()
    pg.flush()


@pytest.mark.slow
def test_reduce_overhead():
    layer = torch.nn.Linear(8, 10).cuda()
    step = torch.compile(
        lambda x, labels: pg.safe_cross_entropy(layer(x), labels),
        mode="reduce-overhead",
        fullgraph=True,
    )
    x, labels = torch.randn(64, 8, device="cuda"), torch.zeros(64, dtype=torch.int64, device="cuda")
    for _ in range(4):
        layer.zero_grad()
        step(x, labels).backward()
    labels[5] = 10
    with pytest.raises(pg.GuardError, match=r"target\[5\] = 10"), pg.deferred():
        step(x, labels)
