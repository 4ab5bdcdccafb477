"""Reads what nvcc made of the kernels: wide loads, few instructions, no spills, and the fence.

The budgets show that a loop issues few enough instructions for its target. They measure nothing.
"""

import re

import pytest

from tests.native.sass import count, dump, innermost_loop, issue_slots, kernels, path_through

pytestmark = pytest.mark.slow

# An H100 issues for 128 threads a cycle on each of 132 multiprocessors at 1.755 GHz, and copies
# 3.0 TB/s. No real loop fills every slot.
SLOTS_PER_BYTE_AT_COPY_SPEED = 0.85 * 128 * 132 * 1.755e9 / 3.0e12

WIDE_LOAD, WIDE_STORE, SPILL = r"LDG.*\.128", r"STG.*\.128", r"\b(LDL|STL)"
EXP, LOG, RECIPROCAL = r"MUFU\.EX2", r"MUFU\.LG2", r"MUFU\.RCP"
BYTES = {"float": 4, "BFloat16": 2, "Half": 2, "unsigned char": 1}
SOURCES = "scan", "cross_entropy_forward", "cross_entropy_backward", "pointwise"
SOURCES += "segmentation_forward", "segmentation_backward"


def assert_within_budget(name, path, bytes_moved, share_of_copy):
    budget = bytes_moved * SLOTS_PER_BYTE_AT_COPY_SPEED / share_of_copy
    assert issue_slots(path) <= budget, name


def widths(name):
    return [BYTES[t] for t in re.search(r"<(.*?)>", name)[1].split(", ") if t in BYTES]


@pytest.mark.parametrize(
    ("source", "pattern", "stores"),
    [
        ("scan", "scan_flat|scan_list", False),
        ("cross_entropy_forward", r"forward_planes<.*, true>\(|rows<", False),
        ("cross_entropy_backward", r"backward_planes<.*, true>\(|backward_rows", True),
        ("pointwise", r"pointwise_forward(<float|_flat<\w+, [^u])", False),
        ("pointwise", r"pointwise_backward(<float|_flat<\w+, [^u])", True),
    ],
)
def test_hot_loops_move_16_bytes_at_a_time_and_do_not_spill(source, pattern, stores):
    for name, code in kernels(source, pattern):
        loop = innermost_loop(code, {WIDE_LOAD: 4})
        assert not stores or count(loop, WIDE_STORE), name
        assert "<double" in name or not count(loop, SPILL), name


def test_a_clean_scan_can_reach_90_percent_of_a_copy():
    for name, code in kernels("scan", "scan_flat|scan_list"):
        loop = innermost_loop(code, {WIDE_LOAD: 4})
        if name.startswith("scan_flat<1,"):
            # Bytes are compared one by one only if none is valid, or for bools that ignore True.
            loop = without_long_runs_of("ISETP", loop)
        assert_within_budget(name, path_through(loop, {WIDE_LOAD: 4}, max), 64, 0.9)


def without_long_runs_of(opcode, loop):
    runs = [[]]
    for line in loop:
        runs[-1].append(line)
        runs += [[]] * ("BRA" in line[1])
    return [line for run in runs if count(run, opcode) < 32 for line in run]


def test_a_failure_can_be_described_in_20_times_a_clean_scan():
    for name, code in kernels("scan", "scan_flat"):
        width = [1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8][int(re.search(r"<(\d+)", name)[1])]
        # Four elements a turn, all of them bad, in an order that needs no division.
        path = path_through(innermost_loop(code, {r"STS\.U8": 4}), {RECIPROCAL: 0}, max)
        assert_within_budget(name, path, 4 * width, 0.9 / 19)


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_flat_bce_can_reach_80_percent_of_a_copy_and_60_in_16_bits(direction):
    for name, code in kernels("pointwise", rf"{direction}_flat<.*(Probability|Logit)Term"):
        input, target = widths(name)
        terms = 32 // input
        each = {RECIPROCAL: terms}
        path = path_through(innermost_loop(code, each), each)
        moved = terms * (input + target + input * (direction == "backward"))
        assert_within_budget(name, path, moved, 0.8 if input == 4 else 0.6)


