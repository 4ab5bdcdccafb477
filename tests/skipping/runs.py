"""One small training run in each library. None knows that a batch may be skipped."""

import functools
import tempfile

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import pyguard_kernels as pg

ACCUMULATED = 2


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 3, 1))


def batches(with_bad_steps, rank=0, last_rank=0):
    """Step 1 has a bad label in its first micro-batch, and step 3 a NaN pixel in its last."""
    generator = torch.Generator().manual_seed(rank)
    data = [
        {
            "x": torch.randn(2, 3, 4, 4, generator=generator),
            "labels": torch.randint(3, (2, 4, 4), generator=generator),
        }
        for _ in range(5 * ACCUMULATED)
    ]
    if not with_bad_steps:
        return [batch for i, batch in enumerate(data) if i // ACCUMULATED not in (1, 3)]
    if rank == last_rank:
        data[2]["labels"][0, 0, 0] = 9
    if rank == 0:
        data[7]["x"][0, 0, 0, 0] = torch.nan
    return data


def loss_of(model, batch):
    return F.cross_entropy(model(batch["x"]), batch["labels"])


def state_of(model, optimizer):
    tensors = [*model.state_dict().values()]
    tensors += [t for state in optimizer.state.values() for t in state.values()]
    return [t.to_local() if hasattr(t, "to_local") else t for t in tensors]


def plain(data, wrap=lambda model: model, loss_of=loss_of, scaled=False, fused=False):
    model = wrap(network())
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=fused)
    scaler = torch.amp.GradScaler("cpu", growth_interval=2, enabled=scaled)
    for i, batch in enumerate(data, 1):
        scaler.scale(loss_of(model, batch)).backward()
        if i % ACCUMULATED == 0:
            if not fused:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return state_of(model, optimizer), scaler.state_dict()


def compiled(data, backend="aot_eager", wrap=lambda model: model):
    return plain(data, wrap, torch.compile(loss_of, backend=backend))


def leaving_out(data, loss_of=loss_of, wrap=lambda model: model):
    model = wrap(network())
    optimizer = torch.optim.Adam(model.parameters())
    for batch in data:
        loss = loss_of(model, batch)
        is_bad = loss.isnan().long()
        if dist.is_initialized():
            dist.all_reduce(is_bad)
        if is_bad:
            continue
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return state_of(model, optimizer)


def with_metric(data, metric, loss=F.cross_entropy, accumulated=1, wrap=lambda model: model):
    model = wrap(network())
    optimizer = torch.optim.Adam(model.parameters())
    for i, batch in enumerate(data, 1):
        logits = model(batch["x"])
        loss(logits, batch["labels"]).backward()
        if i % accumulated == 0:
            optimizer.step()
            optimizer.zero_grad()
        metric(logits, batch["labels"])
    return state_of(model, optimizer)


def sharded(data):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh

    def shard(model):
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        fully_shard(model[0], mesh=mesh)
        return fully_shard(model, mesh=mesh)

    return plain(data, shard)


def in_lightning(data, **options):
    import lightning

    class Segmenter(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()

        def training_step(self, batch):
            return loss_of(self.net, batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01)

    model = Segmenter()
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        precision="bf16-mixed",
        accumulate_grad_batches=ACCUMULATED,
        gradient_clip_val=0.1,
        use_distributed_sampler=False,
        barebones=True,
        **options,
    )
    trainer.fit(model, DataLoader(data, batch_size=None))
    return state_of(model, trainer.optimizers[0])


def in_transformers(data):
    from transformers import Trainer, TrainingArguments

    class Segmenter(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = network()

        def forward(self, x, labels):
            return {"loss": loss_of(self.net, {"x": x, "labels": labels})}

    class InOrder(Trainer):
        def get_train_dataloader(self):
            return DataLoader(data, batch_size=None)

    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            use_cpu=True,
            bf16=True,
            num_train_epochs=1,
            gradient_accumulation_steps=ACCUMULATED,
            max_grad_norm=0.1,
            learning_rate=0.01,
            lr_scheduler_type="constant",
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = InOrder(Segmenter(), arguments, train_dataset=data)
        trainer.train()
    return state_of(trainer.model, trainer.optimizer)


def in_accelerate(data):
    from accelerate import Accelerator

    accelerator = Accelerator(
        cpu=True, mixed_precision="bf16", gradient_accumulation_steps=ACCUMULATED
    )
    model = network()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.01))
    for batch in data:
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, batch))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
    return state_of(model, optimizer)


def assert_as_if_the_bad_steps_had_not_existed(train, rank=0, last_rank=0):
    expected = train(batches(False, rank, last_rank))
    with pg.skip_bad_batches() as skipped:
        state = train(batches(True, rank, last_rank))
    torch.testing.assert_close(state, expected, rtol=0, atol=0)
    label, pixel = skipped.reports
    assert skipped.count == 2 and (label.values, pixel.kind) == ([9], "finite")
    assert "already NaN when backward() was called" in str(pixel)
    assert (label.rank, pixel.rank) == ((last_rank, 0) if last_rank else (None, None))


def on_two_ranks():
    dist.init_process_group("gloo")
    replicated = nn.parallel.DistributedDataParallel
    runs = {
        "DDP": functools.partial(plain, wrap=replicated),
        "DDP, scaled": functools.partial(plain, wrap=replicated, scaled=True),
        "DDP, compiled": functools.partial(
            plain, wrap=lambda model: torch.compile(replicated(model), backend="aot_eager")
        ),
        "FSDP2": sharded,
        "accelerate": in_accelerate,
        "transformers": in_transformers,
        "Lightning": functools.partial(in_lightning, devices=2, strategy="ddp"),
    }
    for name, train in runs.items():
        assert_as_if_the_bad_steps_had_not_existed(train, dist.get_rank(), last_rank=1)
        print(f"{name}: equal\n", end="", flush=True)
    dist.barrier()
    dist.destroy_process_group()


def with_metric_on_two_ranks():
    dist.init_process_group("gloo")
    data = batches(True, dist.get_rank(), last_rank=1)
    replicated = nn.parallel.DistributedDataParallel
    train = functools.partial(with_metric, metric=pg.confusion_matrix, wrap=replicated)
    expected = train([data[0], data[1]])
    with pg.skip_bad_batches() as skipped:
        state = train([data[0], data[2], data[1], data[2]])
    torch.testing.assert_close(state, expected, rtol=0, atol=0)
    assert skipped.count == 2
    dist.barrier()
    dist.destroy_process_group()


def leaving_out_on_two_ranks():
    dist.init_process_group("gloo")
    data = batches(True, dist.get_rank(), last_rank=1)[:4]
    train = functools.partial(leaving_out, wrap=nn.parallel.DistributedDataParallel)
    expected = train([*data[:2], data[3]])
    with pg.skip_bad_batches() as skipped:
        state = train(data)
    # The other rank's batch norm has seen its own batch, which was good.
    torch.testing.assert_close(state[-18:], expected[-18:], rtol=0, atol=0)
    assert [(report.rank, report.values) for report in skipped.reports] == [(1, [9])]
    dist.barrier()
    dist.destroy_process_group()
