"""What the benchmarks count and compare. Nothing here depends on how long a call takes."""

import pytest
import torch

import pyguard_kernels as pg
from benchmarks import losses, memory, output, segmentation, suites
from benchmarks.harness import COPY, Case, Result, beside_a_copy, bytes_of, measure


def test_cross_entropy_moves_three_sets_of_logits_and_two_of_labels():
    logits, labels = torch.zeros(2, 5, 8), torch.zeros(2, 8, dtype=torch.int64)
    assert losses.bytes_both_ways(logits, labels) == 3 * 320 + 2 * 128
    labels[0] = -100
    assert losses.bytes_both_ways(logits, labels) == 2 * 160 + 320 + 2 * 128


def test_binary_cross_entropy_moves_five_tensors():
    x = torch.zeros(10, dtype=torch.bfloat16)
    assert losses.bytes_both_ways(x, x) == 5 * 20
    assert losses.bytes_both_ways(x, x.bool()) == 3 * 20 + 2 * 10


def test_an_expanded_tensor_is_read_once():
    assert bytes_of(torch.zeros(1, 7).expand(9, 7)) == 28


def test_we_do_not_wait_beside_peers_that_do_not(emulator):
    t, waited = torch.zeros(100), []

    def ours():
        before = emulator.calls("wait")
        pg.check_finite(t)
        waited.append(emulator.calls("wait") > before)

    case = Case("work", ours, {"idiom": int, "eager": int}, 400, {COPY: 0.9}, queueing=["eager"])
    rows = measure("suite", beside_a_copy(case, "cpu"), "cpu", rounds=2, round_seconds=0)
    assert [(row.peer, row.deferred, row.target) for row in rows] == [
        ("idiom", False, None),
        ("eager", False, None),
        ("eager", True, None),
        (COPY, True, 0.9),
    ]
    assert waited[-4:] == [False, True, True, False]  # the two rounds, in opposite orders
    assert rows[-1].gigabytes_per_second == 400 / rows[-1].seconds / 1e9


def test_the_copy_reads_and_writes_the_cases_bytes():
    assert beside_a_copy(Case("work", int, {}, 400), "cpu").peers[COPY]().nbytes == 200


@pytest.mark.parametrize(("ratio", "verdict"), [(0.051, "0.05x met"), (0.049, "0.05x MISSED")])
def test_a_row_marks_its_target(ratio, verdict):
    row = output.row(Result("suite", "work", "clean", 1, ratio, ratio, None, 0.05, deferred=True))
    assert row.startswith("| work, deferred |") and row.endswith(f"| {verdict} |")


def test_peak_memory_counts_what_is_freed_and_not_what_was_there():
    held = torch.ones(40_000_000, dtype=torch.uint8)
    peers = {"eager": lambda: held.repeat(3).max(), "unweighed": pytest.fail}
    case = Case("work", lambda: held.clone().max(), peers, weighed=["eager"], budget=20_000_000)
    of_eager, of_budget = memory.weigh("suite", case, "cpu")
    assert (of_eager.bytes, of_eager.peer_bytes) == pytest.approx((40e6, 120e6), rel=0.15)
    assert "| budget | 20.0 MB |" in output.row(of_budget) and "MISSED" in output.row(of_budget)


@pytest.mark.parametrize(
    ("build", "arguments"),
    [
        (segmentation.resize, [(2, 5, 9, 9), 65, torch.float32, {}]),
        (segmentation.dice, [(2, 3, 20, 20, 20), {}]),
        (segmentation.focal, [(2, 3, 20, 20), {}]),
        (segmentation.confusion, [(2, 5, 80, 80), 4]),
    ],
)
def test_the_segmentation_peers_compute_what_we_do(build, arguments):
    assert "compiled" in build("cpu", *arguments, "work").peers  # building a case compares them


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_each_headline_names_one_case_on_either_device(device):
    names = {measurement.name for measurement in suites.measurements("headline", device)}
    assert len(names) == len(suites.HEADLINE)
