"""When a deferred failure is raised, through the emulator's streams."""

import gc
import os
import signal
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.optim.optimizer import _global_optimizer_pre_hooks

import pyguard_kernels as pg
from pyguard_kernels.runtime.ledger import ledger
from tests import emulator as emulation
from tests.helpers import report_of, run_script

GOOD, BAD = torch.tensor([0, 1, 2]), torch.tensor([0, 7, 2])
X = torch.linspace(0.1, 0.9, 9).view(3, 3)

CALLS = {
    "check_index": (lambda ids: pg.check_index(ids, 3), 1),
    "check_finite": (lambda ids: pg.check_finite([X, 1 / (ids - 7)]), 1),
    "check_probability": (lambda ids: pg.check_probability(ids / 2), 1),
    "check_range": (lambda ids: pg.check_range(ids, 0, 2), 1),
    "safe_cast": (lambda ids: pg.safe_cast(ids * 100, torch.uint8), 1),
    "embedding": (lambda ids: pg.safe_embedding(ids, X), 1),
    "one_hot": (lambda ids: pg.safe_one_hot(ids, 3), 1),
    "nll_loss": (lambda ids: pg.safe_nll_loss(X, ids), 1),
    "cross_entropy": (lambda ids: pg.safe_cross_entropy(X, ids), 2),
    "bce": (lambda ids: pg.safe_binary_cross_entropy(X[0], ids / 2), 2),
    "bce with logits": (lambda ids: pg.safe_binary_cross_entropy_with_logits(X[0], ids / 2), 2),
    "dice": (lambda ids: pg.safe_dice_loss(X, ids), 3),
    "focal": (lambda ids: pg.safe_sigmoid_focal_loss(X, ids), 2),
    "confusion_matrix": (lambda ids: pg.confusion_matrix(X, ids), 2),
}


@pytest.mark.parametrize("name", CALLS)
def test_nothing_waits_and_the_report_is_the_same(emulator, name):
    call, launches = CALLS[name]
    at_once, result = report_of(call, BAD), call(GOOD)
    emulator.reset(0)
    with pg.deferred():
        torch.testing.assert_close(call(GOOD), result)
        assert [emulator.calls(kind) for kind in ("launch", "wait", "allocation")] == [
            launches,
            0,
            0,
        ]
        call(BAD)
        assert report_of(pg.flush) == at_once
    assert at_once.positions == [(1,)]


def test_the_block_raises_at_its_end_and_shows_the_line_that_queued(emulator):
    emulator.set_late(True)
    with (
        pytest.raises(
            pg.GuardError, match=r"test_deferred.py:\d+ in test_the_block.*\n.*# this line"
        ),
        pg.deferred(),
    ):
        pg.check_index(BAD, 3)  # this line
        pg.check_index(GOOD, 3)


def test_a_later_check_raises_nothing_whatever_has_arrived(emulator):
    with pg.deferred():
        pg.check_index(BAD, 3, name="first")
        for _ in range(100):
            emulator.catch_up()
            pg.check_index(GOOD, 3)
        pg.check_index(BAD, 3, name="second")
        with pytest.raises(pg.GuardError, match=r"(?s)first values.*also: .*second values"):
            pg.flush()


def test_a_tensor_overwritten_and_freed_after_the_call(emulator):
    with pg.deferred():
        t = torch.tensor([[0, 1], [9, 1]])
        pg.check_index(t, 3)
        t.zero_().resize_(1000)
        del t
        report = report_of(pg.flush)
    assert (report.positions, report.values) == ([(1, 0)], [9])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("name", ["cross_entropy", "nll_loss"])
def test_a_pending_loss_is_nan_with_the_gradient_of_ignoring_bad_labels(emulator, name, reduction):
    x, gradients = X.clone().requires_grad_(), []
    x.register_hook(gradients.append)
    with pytest.raises(pg.GuardError), pg.deferred():
        loss = getattr(pg, f"safe_{name}")(x, BAD, reduction=reduction)
        loss.sum().backward()
    assert loss.isnan().tolist() == ([False, True, False] if reduction == "none" else True)
    expected = getattr(F, name)(x, BAD, ignore_index=7, reduction=reduction)
    torch.testing.assert_close(gradients[0], torch.autograd.grad(expected.sum(), x)[0])
    assert x.grad is None


def test_an_embedding_that_writes_in_place_waits(emulator):
    table = X * 10
    with pg.deferred():
        report_of(pg.safe_embedding, BAD, table, max_norm=1.0)
    with pytest.raises(pg.GuardError), pg.deferred(all_ranks=True):
        pg.safe_embedding(BAD, table, max_norm=1.0)
    assert torch.equal(table, X * 10)


def test_cpu_failures_are_immediate_unless_held_for_all_ranks():
    with pg.deferred():
        report_of(pg.check_index, BAD, 3)
    with pg.deferred(all_ranks=True):
        assert pg.safe_cross_entropy(X, BAD).isnan()
        assert report_of(pg.flush).values == [7]


