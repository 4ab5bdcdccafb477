"""After a caught failure, the weights are those of a run that never saw the batch."""

import contextlib

import pytest
import torch

import pyguard_kernels as pg

OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9),
    "adam": lambda p: torch.optim.Adam(p, 0.1, foreach=False),
    "foreach adam": lambda p: torch.optim.Adam(p, 0.1, foreach=True),
    "fused adam": lambda p: torch.optim.Adam(p, 0.1, fused=True),
}


def batches(device="cpu"):
    generator = torch.Generator().manual_seed(1)
    data = [
        (torch.randn(6, 4, generator=generator).to(device), (torch.arange(6) % 3).to(device))
        for _ in range(4)
    ]
    data[1][1][2] = 3
    return data


def plain(loss, optimizer, scaler):
    loss().backward()
    optimizer.step()


def closure(loss, optimizer, scaler):
    optimizer.step(lambda: loss().backward())


def keyword_closure(loss, optimizer, scaler):
    optimizer.step(closure=lambda: loss().backward())


def scaled(loss, optimizer, scaler, between=lambda: None):
    scaler.scale(loss()).backward()
    between()
    scaler.step(optimizer)
    scaler.update()


def unscaled(loss, optimizer, scaler):
    scaled(loss, optimizer, scaler, lambda: scaler.unscale_(optimizer))


def unscaled_then_flushed(loss, optimizer, scaler):
    scaled(loss, optimizer, scaler, lambda: (scaler.unscale_(optimizer), pg.flush()))


def train(data, make_optimizer, step, device, block_per_step):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 3).to(device)
    optimizer, scaler = (
        make_optimizer(model.parameters()),
        torch.amp.GradScaler(device, growth_interval=2),
    )
    failures = 0
    with contextlib.nullcontext() if block_per_step else pg.deferred():
        for x, labels in data:
            optimizer.zero_grad()
            try:
                with pg.deferred() if block_per_step else contextlib.nullcontext():
                    step(
                        lambda x=x, labels=labels: pg.safe_cross_entropy(model(x), labels),
                        optimizer,
                        scaler,
                    )
            except pg.GuardError:
                failures += 1
    return failures, [model.state_dict(), optimizer.state_dict()["state"], scaler.state_dict()]


@pytest.mark.parametrize("block_per_step", [False, True])
@pytest.mark.parametrize(
    "step", [plain, closure, keyword_closure, scaled, unscaled, unscaled_then_flushed]
)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_the_bad_batch_leaves_no_trace(gpu, optimizer, step, block_per_step):
    data = batches(gpu)
    failures, state = train(data, OPTIMIZERS[optimizer], step, gpu, block_per_step)
    _, expected = train(data[:1] + data[2:], OPTIMIZERS[optimizer], step, gpu, block_per_step)
    assert failures == 1
    torch.testing.assert_close(state, expected, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_in_a_lightning_trainer(emulator):
    lightning = pytest.importorskip("lightning")

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 3)

        def training_step(self, batch, index):
            self.before = index, self.layer.weight.detach().clone()
            return pg.safe_cross_entropy(self.layer(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.1)

    model = Classifier()
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", barebones=True)
    with pytest.raises(pg.GuardError, match=r"target\[2\] = 3"), pg.deferred():
        trainer.fit(model, torch.utils.data.DataLoader(batches(), batch_size=None))
    assert model.before[0] == 1 and torch.equal(model.before[1], model.layer.weight)
