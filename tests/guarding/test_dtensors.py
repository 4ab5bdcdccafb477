"""The guard on two gloo ranks: ids that DTensor would mask, and failures held in compiled code."""

import pytest

from tests.runtime.test_distributed import PRELUDE, torchrun

pytestmark = pytest.mark.slow

SOURCE = """
    import torch.nn.functional as F
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
    from torch.distributed.tensor.parallel import (
        ColwiseParallel, RowwiseParallel, loss_parallel, parallelize_module
    )

    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2,))
    GOOD, BAD = torch.tensor([1, 9, 3, 7]), torch.tensor([1, 14, 3, 12])
    logits = distribute_tensor(torch.randn(4, 10), mesh, [Shard(1)]).requires_grad_()

    def table(style):
        module = parallelize_module(torch.nn.Embedding(10, 2), mesh, style)
        return module, module.weight

    def placed(ids, placement=Replicate()):
        return distribute_tensor(ids, mesh, [placement], src_data_rank=None)

    by_columns = table(ColwiseParallel())
    gathered = table(RowwiseParallel(input_layouts=Shard(0)))
    PROGRAMS = {  # each with the op that is reported, the leaf, and how it takes its ids
        "rows": ("embedding", *table(RowwiseParallel(input_layouts=Replicate())), lambda t: t),
        "columns": ("embedding", *by_columns, lambda t: t),
        "gathered ids": ("embedding", *gathered, lambda t: t.chunk(2)[rank]),
        "loss": ("cross_entropy", lambda t: F.cross_entropy(logits, t), logits, lambda t: t),
        "placed labels": ("cross_entropy", lambda t: F.cross_entropy(logits, t), logits, placed),
    }

    def step(run, leaf, ids):
        result = run(ids).sum()
        (gradient,) = torch.autograd.grad(result, leaf)
        return [t.full_tensor() if hasattr(t, "full_tensor") else t + 0 for t in (result, gradient)]

    def report_of(block, *arguments):
        try:
            with pg.guard(), block:
                step(*arguments)
        except pg.GuardError as error:
            return error.report

    for name, (op, program, leaf, given) in PROGRAMS.items():
        for run in program, torch.compile(program, backend="aot_eager"):
            with loss_parallel():
                expected = step(run, leaf, given(GOOD))
                with pg.guard(fuse=True):
                    results = step(run, leaf, given(GOOD))
                torch.testing.assert_close(results, expected, rtol=0, atol=0)
                for block in torch.enable_grad(), pg.deferred(all_ranks=True):
                    report = report_of(block, run, leaf, given(BAD))
                    assert report, (name, run)
                    assert (report.op, report.positions) == (op, [(1,), (3,)]), (name, report)
                    assert "0..9" in str(report) and "shard" not in report.name

    # In eager code the kernel of each rank checks the other ops. A graph has no such kernel.
    pick = torch.compile(lambda t: logits.detach().index_select(1, t), backend="aot_eager")
    expected = pick(placed(GOOD)).full_tensor()
    with pg.guard():
        torch.testing.assert_close(pick(placed(GOOD)).full_tensor(), expected, rtol=0, atol=0)
    report = report_of(torch.enable_grad(), pick, logits, placed(BAD))
    assert report.op == "index_select" and "in <lambda>" in str(report)

    # Only rank 1 holds a bad label, and it alone takes a stand-in.
    by_batch = distribute_tensor(torch.randn(4, 10), mesh, [Shard(0)]).requires_grad_()
    labels = placed(torch.tensor([0, 1, 2, 10]), Shard(0))
    loss = lambda t: F.cross_entropy(by_batch, t, reduction="sum")
    for run in loss, torch.compile(loss, backend="aot_eager"):
        report = report_of(pg.deferred(all_ranks=True), run, by_batch, labels)
        assert (report.name, report.positions, report.rank) == ("target (local shard)", [(1,)], 1)

    # DDP splits a compiled model at its buckets.
    layers = [torch.nn.Embedding(10, 600), torch.nn.Linear(600, 600), torch.nn.Linear(600, 10)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers), bucket_cap_mb=1)
    compiled = torch.compile(model, backend="aot_eager")
    optimizer, failed = torch.optim.SGD(model.parameters(), 0.1), []
    with pg.guard(), pg.watch(model), pg.deferred(all_ranks=True):
        for turn in range(3):
            optimizer.zero_grad()
            try:
                F.cross_entropy(compiled(BAD if (rank, turn) == (1, 1) else GOOD), GOOD).backward()
                optimizer.step()
            except pg.GuardError as error:
                failed.append((turn, error.report.op, error.report.rank))
    assert failed == [(1, "embedding", 1)], failed
    dist.barrier()
    dist.destroy_process_group()
"""


def test_sharded_tables_loss_parallel_and_ddp(tmp_path):
    done = torchrun(tmp_path, PRELUDE + SOURCE)
    assert done.returncode == 0, done.stderr