def test_streams_devices_and_threads_lose_and_invent_nothing(emulator):
    emulator.set_late(True)
    tensors = [torch.full((3000,), int(i % 97 == 0) * (i + 5)) for i in range(600)]

    def queue(worker):
        for i in range(worker, len(tensors), 4):
            emulator.use(i % 2, i // 2 % 4)
            pg.check_index(tensors[i], 3, name=f"tensor{i}")

    with pytest.raises(pg.GuardError) as caught, pg.deferred(), ThreadPoolExecutor(4) as pool:
        list(pool.map(queue, range(4)))
    headlines = [line for line in str(caught.value).splitlines() if "3,000 of 3,000" in line]
    assert sorted(line.split(" values")[0].split()[-1] for line in headlines) == sorted(
        f"tensor{i}" for i in range(0, 600, 97)
    )


def test_a_full_pool_waits_for_its_oldest_and_memory_stays_bounded(emulator):
    count = int(os.environ.get("PYGUARD_SOAK_CALLS", "6000"))
    with (
        pytest.raises(pg.GuardError, match=f"{count // 100 - 8:,} more checks failed"),
        pg.deferred(all_ranks=True),
    ):
        tracemalloc.start()
        for i in range(count):
            pg.check_index(BAD if i % 100 == 0 else GOOD, 3)
            if i == 2999:
                gc.collect()
                early = tracemalloc.get_traced_memory()[0]
        gc.collect()
        growth = tracemalloc.get_traced_memory()[0] - early
        tracemalloc.stop()
    assert growth < 50_000


def test_the_report_outlives_the_context(emulator):
    with pytest.raises(RuntimeError, match="torch's own") as caught, pg.deferred():
        pg.check_index(BAD, 3)
        emulator.catch_up()
        emulator.crash("device-side assert triggered")
        raise RuntimeError("torch's own error")
    assert caught.value.__cause__.report.values == [7]
    assert report_of(pg.flush).values == [7]  # whoever handled that error has not seen this one


@pytest.mark.slow
def test_a_crash_cannot_hang_a_wait(tmp_path):
    """In a process of its own, because the report slot of a launch that never ran is lost."""
    source = f"""
        import torch, pyguard_kernels as pg
        from pyguard_kernels.runtime import backend
        from tests.emulator import load

        backend.native, emulator = load({str(emulation.library())!r})
        emulator.set_late(True)
        with pg.deferred():
            pg.check_index(torch.tensor([0]), 3)
            emulator.crash("an earlier crash")
    """
    assert "RuntimeError: CUDA error: an earlier crash" in run_script(tmp_path, source).stderr


def test_a_clean_exit_does_not_swallow_a_failure(emulator):
    with pytest.raises(pg.GuardError), pg.deferred():
        pg.check_index(BAD, 3)
        raise SystemExit(0)


@pytest.mark.parametrize("interruption", [KeyboardInterrupt, TimeoutError])
def test_a_signal_ends_a_wait_and_the_failure_is_kept(emulator, interruption):
    def interrupt(*_):
        raise interruption

    emulator.set_stalled(True)
    previous = signal.signal(signal.SIGUSR1, interrupt)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGUSR1)).start()
    with pytest.raises(interruption):
        pg.check_index(BAD, 3)
    signal.signal(signal.SIGUSR1, previous)
    emulator.set_stalled(False)
    pg.check_index(GOOD, 3)
    assert report_of(pg.flush).values == [7]


def test_a_launch_that_fails_leaves_the_pool_usable(emulator):
    emulator.run_out_of_memory(True)
    for call, _ in CALLS.values():
        with pytest.raises(RuntimeError, match="out of memory"):
            call(GOOD)
    emulator.run_out_of_memory(False)
    assert report_of(pg.check_index, BAD, 3).values == [7]


def test_a_gradient_too_large_for_memory_is_torchs_own_error():
    x = torch.zeros(1, 2).expand(2**45, 2)
    with pytest.raises(RuntimeError, match="alloc"):
        pg.safe_cross_entropy(x, torch.zeros(1, dtype=torch.int64).expand(2**45))


def test_torch_is_left_as_it_was(emulator):
    def patched():
        return (
            list(_global_optimizer_pre_hooks),
            torch.amp.GradScaler.step,
            torch.amp.GradScaler.unscale_,
            torch.autograd._engine_run_backward,
            dict(vars(torch.nn.Module)),
        )

    before = patched()
    with pg.deferred():
        with pytest.raises(pg.GuardError), pg.deferred():
            pg.check_index(BAD, 3)
        assert patched() != before
    assert patched() == before and ledger.is_idle()


@pytest.mark.slow
def test_a_failure_unread_at_exit_is_printed_and_sets_the_status(tmp_path):
    source = f"""
        import torch, pyguard_kernels as pg
        from pyguard_kernels.runtime import backend
        from tests.emulator import load

        backend.native, _ = load({str(emulation.library())!r})
        block = pg.deferred()
        block.__enter__()
        pg.check_index(torch.tensor([41]), 3)
        log = open("log.txt", "w")
        log.write("still buffered")
    """
    done = run_script(tmp_path, source)
    assert done.returncode == 1 and "unread at exit" in done.stderr and "= 41" in done.stderr
    assert (tmp_path / "log.txt").read_text() == "still buffered"
