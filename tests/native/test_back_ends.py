import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from pyguard_kernels import _native
from tests.helpers import ROOT


@pytest.mark.skipif(
    sys.platform != "linux" or platform.machine() != "x86_64", reason="reads x86 flags"
)
def test_every_instruction_set_of_this_processor_is_built_and_tested():
    flags = Path("/proc/cpuinfo").read_text().split()
    expected = ["avx512"] * ("avx512bw" in flags) + ["avx2"] * ("avx2" in flags) + ["baseline"]
    assert _native.usable_isas() == expected


@pytest.mark.skipif("CI" not in os.environ, reason="a CPU-only build is fine elsewhere")
def test_ci_has_the_cuda_kernels():
    assert _native.cuda_version


def test_an_unknown_instruction_set_is_refused():
    with pytest.raises(ValueError, match="PYGUARD_ISA is 'sse9'"):
        _native.select_isa("sse9")


def test_wide_code_cannot_be_linked_into_narrow_callers():
    objects = sorted((ROOT / "build" / "native").glob("simd_*.avx*.o"))
    if not objects:
        pytest.skip("needs the objects of an x86 build in this checkout")
    for path in objects:
        listing = subprocess.run(
            ["nm", "-gC", "--defined-only", path], capture_output=True, text=True, check=True
        )
        shared = [
            line
            for line in listing.stdout.splitlines()
            if path.suffixes[-2][1:] not in line and " V " not in line
        ]
        assert shared == []


def test_no_torch_header_is_included():
    sources = [path for path in (ROOT / "csrc").rglob("*") if path.is_file()]
    assert sources and not [
        p
        for p in sources
        if any(f"#include <{top}/" in p.read_text() for top in ("torch", "ATen", "c10"))
    ]
