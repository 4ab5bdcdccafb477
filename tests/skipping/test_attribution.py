"""Failures that are no part of the next step: metrics, validation and abandoned steps."""

import copy
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import pyguard_kernels as pg
from tests.helpers import run_script
from tests.runtime.test_distributed import torchrun
from tests.skipping import runs
from tests.skipping.runs import loss_of, with_metric

GOOD, OTHER, BAD = (runs.batches(True)[i] for i in (0, 1, 2))
assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)


def counted_by_hand(logits, labels):
    matrix = torch.zeros(3, 3)
    matrix[labels, logits.argmax(1)] += 1


METRICS = {
    "a loss": torch.no_grad()(partial(F.cross_entropy, reduction="none")),
    "a loss with gradients": F.cross_entropy,
    "a safe loss": pg.safe_cross_entropy,
    "one_hot": lambda _, labels: F.one_hot(labels, 3),
    "by hand": counted_by_hand,
    "confusion_matrix": pg.confusion_matrix,
    "converted": lambda _, labels: F.one_hot(labels.float().flatten().long(), 3),
    "own check": lambda _, labels: pg.check_index(labels.to(torch.uint8), 3),
}


def soft_loss(model, batch, labels):
    target = F.one_hot(labels, 3).movedim(-1, 1).float()
    return F.cross_entropy(model(batch["x"]), target)


@pytest.fixture
def model():
    return runs.network()


