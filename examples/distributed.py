"""One rank meets a bad label; all ranks skip that batch and carry on.

torchrun --nproc-per-node 2 examples/distributed.py
"""

import os

import torch
import torch.distributed as dist

import pyguard_kernels as pg

CLASSES = 10


def main() -> None:
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpus else "cpu")
    dist.init_process_group("nccl" if has_gpus else "gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(CLASSES, CLASSES).to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)

    with pg.deferred(all_ranks=True):
        for step in range(20):
            features = torch.randn(64, CLASSES, device=device)
            labels = features.argmax(1)
            if (rank, step) == (1, 3):
                labels[17] = CLASSES
            optimizer.zero_grad()
            try:
                loss = pg.safe_cross_entropy(model(features), labels)
                loss.backward()
                optimizer.step()  # every rank raises here, before a weight changes
            except pg.GuardError as error:
                print(
                    f"rank {rank} skips step {step}, which failed on rank {error.report.rank}\n",
                    end="",
                )
                if rank == 0:
                    print(error)

    weights = [torch.empty_like(model.module.weight) for _ in range(dist.get_world_size())]
    dist.all_gather(weights, model.module.weight.detach())
    assert all(torch.equal(weight, weights[0]) for weight in weights)
    if rank == 0:
        print(f"final loss {loss.item():.3f}; the ranks' weights are equal")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
