"""Every overload in the table, on seeded random arguments, against unguarded CPU torch."""

import contextlib
import warnings

import pytest
import torch

import pyguard_kernels as pg
from pyguard_kernels.guarding.overrides import keys_of
from pyguard_kernels.runtime import torch_private
from tests.guarding.trials import OVERLOADS, ROWS, Trial, is_degenerate, trials

pytestmark = [
    pytest.mark.filterwarnings("ignore::pyguard_kernels.GuardWarning"),
    pytest.mark.filterwarnings("ignore:.*(deprecated|beta|was resized)"),
]

HANDLED = (RuntimeError, IndexError, ValueError, NotImplementedError)


def _assert_identical(results, expected):
    torch.testing.assert_close(results, expected, rtol=0, atol=0, equal_nan=True)


def test_every_op_in_the_table_is_sampled_or_tested_elsewhere():
    unsampled = {name.partition(".")[0] for name in ROWS.keys() - set(OVERLOADS)}
    assert unsampled - {name.partition(".")[0] for name in ROWS if ROWS[name].is_backward} == {
        "binary_cross_entropy_with_logits",  # it only warns
        *("_cudnn_ctc_loss", "_scaled_grouped_mm", "_scaled_grouped_mm_v2"),  # CUDA only
    }
    assert all(keys_of(name) for name in OVERLOADS)


def test_no_overload_of_a_guarded_op_has_a_kernel_that_the_table_misses():
    """This fails when a release of torch adds one."""
    packets = {name.partition(".")[0] for name, row in ROWS.items() if not row.is_backward}
    names = {
        f"{packet}.{variant}".removesuffix(".default")
        for packet in packets
        for variant in getattr(torch.ops.aten, packet).overloads()
    }
    kernels = {
        name
        for name in names - ROWS.keys()
        if torch._C._dispatch_has_kernel(f"aten::{name}")
        and any(torch_private.has_own_kernel(f"aten::{name}", key) for key in ("CPU", "CUDA"))
    }
    # These take a number, which torch checks on the host.
    assert kernels == {"bernoulli_.float", "normal.Tensor_float", "normal.Tensor_float_out"}


@pytest.mark.parametrize("name", OVERLOADS)
def test_raises_exactly_when_cpu_torch_does(name):
    outcomes = set()
    for seed in range(80):
        trial = Trial(name, seed)
        verdict = trial.verdict()
        if verdict is None:
            expected = trial.run(backward=not is_degenerate(trial))
            with pg.guard():
                _assert_identical(trial.run(backward=not is_degenerate(trial)), expected)
        else:
            with pg.guard(), pytest.raises(verdict) as caught:
                trial.run()
            assert isinstance(caught.value, pg.GuardError) or is_degenerate(trial), seed
            if "is_bad" not in trial.sample:  # the same `except` clauses take it, and no others
                takes = [isinstance(caught.value, kind) for kind in HANDLED]
                assert takes == [issubclass(verdict, kind) for kind in HANDLED], seed
        outcomes.add(verdict is None)
    assert outcomes == {True, False}


def _report_on_cpu(trial):
    try:
        with pg.guard():
            trial.run()
    except pg.GuardError as error:
        return error.report
    return None


def _assert_deferral_changes_nothing(name, block, device="cpu", count=25):
    for trial in trials(name, count):
        report = _report_on_cpu(trial)
        # Only what torch and the guard both accept on the CPU may run unguarded on a card.
        if report is None:
            assert trial.verdict() is None
            expected = trial.run(device, backward=True)
            with pg.guard(), block():
                results = trial.run(device, backward=True)
            if device == "cpu":  # CUDA's atomics, and its writes to one place, have no fixed order
                _assert_identical(results, expected)
        else:
            # A bad value that got to a kernel, forward or backward, would raise torch's own error.
            with pytest.raises(pg.GuardError) as caught, pg.guard(), block():
                trial.run(device, backward=True)
            assert repr(caught.value.report) == repr(report)  # NaN is not equal to itself
            yield caught.value


@pytest.mark.parametrize("name", OVERLOADS)
def test_a_pending_verdict_gives_the_same_results_and_reports(name, emulator):
    assert list(_assert_deferral_changes_nothing(name, pg.deferred, count=12))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", OVERLOADS)
def test_a_failure_held_for_other_ranks_lets_forward_and_backward_finish(name):
    finished = []

    @contextlib.contextmanager
    def held():
        finished.append(False)
        with pg.deferred(all_ranks=True):
            yield
            finished[-1] = True

    assert list(_assert_deferral_changes_nothing(name, held))
    assert all(finished)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("block", [contextlib.nullcontext, pg.deferred])
@pytest.mark.parametrize("name", [name for name in OVERLOADS if name != "_grouped_mm"])
def test_cuda_gives_the_cpu_reports_and_its_context_survives(name, block):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert list(_assert_deferral_changes_nothing(name, block, "cuda"))
    torch.cuda.synchronize()
