"""Reads nvcc's machine code for sm_90: its kernels, their loops, and the paths through a loop."""

import functools
import os
import re
import shutil
import subprocess
import sysconfig
from collections import Counter, defaultdict

import pytest

from tests.helpers import ROOT

PATH = os.pathsep.join([sysconfig.get_path("purelib") + "/nvidia/cu13/bin", os.environ["PATH"]])

# Issue slots that an instruction takes of its own unit, where that is narrower than the issue.
UNITS = {
    r"(IADD3|P?LOP3|SHF|LEA|PRMT|[FI]SETP|F?SEL|V?[FI]MNMX|VIADD\w*|IABS|MOV|F2FP|P2R|R2P)\b": 2,
    r"(IMAD|DADD|DMUL|DFMA|DSETP)\b": 2,
    r"IMAD\.(HI|WIDE)": 4,
    r"(MUFU|F2F|F2I|I2F|FRND|POPC|FLO)\b": 8,
}


def dump(option, source):
    tool = shutil.which("cuobjdump", path=PATH)
    path = ROOT / "build" / "native" / f"cuda_{source}.cu.o"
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
    """Each kernel's (address, instruction) pairs, with those of the functions that it calls."""
    pieces = re.split(r"Function : (.*)", dump("-sass", source))[1:]
    return {
        re.sub(r"void |pg::|cuda::|\(anonymous namespace\)::|\(pg::DType\)", "", name): [
            (int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?) ?;", body)
        ]
        for name, body in zip(pieces[::2], pieces[1::2], strict=True)
    }


def kernels(source, pattern):
    found = {name: code for name, code in listings(source).items() if re.search(pattern, name)}
    assert found
    return found.items()


def count(code, pattern):
    return sum(bool(re.search(pattern, text)) for _, text in code)


def _target(text):
    jump = re.search(r"\bBRA\b.* 0x([0-9a-f]+)", text)
    return int(jump[1], 16) if jump else None


def innermost_loop(code, least):
    """The shortest loop that has at least so many instructions of each pattern."""
    loops = [
        [line for line in code if start <= line[0] <= end]
        for end, text in code
        if (start := _target(text)) is not None and start < end
    ]
    return min(
        (loop for loop in loops if all(count(loop, p) >= n for p, n in least.items())), key=len
    )


def path_through(loop, exactly, choose=min):
    """The shortest or longest turn of the loop with exactly so many of each pattern.

    It calls no function, and goes through an inner loop once at most.
    """
    wanted = tuple(exactly.values())
    reaching = defaultdict(dict)  # address -> counts so far -> (length, last line, the rest)
    reaching[loop[0][0]][(0,) * len(wanted)] = (0, None, None)
    for line in loop:
        at, text = line
        if "CALL" in text:
            continue
        target, hits = _target(text), [bool(re.search(pattern, text)) for pattern in exactly]
        is_conditional = text.startswith("@") or bool(re.search(r"BRA\S* !?U?P", text))
        onwards = [at + 16] if target is None or is_conditional else []
        onwards += [target] if target is not None and target > at else []
        for counts, trail in reaching.pop(at, {}).items():
            counts = tuple(map(sum, zip(counts, hits, strict=True)))
            if any(have > most for have, most in zip(counts, wanted, strict=True)):
                continue
            longer = (trail[0] + 1, line, trail)
            for address in [None] if line is loop[-1] else onwards:
                known = reaching[address].get(counts, longer)
                reaching[address][counts] = choose(known, longer, key=lambda trail: trail[0])
    trail, path = reaching[None][wanted], []
    while trail[1]:
        path.append(trail[1])
        trail = trail[2]
    return path[::-1]


def issue_slots(path):
    """What the path takes of its busiest unit, the issue itself included."""
    taken = Counter(issue=len(path))
    for _, text in path:
        opcode = re.sub(r"^@\S+ ", "", text)
        taken.update({unit: slots for unit, slots in UNITS.items() if re.match(unit, opcode)})
    return max(taken.values())
