"""Reads what nvcc made of the kernels: wide loads, no spills, few registers, and the fence."""

import functools
import os
import re
import shutil
import subprocess
import sysconfig

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.slow
PATH = os.pathsep.join([sysconfig.get_path("purelib") + "/nvidia/cu13/bin", os.environ["PATH"]])


def dump(option, source):
    tool, path = (
        shutil.which("cuobjdump", path=PATH),
        ROOT / "build" / "native" / f"cuda_{source}.cu.o",
    )
    if "CI" not in os.environ and not (tool and path.exists()):
        pytest.skip("needs cuobjdump, and a CUDA build in this checkout")
    command = [tool, option, "-arch", "sm_90", path]
    text = subprocess.run(
        command, capture_output=True, text=True, check=True, env={"PATH": PATH}
    ).stdout
    if "CI" not in os.environ and "Function" not in text:
        pytest.skip("the budgets are for sm_90")
    return subprocess.run(
        ["c++filt"], input=text, capture_output=True, text=True, check=True
    ).stdout


@functools.cache
def listings(source):
    """Each kernel's (address, instruction) pairs."""
    pieces = re.split(r"Function : (.*)", dump("-sass", source))[1:]
    return {
        name: [
            (int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?) ?;", body)
        ]
        for name, body in zip(pieces[::2], pieces[1::2], strict=True)
    }


def kernels(source, pattern):
    found = {name: code for name, code in listings(source).items() if re.search(pattern, name)}
    assert found
    return found.items()


def hot_loop(code):
    """Of the loops with the most 16-byte loads from global memory, the innermost."""
    jumps = [
        (int(m[1], 16), at) for at, text in code if (m := re.search(r"BRA.* 0x([0-9a-f]+)", text))
    ]
    loops = [
        [text for at, text in code if start <= at <= end] for start, end in jumps if start < end
    ]
    return min((loop for loop in loops if count(loop, r"LDG.*\.128") >= 4), key=len)


def count(instructions, pattern):
    return sum(bool(re.search(pattern, text)) for text in instructions)


@pytest.mark.parametrize(
    ("source", "pattern", "stores"),
    [
        ("scan", "scan_flat|scan_list", False),
        ("cross_entropy_forward", r"forward_planes<.*, true>\(|rows<", False),
        ("cross_entropy_backward", r"backward_planes<.*, true>\(|backward_rows", True),
        ("binary_cross_entropy", "binary_forward<float", False),
        ("binary_cross_entropy", "binary_backward<float", True),
    ],
)
def test_hot_loops_move_16_bytes_at_a_time_and_do_not_spill(source, pattern, stores):
    for name, code in kernels(source, pattern):
        loop = hot_loop(code)
        assert not stores or count(loop, r"STG.*\.128"), name
        assert "<double" in name or not count(loop, r"\b(LDL|STL)"), name


@pytest.mark.parametrize(
    ("source", "registers"),
    [
        ("scan", 64),
        ("cross_entropy_forward", 128),
        ("cross_entropy_backward", 128),
        ("binary_cross_entropy", 128),
    ],
)
def test_register_and_stack_budgets(source, registers):
    usage = re.findall(r"Function (.*):\s+REG:(\d+) STACK:(\d+)", dump("-res-usage", source))
    assert usage
    for name, used, stack in usage:
        assert "<double" in name or int(used) <= registers, name
        assert int(stack) <= 1024, name  # beyond this the driver reallocates every thread's stack


@pytest.mark.parametrize("source", ["scan", "cross_entropy_forward", "binary_cross_entropy"])
def test_a_system_fence_comes_before_each_publishing_store(source):
    for name, code in kernels(source, "scan_|conclude"):
        events = "".join(
            "F" if "MEMBAR" in text else "S"
            for _, text in code
            if re.search(r"MEMBAR\S*\.SYS|ST\S*\.STRONG\.SYS", text)
        )
        assert re.fullmatch("(S+FS)+", events), name


def test_no_kernel_can_trap():
    for source in "scan", "cross_entropy_forward", "cross_entropy_backward", "binary_cross_entropy":
        for name, code in kernels(source, ""):
            assert not count([text for _, text in code], r"BPT|assert"), name
