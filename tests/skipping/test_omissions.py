"""Loops that leave out a bad batch by themselves, with no optimizer step for it."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pyguard_kernels as pg
from tests.helpers import run_script
from tests.runtime.test_distributed import torchrun
from tests.skipping import runs
from tests.skipping.runs import loss_of

GOOD, OTHER, LABEL, NAN = (runs.batches(True)[i] for i in (0, 1, 2, 7))


def safe_loss_of(model, batch):
    return pg.safe_cross_entropy(model(batch["x"]), batch["labels"])


def two_views(model, batch):
    return loss_of(model, batch) + model(batch["x"].flip(2)).square().mean()


def checking_its_input(model, batch):
    pg.check_finite(batch["x"])
    return loss_of(model, batch)


def after_backward(data, set_to_none=True):
    model = runs.network()
    optimizer = torch.optim.Adam(model.parameters())
    for batch in data:
        loss = loss_of(model, batch)
        optimizer.zero_grad(set_to_none)
        loss.backward()
        if not loss.isnan():
            optimizer.step()
    return runs.state_of(model, optimizer)


LOOPS = {
    "before backward": runs.leaving_out,
    "a safe loss": partial(runs.leaving_out, loss_of=safe_loss_of),
    "two calls a batch": partial(runs.leaving_out, loss_of=two_views),
    "a checked input": partial(runs.leaving_out, loss_of=checking_its_input),
    "compiled": partial(runs.leaving_out, loss_of=torch.compile(loss_of, backend="aot_eager")),
    "after backward": after_backward,
    "zeroed in place": partial(after_backward, set_to_none=False),
}


@pytest.mark.parametrize("loop", LOOPS)
def test_the_next_step_is_taken_and_the_batch_is_logged(place, loop, caplog):
    expected = LOOPS[loop]([GOOD, OTHER, GOOD, OTHER])
    with pg.skip_bad_batches(limit=2) as skipped:
        state = LOOPS[loop]([GOOD, LABEL, OTHER, NAN, GOOD, NAN, LABEL, OTHER, LABEL])
    torch.testing.assert_close(state, expected, rtol=0, atol=0)
    kinds = [report.kind for report in skipped.reports]
    assert kinds == ["index", "finite", "finite", "index", "index"] and skipped.count == 5
    assert caplog.text.count("found:") == 5 and "dropped 5 of 9 steps" in caplog.text


def test_the_first_batch(place):
    expected = runs.leaving_out([GOOD])
    with pg.skip_bad_batches() as skipped:
        state = runs.leaving_out([NAN, GOOD])
    torch.testing.assert_close(state, expected, rtol=0, atol=0)
    assert skipped.count == 1


def test_validation_after_it_sees_clean_buffers():
    model = runs.network()
    with pytest.raises(pg.GuardError, match="running_mean"), pg.skip_bad_batches():
        loss_of(model, NAN)
        with torch.no_grad():
            validation = loss_of(model.eval(), GOOD)
    assert validation.isfinite()


def summed(model):
    (loss_of(model, LABEL) + loss_of(model, GOOD)).backward()


def the_bad_one_last(model):
    bad, good = loss_of(model, LABEL), loss_of(model, GOOD)
    good.backward()
    bad.backward()


def a_detached_target(model):
    target = model(F.one_hot(LABEL["labels"], 3).movedim(-1, 1).float()).detach()
    F.mse_loss(model(GOOD["x"]), target).backward()


def a_failure_before_the_next_call(model):
    loss_of(model, LABEL)
    target = F.one_hot(LABEL["labels"], 3).movedim(-1, 1).float()
    F.mse_loss(model(GOOD["x"]), target).backward()


def clipping_each_micro_batch(model):
    for batch in LABEL, GOOD:
        loss_of(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)


def two_tasks_on_one_graph(model):
    logits = model(GOOD["x"])
    for labels in LABEL["labels"], GOOD["labels"]:
        model.zero_grad()
        F.cross_entropy(logits, labels).backward(retain_graph=True)


@pytest.mark.parametrize(
    "passes",
    [
        summed,
        the_bad_one_last,
        a_detached_target,
        a_failure_before_the_next_call,
        clipping_each_micro_batch,
        two_tasks_on_one_graph,
    ],
)
def test_a_batch_that_is_used_after_all_still_costs_its_step(place, passes):
    model = runs.network()
    before, optimizer = copy.deepcopy(model.state_dict()), torch.optim.Adam(model.parameters())
    with pg.skip_bad_batches() as skipped:
        passes(model)
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert skipped.reports[-1].values == [9] and not optimizer.state


def test_a_run_that_leaves_out_every_batch_is_stopped():
    with pytest.raises(pg.GuardError, match=r"(?s)100 batches.*= 9"), pg.skip_bad_batches():
        runs.leaving_out([GOOD, *[LABEL] * 101])


def test_another_exception_does_not_hide_it():
    model = runs.network()
    with pytest.raises(KeyError) as caught, pg.skip_bad_batches():
        loss_of(model, LABEL)
        loss_of(model, GOOD)
        raise KeyError
    assert caught.value.__cause__.report.values == [9]
    with pytest.raises(pg.GuardError):
        pg.flush()


def test_a_model_that_is_called_twice_in_each_batch_is_not_waited_for(emulator):
    model = runs.network()
    with pg.skip_bad_batches():
        two_views(model, GOOD).backward()
        waits = emulator.calls("wait")
        pg.check_index(GOOD["labels"], 3)
        loss = model(GOOD["x"]).sum() + model(GOOD["x"]).sum()
        assert emulator.calls("wait") == waits
        loss.backward()


@pytest.mark.slow
def test_the_command_with_a_bad_last_batch(tmp_path):
    source = "from tests.skipping import runs; runs.leaving_out(runs.batches(True)[:3])"
    done = run_script(tmp_path, source, "-m", "pyguard_kernels", "run", "--skip-bad-batches")
    assert done.returncode == 0 and "dropped 1 of 3 steps" in done.stderr, done.stderr


@pytest.mark.slow
def test_two_ranks(tmp_path):
    done = torchrun(tmp_path, "from tests.skipping import runs; runs.leaving_out_on_two_ranks()")
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("that the loop left out") == 1
