"""What the emulator does that a CPU would not."""

import threading

import pytest
import torch

import pyguard_kernels as pg
from tests.helpers import report_of


def test_backward_runs_on_another_thread(emulator):
    threads, x = [], torch.ones(1, requires_grad=True)
    x.register_hook(lambda _: threads.append(threading.current_thread()))
    x.sum().backward()
    assert len(threads) == 1 and threads[0] is not threading.current_thread()


def test_exp_errs_as_a_cards_may(emulator):
    x = torch.linspace(-20, -17, 1000)  # where the loss is exp(x) itself
    loss = pg.safe_binary_cross_entropy_with_logits(x, torch.zeros_like(x), reduction="none")
    ulps = (loss / x.double().exp() - 1).abs() / torch.finfo(torch.float32).eps
    assert 4 < ulps.max() < 12


@pytest.mark.parametrize("seed", range(4))
def test_a_failure_is_one_launch_however_many_blocks_are_alive(emulator, seed):
    emulator.reset(seed)
    labels = torch.arange(40_000) % 150
    for turn in range(10):
        labels[39_999 - turn] = 150 + turn
        assert report_of(pg.check_index, labels, 150).values == list(range(150 + turn, 149, -1))[:8]
    assert emulator.calls("launch") == 10