@pytest.fixture
def step(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    def on(loss):
        """Whether the step was taken."""
        before = model[0].weight.detach().clone()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return not torch.equal(before, model[0].weight)

    return on


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("loss", [F.cross_entropy, pg.safe_cross_entropy])
def test_a_metric_after_a_dropped_step_costs_no_other(place, metric, loss, caplog):
    train = partial(with_metric, metric=METRICS[metric], loss=loss)
    expected = train([GOOD, OTHER])
    with pg.skip_bad_batches(limit=3) as skipped:
        state = train([BAD, GOOD, BAD, BAD, OTHER, BAD])
    assert_equal(state, expected)
    assert skipped.count == 4 == caplog.text.count("failed again after its step")


def prefetching(batches):
    ahead = []
    for batch in batches:
        ahead.append(batch)
        if len(ahead) > 1:
            yield ahead.pop(0)
    yield from ahead


@pytest.mark.parametrize("fetch", [iter, prefetching])
def test_with_a_loader_and_accumulation(place, fetch):
    def train(data):
        batches = fetch(DataLoader(data, batch_size=None))
        return with_metric(batches, METRICS["converted"], accumulated=2)

    with pg.skip_bad_batches() as skipped:
        state = train([GOOD, BAD, GOOD, OTHER, BAD, GOOD, BAD, BAD])
    assert_equal(state, train([GOOD, OTHER]))
    assert skipped.count == 3


def test_a_metric_that_leaves_out_the_ignored_labels(place):
    def metric(_, labels):
        F.one_hot(labels[labels != -100], 3)

    void = {**BAD, "labels": BAD["labels"].masked_fill(BAD["labels"] == 1, -100)}
    with pg.skip_bad_batches():
        state = with_metric([void, GOOD], metric)
    assert_equal(state, with_metric([GOOD], metric))


@pytest.mark.parametrize("labels", [BAD["labels"], BAD["labels"].clone(), BAD["labels"].flip(0)])
def test_the_next_steps_preprocessing_still_drops_it(place, model, step, labels):
    with pg.skip_bad_batches() as skipped:
        assert not step(loss_of(model, BAD))
        # First at a line that has not failed yet, and then at one that has.
        for _ in range(2):
            assert not step(soft_loss(model, GOOD, labels))
        assert step(soft_loss(model, GOOD, GOOD["labels"]))
    assert [report.op for report in skipped.reports] == ["cross_entropy", "one_hot", "one_hot"]


def test_preprocessing_is_not_excused_by_a_clean_micro_batch(place, model, step):
    with pg.skip_bad_batches():
        for _ in range(2):
            assert not step(sum(soft_loss(model, b, b["labels"]) for b in (BAD, GOOD)))


def test_equal_labels_of_a_newly_loaded_batch_are_not_the_dropped_ones(place, model, step):
    samples = [{name: t[i] for name, t in BAD.items()} for i in (0, 1, 0, 1)]
    with pg.skip_bad_batches():
        batches = iter(DataLoader(samples, batch_size=2))
        assert not step(loss_of(model, next(batches)))
        assert not step(soft_loss(model, GOOD, next(batches)["labels"]) + loss_of(model, GOOD))


def test_a_loss_after_the_step_that_the_next_one_uses_drops_it(place, model, step):
    shift = torch.zeros(2, 3, 4, 4, requires_grad=True)
    with pg.skip_bad_batches():
        assert not step(loss_of(model, BAD))
        assert not step(F.cross_entropy(shift, BAD["labels"]) + loss_of(model, GOOD))


def test_where_it_cannot_be_told_the_log_blames_neither_batch(place, caplog):
    with pg.skip_bad_batches() as skipped:
        with_metric([BAD, GOOD], lambda _, labels: F.one_hot(labels * 2, 6))
    first, second = (" ".join(str(report).split()) for report in skipped.reports)
    words = "may have read the batch before, as a metric does, or the batch after"
    assert words in second and words not in first


@pytest.mark.slow
def test_a_metric_on_two_ranks(tmp_path):
    done = torchrun(tmp_path, "from tests.skipping import runs; runs.with_metric_on_two_ranks()")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("loss", [F.cross_entropy, pg.safe_cross_entropy])
@pytest.mark.parametrize("has_trained", [False, True])
def test_validation_with_gradients_is_raised_as_such(place, model, step, loss, has_trained):
    with pg.skip_bad_batches() as skipped:
        if has_trained:
            step(loss_of(model, GOOD))
        for batch in GOOD, BAD, GOOD:
            loss(model.eval()(batch["x"]), batch["labels"])
        with pytest.raises(pg.GuardError, match=r"(?s)= 9.*this was\s+validation"):
            step(loss_of(model.train(), GOOD))
        assert step(loss_of(model, GOOD))
    assert skipped.count == 0


def test_the_last_validation_is_raised_at_the_end(place, model, step):
    with pytest.raises(pg.GuardError, match=r"was\s+validation"), pg.skip_bad_batches() as skipped:
        step(loss_of(model, GOOD))
        loss_of(model, GOOD).backward()  # left over from accumulation
        loss_of(model.eval(), BAD)
    assert skipped.count == 0


@pytest.mark.parametrize("part", [lambda model: model, lambda model: model[1]])
def test_a_model_may_be_trained_in_eval_mode(place, model, step, part):
    part(model).eval()
    with pg.skip_bad_batches() as skipped:
        assert [step(loss_of(model, b)) for b in (BAD, GOOD, BAD)] == [False, True, False]
        loss_of(model, BAD)  # here validation looks like a batch that the loop left out
        assert step(loss_of(model, GOOD))
    assert skipped.count == 3


def test_a_pass_in_eval_mode_that_the_loss_uses_is_training(place, model, step):
    with pg.skip_bad_batches():
        assert not step(loss_of(model.eval(), BAD) + loss_of(model.train(), GOOD))


def test_preprocessing_after_validation_is_training(place, model, step):
    with pg.skip_bad_batches():
        loss_of(model.eval(), GOOD)
        assert not step(soft_loss(model.train(), GOOD, BAD["labels"]))


def cut_short(work):
    with pytest.raises(KeyError) as caught, pg.skip_bad_batches():
        work()
        raise KeyError
    assert caught.value.__cause__.report.values == [9]


@pytest.mark.parametrize(
    "work",
    [
        lambda model: loss_of(model, BAD),
        lambda model: loss_of(model, BAD).backward(),
        lambda model: soft_loss(model, BAD, BAD["labels"]),
    ],
)
def test_an_abandoned_step_costs_a_new_model_nothing(place, model, step, work, caplog):
    cut_short(lambda: work(runs.network()))
    with pg.skip_bad_batches() as skipped:
        assert step(loss_of(model, GOOD))
    assert skipped.count == 0 and "cut short" in caplog.text and "= 9" in caplog.text


def test_an_abandoned_step_leaves_nothing_in_its_model(place, model, step):
    before = copy.deepcopy(model.state_dict())
    cut_short(lambda: loss_of(model, BAD).backward())
    with pg.skip_bad_batches():
        assert all(parameter.grad is None for parameter in model.parameters())
        assert_equal(model.state_dict(), before)
        assert step(loss_of(model, GOOD))


def test_a_block_that_may_go_on_with_an_abandoned_batch_drops_the_step(place, model, step):
    kept = []
    cut_short(lambda: kept.append(loss_of(model, BAD)))
    with pg.skip_bad_batches():
        assert not step(loss_of(model, GOOD) + kept.pop())
    cut_short(lambda: kept.extend([model(GOOD["x"]), F.one_hot(BAD["labels"], 3)]))
    with pg.skip_bad_batches() as skipped:
        assert not step(F.cross_entropy(model(GOOD["x"]), kept.pop().argmax(-1)))
    assert "earlier block" in str(skipped.reports[0])


@pytest.mark.parametrize(("batches", "is_named"), [([BAD], True), ([BAD, GOOD], False)])
def test_an_exception_after_a_dropped_step_names_its_labels(model, step, batches, is_named, caplog):
    with pytest.raises(KeyError) as caught, pg.skip_bad_batches():
        for batch in batches:
            step(loss_of(model, batch))
        raise KeyError
    assert ("KeyError came right after a dropped step" in caplog.text) == is_named
    if sys.version_info >= (3, 11):
        assert ("= 9" in "".join(getattr(caught.value, "__notes__", []))) == is_named


@pytest.mark.slow
def test_the_command_names_them_after_the_traceback(tmp_path):
    source = """
        from tests.skipping import runs
        runs.with_metric(runs.batches(True), lambda _, labels: labels.flatten().bincount().view(3))
    """
    done = run_script(tmp_path, source, "-m", "pyguard_kernels", "run", "--skip-bad-batches")
    ending = done.stderr.partition("RuntimeError: shape")[2]
    assert done.returncode == 1 and "right after a dropped step" in ending and "= 9" in ending
