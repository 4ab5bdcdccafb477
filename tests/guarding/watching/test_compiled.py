"""`watch` on compiled code: it stays compiled, and the report claims no more than was seen."""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import pyguard_kernels as pg
from pyguard_kernels.watching import watch_every_module
from tests.helpers import report_of

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fresh_compiler")]

FINE, NAN_FORWARD, NAN_BACKWARD = (torch.full((2,), value) for value in (1.0, -1.0, 0.0))


class Root(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(2))

    def forward(self, x):
        return (x * self.scale).sqrt()


class Net(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.root, self.head, self.breaks = Root(), nn.Linear(2, 2), breaks

    def forward(self, x):
        x = self.root(x)
        if self.breaks:
            torch._dynamo.graph_break()
        # The graph saves this NaN for its backward pass, and no module returns it.
        return self.head(x) * (-self.head.bias.detach().abs() - 1).log().isnan()


def in_place(model, **options):
    model.compile(**options)
    return model


WAYS = {
    "wrapped": torch.compile,
    "in place": in_place,
    "in a function": lambda model, **options: torch.compile(lambda x: model(x) * 2, **options),
}


def step(run, model, x):
    loss = run(x).sum()
    return loss, torch.autograd.grad(loss, list(model.parameters()))


def message(block, *arguments):
    def watched():
        with block:
            step(*arguments)

    return " ".join(str(report_of(watched)).split())


@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.parametrize("breaks", [False, True])
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("way", WAYS)
def test_it_stays_compiled_and_a_nan_is_found(way, backend, breaks, is_warm):
    model, counter = Net(breaks), CompileCounterWithBackend(backend)
    run = WAYS[way](model, backend=counter, fullgraph=not breaks)
    expected, graphs = step(run, model, FINE), counter.frame_count
    if not is_warm:
        torch.compiler.reset()
    counter.frame_count = 0
    for watch in lambda: pg.watch(model), watch_every_module:
        with watch():
            torch.testing.assert_close(step(run, model, FINE), expected, rtol=0, atol=0)
        forward, backward = (message(watch(), run, model, x) for x in (NAN_FORWARD, NAN_BACKWARD))
        assert "NaN comes from" in forward and "backward pass" not in forward
        assert "comes from the backward pass of" in backward
        for text in forward, backward:
            assert "Net" in text and "ran compiled" in text
        assert "the gradient of root.scale" in backward
    assert counter.frame_count <= graphs if is_warm else counter.frame_count == graphs


@pytest.mark.parametrize("way", ["wrapped", "in a function"])
def test_with_inductor_the_guard_and_late_verdicts(way, gpu):
    model = Net().to(gpu)
    run = WAYS[way](model, fullgraph=True)
    with pg.guard():
        with pg.watch(model):
            results = step(run, model, FINE.to(gpu))
        assert "NaN comes from" in message(pg.watch(model), run, model, NAN_FORWARD.to(gpu))
    torch.testing.assert_close(results, step(run, model, FINE.to(gpu)))


def test_only_the_watched_models_outputs_count():
    model, other = Net(), Net()

    @torch.compile(backend="aot_eager")
    def evaluate(x):
        return model(x).sub_(9).log_(), other(-x)

    with torch.no_grad(), pg.watch(model):
        assert all(t.isnan().all() for t in evaluate(FINE))
        assert "output of compiled Net" in str(report_of(evaluate, NAN_FORWARD))


def test_a_bad_parameter_or_input_of_a_region_is_named():
    model = Net()
    run = WAYS["in a function"](model, backend="aot_eager")
    assert "came with the data" in message(pg.watch(model), run, model, FINE * torch.nan)
    model.head.weight.data[0, 0] = torch.nan
    assert "parameter head.weight already" in message(pg.watch(model), run, model, FINE)


@torch._dynamo.config.patch(compiled_autograd=True)
@pytest.mark.filterwarnings("error:Dynamo does not know")
def test_compiled_autograd():
    model = Net()
    train = torch.compile(lambda x: model(x).sum().backward(), backend="aot_eager")
    with pg.watch(model):
        train(FINE)
        assert "backward pass of compiled Net" in str(report_of(train, NAN_BACKWARD))


def test_keep_compiled_compiles_nothing_anew():
    model, counter = Net(), CompileCounterWithBackend("aot_eager")
    run = WAYS["in a function"](model, backend=counter)
    run(FINE)
    with pg.watch(model, keep_compiled=True):
        assert run(NAN_FORWARD).isnan().all()
    assert counter.frame_count == 1


def test_a_whole_step_with_a_scaler_gets_no_more_graphs():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.0)

    def graphs_of(block):
        torch.compiler.reset()
        counter, scaler = (
            CompileCounterWithBackend("aot_eager"),
            torch.amp.GradScaler("cpu", 2.0**18),
        )

        @torch.compile(backend=counter)
        def train(x):
            scaler.scale(model(x).half().float().sum()).backward()  # that overflows, as expected

        with block:
            for _ in range(2):
                optimizer.zero_grad()
                train(FINE)
        assert not model.root.scale.grad.isfinite().all()
        return counter.frame_count

    assert graphs_of(pg.watch(model)) == graphs_of(torch.enable_grad())
