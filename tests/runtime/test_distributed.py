"""Real two-process jobs, with gloo on loopback."""

import socket
from textwrap import dedent

import pytest

from tests.helpers import GLOO_LINGERS, ROOT, run_script

pytestmark = pytest.mark.slow

PRELUDE = """
    import torch, torch.distributed as dist, pyguard_kernels as pg
    dist.init_process_group("gloo")
    rank = dist.get_rank()
"""


def torchrun(folder, source):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    source = f"import atexit, time; atexit.register(time.sleep, {GLOO_LINGERS})\n{dedent(source)}"
    return run_script(
        folder, source, *launcher, env={"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    )


def test_one_bad_label_ends_the_job_with_our_message(tmp_path):
    source = """
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 3))
    for step in range(10**6):
        labels = torch.tensor([0, 3 if (rank, step) == (1, 2) else 1])
        pg.safe_cross_entropy(model(torch.ones(2, 4)), labels).backward()
    """
    done = torchrun(tmp_path, PRELUDE + source)
    assert done.returncode == 1
    assert "(rank 1 of 2)" in done.stderr and "target[1] = 3" in done.stderr
    assert "SIGABRT" not in done.stderr and "terminate called" not in done.stderr


def test_the_example_skips_the_batch_on_all_ranks(tmp_path):
    done = torchrun(tmp_path, (ROOT / "examples" / "distributed.py").read_text())
    assert done.returncode == 0, done.stderr
    for rank in 0, 1:
        assert f"rank {rank} skips step 3, which failed on rank 1" in done.stdout
    assert "the ranks' weights are equal" in done.stdout


def test_all_ranks_match_a_run_that_skipped_and_a_dtensor_names_its_shard(tmp_path):
    source = """
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    def train(steps):
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 3))
        optimizer, failed = torch.optim.Adam(model.parameters()), []
        with pg.deferred(all_ranks=True):
            for step in steps:
                labels = torch.tensor([rank, 3 if (rank, step) == (1, 1) else 2])
                optimizer.zero_grad()
                try:
                    pg.safe_cross_entropy(model(torch.full((2, 4), step + 1.0)), labels).backward()
                    optimizer.step()
                except pg.GuardError as error:
                    failed.append((step, error.report.rank, error.report.values))
        return failed, model.module.weight

    failed, weight = train([0, 1, 2, 3])
    assert failed == [(1, 1, [3])] and torch.equal(weight, train([0, 2, 3])[1])

    t = distribute_tensor(torch.tensor([0, 1, 2, 9]), init_device_mesh("cpu", (2,)), [Shard(0)])
    try:
        assert pg.check_index(t, 3) is t and rank == 0
    except pg.GuardError as error:
        print(error, error.report.positions)
    dist.barrier()
    dist.destroy_process_group()
    """
    done = torchrun(tmp_path, PRELUDE + source)
    assert done.returncode == 0, done.stderr
    assert (
        "local shard" in done.stdout and "(rank 1 of 2)" in done.stdout and "[(1,)]" in done.stdout
    )