PLAIN = r"<(float|BFloat16|Half), false"  # without label smoothing


@pytest.mark.parametrize(
    ("source", "pattern", "passes"),
    [
        ("cross_entropy_forward", rf"planes{PLAIN}, true|forward_rows{PLAIN}", 1),
        ("cross_entropy_backward", rf"planes{PLAIN}, true|rows{PLAIN}", 2),
    ],
)
def test_the_class_loops_can_reach_80_percent_of_a_copy(source, pattern, passes):
    for name, code in kernels(source, pattern):
        loop = innermost_loop(code, {WIDE_LOAD: 4})
        logits = 64 // widths(name)[0]
        turn = {WIDE_LOAD: 4, EXP: logits if passes == 2 else count(loop, EXP)}
        assert_within_budget(name, path_through(loop, turn), 64 * passes, 0.8)


def test_a_tile_of_two_classes_moves_only_packets_and_can_reach_80_percent_of_a_copy():
    """Eight bfloat16 positions: 2 packets of logits, 4 of int64 labels and 4 of saved values."""
    ((name, code),) = kernels("cross_entropy_forward", "planes<BFloat16, false, true")
    turn = {WIDE_LOAD: 6, WIDE_STORE: 4, EXP: 24, "DADD": 16, r"\bBAR\b": 0}
    assert_within_budget(name, path_through(innermost_loop(code, {"DADD": 16}), turn), 160, 0.8)

    ((name, code),) = kernels("cross_entropy_backward", "planes<BFloat16, false, true")
    turn = {WIDE_LOAD: 10, WIDE_STORE: 2, EXP: 16}
    assert_within_budget(name, path_through(innermost_loop(code, {EXP: 56}), turn), 192, 0.8)


@pytest.mark.parametrize("source", SOURCES)
def test_register_and_stack_budgets(source):
    usage = re.findall(r"Function (.*):\s+REG:(\d+) STACK:(\d+)", dump("-res-usage", source))
    assert usage
    for name, used, stack in usage:
        registers = (
            64 if re.search("scan_|_flat|conclude", name) else 168 if "spread" in name else 128
        )
        assert "<double" in name or int(used) <= registers, name
        assert int(stack) <= 1024, name  # beyond this the driver reallocates every thread's stack


@pytest.mark.parametrize("source", SOURCES)
def test_a_system_fence_comes_before_each_publishing_store(source):
    for name, code in kernels(source, "scan_|conclude|^backward_|^unscore_"):
        events = "".join(
            "F" if "MEMBAR" in text else "S"
            for _, text in code
            if re.search(r"MEMBAR\S*\.SYS|ST\S*\.STRONG\.SYS", text)
        )
        assert re.fullmatch("(S+FS)+", events), name


@pytest.mark.parametrize("source", SOURCES)
def test_no_kernel_can_trap(source):
    for name, code in kernels(source, ""):
        assert not count(code, r"BPT|assert"), name


@pytest.mark.parametrize("source", ["scan", "pointwise"])
def test_no_comparison_of_a_hot_loop_takes_a_denormal_for_zero(source):
    for name, code in kernels(source, "scan_flat|_flat<BFloat16, BF"):
        assert not count(innermost_loop(code, {WIDE_LOAD: 4}), r"(FSETP|FRND)\S*\.FTZ"), name


def test_counting_logits_can_reach_80_percent_of_a_copy():
    for name, code in kernels("segmentation_forward", r"count_mask<InPlaceTile<(float|BF|Half)"):
        width = BYTES[re.search(r"Tile<(\w+)", name)[1]]
        loop = innermost_loop(code, {r"LDG": 32, "FSEL": 32})
        assert not count(loop, SPILL), name
        assert_within_budget(name, path_through(loop, {"LDG": 32}), 32 * width, 0.8)


def test_the_class_loops_of_a_masks_forward_pass_do_not_spill():
    for name, code in kernels("segmentation_forward", r"score_mask<\w+<(float|BF|Half)"):
        assert not count(innermost_loop(code, {EXP: 4, "SHFL": 6}), SPILL), name
