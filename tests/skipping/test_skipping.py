"""`skip_bad_batches()` and `pyguard run --skip-bad-batches`."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import pyguard_kernels as pg
from pyguard_kernels.guarding import suspicions
from tests.helpers import report_of, run_script
from tests.runtime.test_distributed import torchrun
from tests.skipping import runs
from tests.skipping.runs import assert_as_if_the_bad_steps_had_not_existed, loss_of

GOOD, BAD, NAN = (runs.batches(True)[i] for i in (0, 2, 7))
LOOPS = {
    "plain": runs.plain,
    "scaled": partial(runs.plain, scaled=True),
    "scaled and fused": partial(runs.plain, scaled=True, fused=True),
    "compiled": runs.compiled,
}


@pytest.fixture
def model():
    return runs.network()


@pytest.fixture
def train(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def on(*batches, loss_of=loss_of):
        for batch in batches:
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()

    return on


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_of_ones_own(place, loop, caplog):
    assert_as_if_the_bad_steps_had_not_existed(LOOPS[loop])
    label, pixel, summary = (text for name, _, text in caplog.record_tuples if "pyguard" in name)
    assert label.startswith("pyguard dropped step 2: cross_entropy: 1 of 32 target values")
    assert pixel.startswith("pyguard dropped step 4: backward:") and "0.weight.grad" in pixel
    assert summary == "pyguard dropped 2 of 5 steps"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("library", ["lightning", "transformers", "accelerate"])
def test_a_librarys_trainer(emulator, library):
    pytest.importorskip(library)
    assert_as_if_the_bad_steps_had_not_existed(getattr(runs, f"in_{library}"))


@pytest.mark.slow
def test_two_ranks_in_every_library(tmp_path):
    for library in "lightning", "transformers", "accelerate":
        pytest.importorskip(library)
    done = torchrun(tmp_path, "from tests.skipping import runs; runs.on_two_ranks()")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(": equal") == 2 * 7
    assert done.stderr.count("pyguard dropped step") == 2 * 7


@pytest.mark.slow
def test_the_command_with_inductor_and_an_unfinished_last_step(tmp_path):
    source = """
        import torch
        from tests.skipping import runs

        data, expected = runs.batches(True), runs.compiled(runs.batches(False), "inductor")
        torch.testing.assert_close(runs.compiled(data, "inductor"), expected, rtol=0, atol=0)
        runs.loss_of(runs.network(), data[2]).backward()
    """
    done = run_script(tmp_path, source, "-m", "pyguard_kernels", "run", "--skip-bad-batches")
    assert done.returncode == 0, done.stderr
    assert "last, unfinished step" in done.stderr and "dropped 3 of 9 steps" in done.stderr


@pytest.mark.slow
def test_the_command_takes_a_limit(tmp_path):
    source = "from tests.skipping import runs; runs.plain(runs.batches(True)[2:4] * 3)"
    command = "-m", "pyguard_kernels", "run", "--skip-bad-batches", "--skip-limit", "2"
    done = run_script(tmp_path, source, *command)
    assert done.returncode == 1 and "dropped 2 step(s) in a row" in done.stderr, done.stderr


def test_the_limit_counts_steps_in_a_row(train):
    with pg.skip_bad_batches(limit=3) as skipped:
        train(BAD, NAN, GOOD, BAD, NAN)
        with pytest.raises(pg.GuardError, match=r"(?s)3 step\(s\) in a row.*= 9"):
            train(BAD)
    assert skipped.count == 5


@pytest.mark.parametrize(("limit", "error"), [(0, ValueError), (1.5, TypeError), (True, TypeError)])
def test_a_wrong_limit_is_refused(limit, error):
    with pytest.raises(error, match="limit must be"):
        pg.skip_bad_batches(limit)


@pytest.mark.parametrize("loss", [F.cross_entropy, pg.safe_cross_entropy])
@pytest.mark.parametrize("without_gradients", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("evaluates", [True, False])
def test_a_failure_in_validation_raises(place, model, train, loss, without_gradients, evaluates):
    with pg.skip_bad_batches() as skipped:
        for _ in range(2):
            with without_gradients():
                logits = model.train(not evaluates)(BAD["x"])
                assert report_of(loss, logits, BAD["labels"]).values == [9]
            model.train()
            train(BAD, GOOD)
    assert skipped.count == 2


def test_a_failure_in_data_loading_or_with_no_step_raises(train):
    loader = DataLoader([BAD], collate_fn=lambda samples: F.one_hot(samples[0]["labels"], 3))
    with pytest.raises(pg.GuardError, match="at the end"), pg.skip_bad_batches() as skipped:
        train(GOOD)
        assert report_of(list, loader).op == "one_hot"
        pg.check_index(BAD["labels"], 3, name="at the end")
    assert skipped.count == 0


def test_a_teacher_and_inner_blocks_are_part_of_the_step(place, model, train):
    teacher = copy.deepcopy(model).eval()

    def distilled(model, batch):
        with torch.no_grad():
            teacher(batch["x"])
            F.one_hot(batch["labels"], 3)
        with pg.watch(model):
            loss = loss_of(model, batch)
        pg.flush()
        return loss

    with pg.skip_bad_batches() as skipped:
        train(GOOD, BAD, NAN, GOOD, loss_of=distilled)
    assert [report.op for report in skipped.reports] == ["one_hot", "watch"]
    assert model[1].num_batches_tracked == 2


def test_every_optimizer_drops_the_step_and_a_checkpoint_inside_it_is_clean(place, model):
    optimizers = [torch.optim.Adam(part.parameters()) for part in (model[:2], model[2:])]
    before = copy.deepcopy(model.state_dict())
    with pg.skip_bad_batches() as skipped:
        for batch in BAD, NAN:
            loss_of(model, batch).backward()
            torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
            for optimizer in optimizers:
                optimizer.step()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert skipped.count == 2 and not any(optimizer.state for optimizer in optimizers)


@pytest.mark.parametrize("fused", [False, True])
def test_overflow_that_a_scaler_handles_is_no_failure(place, fused):
    layer, scaler = nn.Linear(2, 1), torch.amp.GradScaler("cpu", 2.0**19)
    optimizer = torch.optim.Adam(layer.parameters(), fused=fused)
    with pg.skip_bad_batches(limit=1) as skipped:
        for _ in range(6):
            optimizer.zero_grad()
            scaler.scale(layer(torch.ones(2)).half().float().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
    assert skipped.count == 0 and scaler.get_scale() == 2.0**15


def test_a_clean_step_adds_few_launches_and_waits_only_after_backward(
    emulator, model, train, monkeypatch
):
    monkeypatch.setattr(suspicions, "FIRST_CALLS", 0)
    waits = []
    with pg.skip_bad_batches():
        model[0].weight.register_hook(lambda _: waits.append(emulator.calls("wait")))
        train(GOOD)
        # The labels, the loss after the op and before backward, the gradients and the buffers.
        assert emulator.calls("launch") == 5 and waits == [0]
